"""Fit the passage scorers' weights and thresholds to development questions, and write planning/scorers/fitted.json.

The weights are those of logistic regressions. Each threshold is the highest that keeps the wanted share of the
evidence, on prompts that the weights were not fitted to.
"""

import argparse
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.planning import scorers
from lazyllm_runtime.planning.choice import choose
from lazyllm_runtime.planning.pools import Pool, read_pools
from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.planning.reranker import Reranker
from lazyllm_runtime.planning.scorers.base import PassageScorer, Scoring, chances
from lazyllm_runtime.planning.scorers.meaning import (
    ALWAYS_READ,
    MeaningScorer,
    best_signs,
    read_signs,
    self_contained,
)
from lazyllm_runtime.planning.scorers.word_signs import Passages, Signs
from lazyllm_runtime.planning.scorers.words import WordScorer
from lazyllm_tools.evaluation.records import Record, read_data

BY_MEANING = 0.99, 0.97
"""The share of easy and of hard prompts that must keep their evidence: a little above what is wanted on unseen ones."""
BY_WORDS = 0.98, 0.94
"""Words alone cannot match a vague question, so holding them to more would only slow every other one."""
THRESHOLDS = [each / 1000 for each in range(1, 100)]
FOLDS = 5
EVIDENCE_WEIGHT = 10
"""Against a passage that is not needed. The constant is corrected for it afterwards."""
HARD_WEIGHT = 4
"""Of a hard prompt's evidence against an easy one's, since hard prompts are few and their misses set the threshold."""


@dataclass(frozen=True)
class Example:
    dataset: str
    is_hard: bool
    pool: Pool
    question: Question
    passages: Passages
    is_evidence: np.ndarray
    scores: np.ndarray


class RememberingReranker:
    def __init__(self, reranker: Reranker) -> None:
        self.unknown_share = reranker.unknown_share
        self._score = cache(lambda question, passage: reranker.scores(question, [passage])[0])

    def scores(self, question: str, passages: Sequence[str], check_cancelled: object = None) -> np.ndarray:
        return np.array([self._score(question, each) for each in passages], float)


def examples(records: Sequence[Record], is_hard: bool, reranker: RememberingReranker) -> Iterator[Example]:
    """Where a record names no evidence, that is the best of the passages that hold its answer."""
    for record in records:
        for pool in read_pools(record.source, None, lambda: None):
            if pool.doubt or pool.are_records or not pool.question:
                continue
            texts = [each.element.text for each in pool.candidates]
            scores, is_evidence = reranker.scores(self_contained(pool.question), texts), np.zeros(len(texts), bool)
            for wanted in [[each] for each in record.evidence_texts] or [record.answers]:
                holds = [
                    any(each.casefold() in own.element.span.text.casefold() for each in wanted)
                    for own in pool.candidates
                ]
                if any(holds):
                    is_evidence[np.where(holds, scores, -np.inf).argmax()] = True
            if is_evidence.any():
                yield Example(record.dataset, is_hard, pool, pool.question, Passages(texts), is_evidence, scores)


def regression(rows: Sequence[tuple[Example, Signs, Any]]) -> dict[str, float]:
    """Each row has an example, its signs, and which of its passages count. By Newton's method, with a ridge."""
    names, inputs, labels, weights = list(rows[0][1]), [], [], []
    for example, signs, counted in rows:
        wanted = example.is_evidence
        inputs.append(np.column_stack([np.broadcast_to(signs[name], len(wanted)) for name in names])[counted])
        weight = EVIDENCE_WEIGHT * (HARD_WEIGHT if example.is_hard else 1)
        labels.append(wanted[counted])
        weights.append(np.where(wanted, weight, 1)[counted])
    x, y, weight, found = np.vstack(inputs), np.concatenate(labels), np.concatenate(weights), np.zeros(len(names))
    for _ in range(30):
        chance = 1 / (1 + np.exp(-x @ found))
        curvature = (x.T * (weight * chance * (1 - chance))) @ x + np.eye(len(names))
        found -= np.linalg.solve(curvature, x.T @ (weight * (chance - y)) + found)
    found[names.index("constant")] -= np.log(EVIDENCE_WEIGHT)
    return dict(zip(names, found.round(3).tolist(), strict=True))


def fit_words(own: Sequence[Example]) -> dict[str, Any]:
    return {"weights": regression([(each, each.passages.signs(each.question), slice(None)) for each in own])}


def fit_meaning(own: Sequence[Example]) -> dict[str, Any]:
    by_words, read, unread = fit_words(own)["weights"], [], []
    for each in own:
        signs = each.passages.signs(each.question)
        is_read = np.argsort(np.argsort(-chances(by_words, signs), kind="stable")) < ALWAYS_READ
        at_first, at_last = (
            signs | best_signs(each.question, each.passages, scores)
            for scores in (np.where(is_read, each.scores, np.nan), each.scores)
        )
        read.append((each, read_signs(at_last, each.scores), slice(None)))
        unread.append((each, at_first, ~is_read))
    return {"read": regression(read), "unread": regression(unread)}


def fitted(
    every: Sequence[Example],
    fit: Callable[[Sequence[Example]], dict],
    scorer: Callable[[dict], PassageScorer],
    recalls: tuple[float, float],
) -> dict[str, Any]:
    folds, choices = np.random.default_rng(0).permutation(len(every)) % FOLDS, {}
    for fold in range(FOLDS):
        own = scorer(fit([each for each, its in zip(every, folds, strict=True) if its != fold]) | {"threshold": 0})
        for index in np.flatnonzero(folds == fold):
            choices[index] = choose(every[index].pool, own, Scoring())
    is_hard, datasets = (np.array([getattr(each, name) for each in every]) for name in ("is_hard", "dataset"))

    def outcomes(threshold: float) -> np.ndarray:
        """[2, examples] Whether all the evidence stays, and the share of the text that does."""
        kept = [(each, choices[index].kept(threshold)) for index, each in enumerate(every)]
        return np.transpose(
            [(own[each.is_evidence].all(), np.average(own, weights=each.passages.sizes)) for each, own in kept]
        )

    def is_safe(threshold: float) -> bool:
        stays = outcomes(threshold)[0]
        return stays[~is_hard].mean() >= recalls[0] and stays[is_hard].mean() >= recalls[1]

    threshold = max(filter(is_safe, THRESHOLDS))
    for dataset in dict.fromkeys(datasets):
        stays, text = outcomes(threshold)[:, datasets == dataset]
        print(
            f"  {dataset}: evidence in {stays.mean():.1%} of {len(stays)} prompts, {text.mean():.0%} of their passages"
        )
    return {"threshold": threshold} | fit(every)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="with the default reranker")
    parser.add_argument("--easy", type=Path, nargs="+", required=True, help="sets with one clear passage a question")
    parser.add_argument("--hard", type=Path, nargs="+", required=True, help="two-step, follow-up or vague questions")
    parser.add_argument("--out", type=Path, default=Path(scorers.__file__).with_name("fitted.json"))
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    reranker = RememberingReranker(Reranker.of(bundle, "cpu", None) or parser.error("the bundle has no reranker"))
    every = [
        example
        for paths, is_hard in ((options.easy, False), (options.hard, True))
        for example in examples(read_data(bundle, paths, None, None, need_answers=False).records, is_hard, reranker)
    ]
    print("By words")
    words = fitted(every, fit_words, WordScorer, BY_WORDS)
    print("By meaning")
    meaning = fitted(every, fit_meaning, lambda fit: MeaningScorer(reranker, fit=fit), BY_MEANING)
    options.out.write_text(json.dumps({"words": words, "meaning": meaning}, indent=2) + "\n")


if __name__ == "__main__":
    main()
