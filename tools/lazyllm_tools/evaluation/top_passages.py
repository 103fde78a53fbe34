"""What a user would do without us: keep the K passages that BM25 or a reranker puts first."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.planning.planner import removals_of
from lazyllm_runtime.planning.pools import read_pools
from lazyllm_runtime.rag.bm25 import match_scores
from lazyllm_tools.evaluation.records import Record

BM25, RERANK = "bm25", "rerank"


@dataclass(frozen=True)
class TopPassages:
    kind: str
    count: int

    @classmethod
    def named(cls, name: str, manifest: Manifest) -> Self:
        kind, _, count = name.partition(":")
        if not re.fullmatch(r"[1-9][0-9]{0,5}", count):
            raise LazyLLMError(f"{name} needs the number of passages to keep after the colon, as in {kind}:3")
        if kind == RERANK and not manifest.reranker:
            raise LazyLLMError(f"{name} needs a reranker, and this bundle has none; lazyllm-calibrate adds one")
        return cls(kind, int(count))

    def token_ids(self, model: Model, record: Record) -> list[int]:
        """With all that is not a passage. Unlike a policy, it is told the record's question."""
        source = model.sources.read(record.request)
        pools = read_pools(source, record.query or record.question or None, lambda: None)
        candidates = [each for pool in pools for each in pool.candidates if not each.protection]
        question = next((pool.question.text for pool in reversed(pools) if pool.question), "")
        if len(candidates) <= self.count:
            return source.token_ids
        texts, reranker = [each.element.text for each in candidates], self.kind == RERANK and model.reranker
        scores = reranker.scores(question, texts) if reranker else match_scores(question, texts)
        dropped = [candidates[index] for index in np.argsort(-scores, kind="stable")[self.count :]]
        return source.without(removals_of(source, dropped))
