"""A narrow task for Speculative Streaming: requests for SQL, which have formulaic answers.

`records` writes prompts for lazyllm-train, and two sets for speculation.py: more of the same, and some on other tables.
`overfit` trains on ten prompts and measures on the same ones, which tells a fault from a lack of data. It stores those
streams in the bundle, so give it a copy.
"""

import argparse
import json
import random
from pathlib import Path

import torch

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_tools.training.streams import train_streams

TABLES = {
    "employees": ("department", "city", "salary", "age"),
    "orders": ("status", "country", "amount", "quantity"),
    "books": ("author", "genre", "price", "pages"),
    "flights": ("airline", "destination", "fare", "distance"),
    "students": ("school", "subject", "score", "age"),
    "products": ("brand", "category", "price", "stock"),
    "movies": ("director", "language", "budget", "rating"),
    "patients": ("ward", "doctor", "weight", "visits"),
}
OTHER_TABLES = {
    "trees": ("species", "park", "height", "girth"),
    "invoices": ("customer", "currency", "total", "discount"),
    "players": ("team", "position", "goals", "minutes"),
    "rooms": ("hotel", "floor", "rate", "beds"),
}
REQUESTS = (
    "For each {group}, give the average {number} of the {table} whose {other} is above {limit}, highest first.",
    "How many {table} are there for each {group}? Keep only those with more than {few}.",
    "List the {few} {table} with the highest {number}, among those whose {other} is under {limit}.",
    "Which {table} have a {number} above the average?",
    "Give the lowest and the highest {number} for each {group}, in alphabetical order.",
    "Which {group} has the largest total {number}, among {table} whose {other} is between {few} and {limit}?",
)
EXAMPLE = (  # Without one, a small model explains every query in prose.
    {"role": "user", "content": "Table pets has the columns name, kind. Reply with SQL only. List every name."},
    {"role": "assistant", "content": "SELECT name FROM pets;"},
)
HELD_OUT = 30


def chats(count: int, tables: dict[str, tuple[str, ...]] = TABLES) -> list[list[dict[str, str]]]:
    """Distinct, and the same in every run."""
    generator, texts = random.Random(0), {}
    while len(texts) < count:
        table, columns = generator.choice([*tables.items()])
        (number, other), group = generator.sample(columns[2:], 2), generator.choice(columns[:2])
        few, limit = generator.randint(2, 20), 10 * generator.randint(3, 90)
        request = generator.choice(REQUESTS).format(
            table=table, group=group, number=number, other=other, few=few, limit=limit
        )
        texts[f"Table {table} has the columns {', '.join(columns)}. Reply with SQL only. {request}"] = None
    return [[*EXAMPLE, {"role": "user", "content": text}] for text in texts]


def write_records(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    alike = chats(2000 + HELD_OUT)
    sets = {"held_out": alike[:HELD_OUT], "training": alike[HELD_OUT:], "other_tables": chats(HELD_OUT, OTHER_TABLES)}
    for name, each in sets.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in each))


def overfit(folder: Path, budget_s: float, threads: int) -> None:
    torch.set_num_threads(threads)
    bundle, settings = Bundle(folder), EngineSettings(threads=threads)
    ten = [PromptEncoder(bundle).encode(chat) for chat in chats(10)]
    prompts = ten[:6] + 3 * ten  # The trainer measures on its first six, and its epochs are limited.
    cpu = torch.device("cpu")
    print(train_streams(bundle, lambda: Model.open(bundle, settings), cpu, prompts, budget_s, lambda *_: None))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["records", "overfit"])
    parser.add_argument("folder", type=Path, help="for the records, or the bundle")
    parser.add_argument("--time-budget", type=float, default=600)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    if options.action == "records":
        write_records(options.folder)
    else:
        overfit(options.folder, options.time_budget, options.threads)


if __name__ == "__main__":
    main()
