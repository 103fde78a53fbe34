"""Write questions on other kinds of text and other languages, each with ten passages, in the layouts of layouts.py.

The folder holds XQuAD's xquad.*.json, COVID-QA's 200423_covidQA.json and faq_covidbert.csv, and LoCoMo's locomo10.zip,
as their authors publish them, and hotpotqa_train.json, a sample of HotpotQA's training set, which is for development
alone. No article, paper, site or conversation is in both the `dev` and the `test` files.
"""

import argparse
import csv
import json
import random
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, groupby, islice, product
from pathlib import Path

from benchmarks.layouts import LAYOUTS, spellings

PASSAGES, TURNS_A_PASSAGE = 10, 4
LANGUAGES = ["ar", "de", "el", "es", "hi", "ro", "ru", "th", "tr", "vi", "zh"]
MOST_BYTES = 9000
"""Of passages, so that a prompt in any script fits a context of 8,192 tokens."""
FRAMES = {
    "question last": lambda text, question: [("user", f"{text}\n\n{question}")],
    "question first": lambda text, question: [("user", f"Question: {question}\n\n{text}")],
    "in the system message": lambda text, question: [
        ("system", f"Answer from this context.\n\n{text}"),
        ("user", question),
    ],
}


@dataclass(frozen=True)
class Question:
    origin: int
    """Its article, paper, site or conversation. The even ones are for development."""
    text: str
    answer: str
    evidence: list[str]
    passages: list[str]


def around(passages: list[str], index: int, rng: random.Random) -> list[str]:
    start = max(0, min(index - rng.randrange(PASSAGES), len(passages) - PASSAGES))
    return passages[start : start + PASSAGES]


def wikipedia(folder: Path, languages: list[tuple[str, str]], rng: random.Random) -> Iterator[Question]:
    """Each pair is the question's language and the passages'. An article has five, and the rest are another's."""
    for pair in languages:
        asked, told = (json.loads((folder / f"xquad.{each}.json").read_bytes())["data"] for each in pair)
        for origin, (questions, article) in enumerate(zip(asked, told, strict=True)):
            passages = [each["context"] for own in (article, told[origin - 2]) for each in own["paragraphs"]]
            for own, paragraph in zip(questions["paragraphs"], article["paragraphs"], strict=True):
                question, answered = rng.choice(list(zip(own["qas"], paragraph["qas"], strict=True)))
                answer = answered["answers"][0]["text"]
                shuffled = rng.sample(passages, PASSAGES)
                yield Question(origin, question["question"], answer, [paragraph["context"]], shuffled)


def papers(folder: Path, rng: random.Random) -> Iterator[Question]:
    for origin, paper in enumerate(json.loads((folder / "200423_covidQA.json").read_bytes())["data"]):
        whole = paper["paragraphs"][0]
        passages = [each for each in whole["context"].split("\n\n") if 200 < len(each) < 1200]
        for question in rng.sample(whole["qas"], min(6, len(whole["qas"]))):
            answer = question["answers"][0]["text"].strip()
            holders = [index for index, each in enumerate(passages) if answer in each]
            if len(holders) == 1:
                own = around(passages, holders[0], rng)
                yield Question(origin, question["question"], answer, [passages[holders[0]]], own)


def help_pages(folder: Path, rng: random.Random) -> Iterator[Question]:
    """A site's answers, without the questions that head them."""
    with (folder / "faq_covidbert.csv").open(encoding="utf-8", newline="") as file:
        rows = [each for each in csv.DictReader(file) if 150 < len(each["answer"]) < 1200]
    for origin, (_, site) in enumerate(groupby(rows, lambda row: row["link"])):
        questions = {row["answer"]: row["question"] for row in site}
        for index, (answer, question) in enumerate(questions.items()):
            yield Question(origin, question, answer, [answer], around(list(questions), index, rng))


def conversations(folder: Path, rng: random.Random) -> Iterator[Question]:
    with zipfile.ZipFile(folder / "locomo10.zip") as archive:
        chats = [json.loads(archive.read(each)) for each in sorted(archive.namelist()) if each.endswith(".json")]
    for origin, chat in enumerate(chats):
        turns = [turn for name, session in chat.items() if name.removeprefix("session_").isdigit() for turn in session]
        lines = [f"{turn['speaker']}: {turn['text']}" for turn in turns]
        passages = [" ".join(lines[at : at + TURNS_A_PASSAGE]) for at in range(0, len(lines), TURNS_A_PASSAGE)]
        places = {turn["dia_id"]: index // TURNS_A_PASSAGE for index, turn in enumerate(turns)}
        for question in chat["qa"]:
            if "answer" in question and len(question["evidence"]) == 1 and question["evidence"][0] in places:
                index = places[question["evidence"][0]]
                own = around(passages, index, rng)
                yield Question(origin, question["question"], str(question["answer"]), [passages[index]], own)


def two_steps(folder: Path) -> Iterator[Question]:
    for question in json.loads((folder / "hotpotqa_train.json").read_bytes()):
        passages = {title: f"{title}: {''.join(sentences)}" for title, sentences in question["context"]}
        evidence = [passages[title] for title in dict(question["supporting_facts"])]
        yield Question(0, question["question"], question["answer"], evidence, list(passages.values()))


def record(dataset: str, question: Question, layout: str, frame: str) -> dict[str, object]:
    text = LAYOUTS[layout]([" ".join(each.split()) for each in question.passages])
    evidence = [next(each for each in spellings(" ".join(own.split())) if each in text) for own in question.evidence]
    query = question.text.strip()
    messages = [{"role": role, "content": content} for role, content in FRAMES[frame](text, query)]
    labels = {"query": query, "answers": [question.answer], "evidence": evidence}
    return {"dataset": dataset, "shape": layout, "messages": messages, **labels}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options, rng = parser.parse_args(), random.Random(0)
    across = [pair for each in LANGUAGES for pair in ((each, "en"), ("en", each))]
    sets = {
        "wikipedia": wikipedia(options.folder, [("en", "en")], rng),
        "papers": papers(options.folder, rng),
        "help_pages": help_pages(options.folder, rng),
        "conversations": conversations(options.folder, rng),
        "one_language": wikipedia(options.folder, [(each, each) for each in LANGUAGES], rng),
        "two_languages": wikipedia(options.folder, across, rng),
        "two_steps": two_steps(options.folder),
    }
    options.out.mkdir(exist_ok=True)
    task = {"chat": True, "metric": "answer_recall", "max_new_tokens": 32}
    (options.out / "tasks.json").write_text(json.dumps(dict.fromkeys(sets, task)))
    for name, questions in sets.items():
        fitting = [each for each in questions if len("".join(each.passages).encode()) < MOST_BYTES]
        whole = [each for each in fitting if len(set(each.passages)) == PASSAGES]
        rng.shuffle(whole)
        for parity, split in enumerate(["dev", "test"]):
            own = islice((each for each in whole if each.origin % 2 == parity), 90)
            forms = zip(own, cycle(product(LAYOUTS, FRAMES)), strict=False)
            if lines := [json.dumps(record(name, question, *form)) + "\n" for question, form in forms]:
                (options.out / f"{name}.{split}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main()
