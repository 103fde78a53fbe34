"""What is compared: the runtime's policies, the two baselines of the LazyLLM paper, and Superposition Prompting."""

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime import LLM, Completion, Cut, LazyLLMError, Policy
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import require_share
from lazyllm_runtime.pruning.policy_names import DENSE, PAPER, resolve_policy
from lazyllm_tools.evaluation import superposed
from lazyllm_tools.evaluation.records import Record
from lazyllm_tools.evaluation.superposed import LatestCache, Superposed


@dataclass(frozen=True)
class Outcome:
    text: str
    new_tokens: int
    ttft_s: float
    total_s: float
    prefill_computed: float
    prompt_computed: float
    documents: list[int] | None = None


@dataclass(frozen=True)
class Contender:
    name: str
    policy: Policy
    random_keep: float = 1.0
    """The share of the prompt's tokens that the model is given at all."""
    superposed: Superposed | None = None

    def run(self, llm: LLM, record: Record, max_new_tokens: int) -> Outcome:
        if self.superposed:
            answer = self.superposed.answer(llm, record, max_new_tokens)
            return _outcome(answer, len(record.prompt), answer.documents)
        prompt = record.prompt
        # Seeded by the prompt, so that a resumed run drops the same tokens. The first and the last stay.
        inner = np.random.default_rng(zlib.crc32(prompt.tobytes())).permutation(np.arange(1, len(prompt) - 1))
        given = np.delete(prompt, inner[: len(prompt) - math.ceil(self.random_keep * len(prompt))])
        return _outcome(llm.generate(given, max_new_tokens, self.policy), len(prompt))


def _outcome(completion: Completion, prompt_tokens: int, documents: list[int] | None = None) -> Outcome:
    """Shares are of the dense prompt, whatever the contender made of it."""
    stats = completion.stats
    return Outcome(
        completion.text,
        len(completion.token_ids),
        stats.ttft_s,
        stats.total_s,
        float(np.mean(stats.prefill_tokens_per_layer)) / prompt_tokens,
        stats.prompt_computed * stats.prompt_tokens / prompt_tokens,
        documents,
    )


def choose_contenders(names: Sequence[str], manifest: Manifest, cache: LatestCache) -> list[Contender]:
    """Dense comes first, since the others are measured against it. With no names, the bundle's own policies follow."""
    every = dict.fromkeys([DENSE, *(names or manifest.policies or [PAPER])])
    return [_contender(name, manifest, cache) for name in every]


def _contender(name: str, manifest: Manifest, cache: LatestCache) -> Contender:
    kind, colon, share = name.partition(":")
    if kind == superposed.NAME and name not in manifest.policies and not os.path.isfile(name):  # noqa: PTH113
        return Contender(name, Policy(), superposed=Superposed.named(name, cache))
    if kind not in ("random", "static"):
        return Contender(name, resolve_policy(name, manifest))
    try:
        keep = require_share(f"the share in {name}", float(share) if colon else 0.5)
    except ValueError:
        raise LazyLLMError(f"{name} needs the share to keep after the colon, as in {kind}:0.5") from None
    if kind == "random":
        return Contender(name, Policy(), keep)
    return Contender(name, Policy([Cut(max(0, manifest.shape.layers // 8 - 1), keep)], revive=0))
