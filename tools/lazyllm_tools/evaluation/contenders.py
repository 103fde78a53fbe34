"""What is compared: the runtime's policies, and the two baselines of the LazyLLM paper."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lazyllm_runtime import LLM, Cut, LazyLLMError, Policy
from lazyllm_runtime.bundle import Manifest
from lazyllm_runtime.cache_index import Indices
from lazyllm_runtime.errors import require_share
from lazyllm_runtime.policy_names import DENSE, PAPER, resolve_policy


@dataclass(frozen=True)
class Outcome:
    text: str
    new_tokens: int
    ttft_s: float
    total_s: float
    prefill_computed: float
    prompt_computed: float


@dataclass(frozen=True)
class Contender:
    name: str
    policy: Policy
    random_keep: float = 1.0
    """The share of the prompt's tokens that the model is given at all."""

    def run(self, llm: LLM, prompt: Indices, max_new_tokens: int) -> Outcome:
        # Seeded by the prompt, so that a resumed run drops the same tokens. The first and the last stay.
        inner = np.random.default_rng(zlib.crc32(prompt.tobytes())).permutation(np.arange(1, len(prompt) - 1))
        given = np.delete(prompt, inner[: len(prompt) - math.ceil(self.random_keep * len(prompt))])
        completion = llm.generate(given, max_new_tokens, self.policy)
        stats = completion.stats
        return Outcome(
            completion.text,
            len(completion.token_ids),
            stats.ttft_s,
            stats.total_s,
            float(np.mean(stats.prefill_tokens_per_layer)) / len(prompt),
            stats.prompt_computed * len(given) / len(prompt),
        )


def choose_contenders(names: Sequence[str], manifest: Manifest) -> list[Contender]:
    """Dense comes first, since the others are measured against it. With no names, the bundle's own policies follow."""
    return [_contender(name, manifest) for name in dict.fromkeys([DENSE, *(names or manifest.policies or [PAPER])])]


def _contender(name: str, manifest: Manifest) -> Contender:
    kind, colon, share = name.partition(":")
    if kind not in ("random", "static"):
        return Contender(name, resolve_policy(name, manifest))
    try:
        keep = require_share(f"the share in {name}", float(share) if colon else 0.5)
    except ValueError:
        raise LazyLLMError(f"{name} needs the share to keep after the colon, as in {kind}:0.5") from None
    if kind == "random":
        return Contender(name, Policy(), keep)
    return Contender(name, Policy([Cut(max(0, manifest.shape.layers // 8 - 1), keep)], revive=0))
