"""The same questions and passages in each layout: how often the evidence stays. Then how planning's time grows."""

import argparse
import json
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial
from html import escape
from pathlib import Path
from time import perf_counter

import numpy as np

from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.planning.pools import read_pools
from lazyllm_runtime.planning.scorers.words import WordScorer
from lazyllm_tools.evaluation.records import read_data

as_json = partial(json.dumps, ensure_ascii=False)
LAYOUTS = {
    "paragraphs": "\n\n".join,
    "markdown": lambda own: "\n\n".join(f"### Source {n}\n{each}" for n, each in enumerate(own)),
    "json": lambda own: as_json([{"id": n, "text": each} for n, each in enumerate(own)], indent=1),
    "json lines": lambda own: "\n".join(as_json({"id": n, "text": each}) for n, each in enumerate(own)),
    "xml": lambda own: "\n".join(f'<doc id="{n}">{escape(each, False)}</doc>' for n, each in enumerate(own)),
    "table": lambda own: "| id | text |\n| - | - |\n" + "\n".join(f"| {n} | {each} |" for n, each in enumerate(own)),
}


def spellings(passage: str) -> tuple[str, ...]:
    return passage, as_json(passage)[1:-1], escape(passage, False)


def evidence_by_layout(llm: LLM, records: list) -> None:
    reranker, found = llm._model.reranker, defaultdict(list)
    if reranker:  # A passage scores the same in each layout, so it is read once.
        score = cache(lambda question, passage, read=reranker.scores: read(question, [passage])[0])
        reranker.scores = lambda question, passages, *_: np.array([score(question, each) for each in passages])
    for record in records:
        pool = read_pools(record.source, None, lambda: None)[0]
        passages = [" ".join(each.element.text.split()) for each in pool.candidates]
        wanted = [" ".join(each.split()) for each in record.evidence_texts]
        needed = [each for each in passages if any(piece in each for piece in wanted)]
        for name, write in LAYOUTS.items() if needed else ():
            seen = llm.preview([{"role": "user", "content": f"{write(passages)}\n\n{record.query}"}])
            stays = all(any(each in seen.text for each in spellings(own)) for own in needed)
            found[name].append((stays, seen.computed_share))
    for name, rows in found.items():
        kept, work = np.mean(rows, 0)
        print(f"{name}: evidence in {kept:.1%} of {len(rows)} prompts, {work:.1%} of the work", flush=True)


def planning_times(llm: LLM, records: list) -> None:
    """By words, and past the model's context, since no layer runs."""
    model = llm._model
    model.encoder._shape, model.planner.scorer = replace(model.manifest.shape, max_context=10**6), WordScorer()
    pools = (read_pools(each.source, None, lambda: None)[0] for each in records)
    passages = [each.element.text for pool in pools for each in pool.candidates]
    for count in 12, 100, 200, 400, 800:
        prompt, times = [{"role": "user", "content": "\n\n".join([*passages[:count], records[0].query])}], []
        for _ in range(5):
            source, started = model.sources.read(prompt), perf_counter()
            model.plan(source, None, 0)
            times.append(perf_counter() - started)
        print(f"{len(source.token_ids)} tokens: planned in {1000 * np.median(times):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("data", type=Path, nargs="+", help="records with evidence and a query")
    parser.add_argument("--limit", type=int, default=100)
    options = parser.parse_args()
    llm = LLM(options.bundle)
    records = read_data(Bundle(options.bundle), options.data, None, options.limit, need_answers=False).records
    evidence_by_layout(llm, records)
    planning_times(llm, records)


if __name__ == "__main__":
    main()
