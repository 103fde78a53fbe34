"""What is compared: the runtime's policies, baselines, and Superposition Prompting."""

import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from time import perf_counter

import numpy as np

from lazyllm_runtime import Completion, Cut, LazyLLMError, Policy
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.bundle.additions import REGISTERS
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.request import Logits
from lazyllm_runtime.engine.sequence import Sequence as EngineSequence
from lazyllm_runtime.errors import require_share
from lazyllm_runtime.model import Model
from lazyllm_runtime.planning.sources import Source
from lazyllm_runtime.pruning.hybrid import suited_to
from lazyllm_runtime.pruning.policy_names import DENSE, example_policy, resolve_policy
from lazyllm_runtime.text.alignment import aligned
from lazyllm_tools.evaluation import superposed
from lazyllm_tools.evaluation.divergence import Predictions
from lazyllm_tools.evaluation.records import Record
from lazyllm_tools.evaluation.superposed import LatestCache, Superposed
from lazyllm_tools.evaluation.top_passages import BM25, RERANK, TopPassages

_EVIDENCE_SHARE = 0.9


@dataclass(frozen=True)
class Outcome:
    text: str
    new_tokens: int
    ttft_s: float
    total_s: float
    prefill_computed: float
    prompt_computed: float
    documents: list[int] | None = None
    route: str = ""
    evidence_kept: bool | None = None
    divergence: float | None = None
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Run:
    outcome: Outcome
    given: Source | list[int]
    """The prompt, as the model got it."""
    answer: list[int]
    logits: list[Logits]


class _Steps(Observer):
    allows_drafts = True

    def __init__(self) -> None:
        self.logits: list[Logits] = []
        self.prefill_depths: Indices

    def stepped(self, sequence: EngineSequence, logits: Logits) -> None:
        if not self.logits:
            self.prefill_depths = sequence.prompt.by_sent_token(sequence.depth)
        self.logits.append(logits.copy())


@dataclass(frozen=True)
class Contender:
    name: str
    policy: Policy
    random_keep: float = 1.0
    """The share of the prompt's tokens that the model is given at all."""
    superposed: Superposed | None = None
    top_passages: TopPassages | None = None
    takes_query: bool = False

    def check(self, record: Record) -> None:
        if self.superposed or self.top_passages or self.random_keep < 1:
            record.require_text(self.name)
        if self.superposed:
            self.superposed.check(record)

    def run(self, model: Model, record: Record, max_new_tokens: int) -> Run:
        if self.superposed:
            answer = self.superposed.answer(model, record, max_new_tokens)
            return Run(replace(_outcome(answer, len(record.prompt)), documents=answer.documents), [], [], [])
        started = perf_counter()
        given = self.given(model, record)
        choosing_s = perf_counter() - started
        with model.engine.observed_by(steps := _Steps()):
            completion = model.complete(model.generation(given, max_new_tokens, self.policy, query=self._query(record)))
        outcome = _outcome(completion, len(record.prompt), choosing_s)
        if record.evidence is not None:
            deep = self.places(record, given)[3 * steps.prefill_depths >= 2 * model.manifest.shape.layers]
            outcome = replace(outcome, evidence_kept=keeps_evidence(record.evidence, deep))
        return Run(outcome, given, completion.token_ids, steps.logits)

    def divergence(self, model: Model, record: Record, run: Run, dense: Predictions) -> float | None:
        """If the run left the dense answer, the prompt is run again along that."""
        if self.superposed:
            return None
        count = len(dense.answer)
        if run.answer[: count - 1] == dense.answer[:-1] and len(run.logits) >= count:
            return dense.divergence(run.logits[:count])
        return dense.divergence(model.logits_along(run.given, dense.answer, self.policy, self._query(record)))

    def given(self, model: Model, record: Record) -> Source | list[int]:
        if self.top_passages:
            return self.top_passages.token_ids(model, record)
        return record.prompt[self._random_tokens(record.prompt)].tolist() if self.random_keep < 1 else record.request

    def places(self, record: Record, given: Source | list[int]) -> Indices:
        """Of the given tokens, in the record's prompt."""
        if self.top_passages:
            return aligned(record.prompt, np.array(given))
        return self._random_tokens(record.prompt)

    def _query(self, record: Record) -> str | None:
        return record.query if self.takes_query and record.query else None

    def _random_tokens(self, prompt: Indices) -> Indices:
        # Seeded by the prompt, so that a resumed run drops the same tokens. The first and the last stay.
        inner = np.random.default_rng(zlib.crc32(prompt.tobytes())).permutation(np.arange(1, len(prompt) - 1))
        return np.delete(np.arange(len(prompt)), inner[: len(prompt) - math.ceil(self.random_keep * len(prompt))])


def keeps_evidence(evidence: Indices, kept: Indices) -> bool:
    return bool(np.isin(evidence, kept).mean() >= _EVIDENCE_SHARE)


def _outcome(completion: Completion, prompt_tokens: int, choosing_s: float = 0) -> Outcome:
    """Shares are of the dense prompt, whatever the contender made of it."""
    stats = completion.stats
    return Outcome(
        completion.text,
        len(completion.token_ids),
        choosing_s + stats.ttft_s,
        choosing_s + stats.total_s,
        float(np.mean(stats.prefill_tokens_per_layer)) / prompt_tokens,
        stats.prompt_computed * stats.prompt_tokens / prompt_tokens,
        route=stats.route,
        drafted_tokens=stats.drafted_tokens,
        accepted_tokens=stats.accepted_tokens,
    )


def choose_contenders(
    names: Sequence[str], manifest: Manifest, cache: LatestCache, takes_query: bool
) -> list[Contender]:
    """Dense comes first, since the others are measured against it. With no names, the bundle's own policies follow."""
    own = [*(manifest.policies or [example_policy(manifest)]), *[REGISTERS] * bool(manifest.registers)]
    every = dict.fromkeys([DENSE, *(names or own)])
    contenders = (_contender(name, manifest, cache) for name in every)
    return [replace(each, takes_query=takes_query and bool(each.policy.routing)) for each in contenders]


def _contender(name: str, manifest: Manifest, cache: LatestCache) -> Contender:
    kind, colon, share = name.partition(":")
    is_the_users = name in manifest.policies or os.path.isfile(name)  # noqa: PTH113
    if kind == superposed.NAME and not is_the_users:
        return Contender(name, Policy(), superposed=Superposed.named(name, cache))
    if kind in (BM25, RERANK) and not is_the_users:
        return Contender(name, Policy(), top_passages=TopPassages.named(name, manifest))
    if kind not in ("random", "static"):
        return Contender(name, resolve_policy(name, manifest))
    try:
        keep = require_share(f"the share in {name}", float(share) if colon else 0.5)
    except ValueError:
        raise LazyLLMError(f"{name} needs the share to keep after the colon, as in {kind}:0.5") from None
    if kind == "random":
        return Contender(name, Policy(), keep)
    return Contender(name, suited_to(manifest, Policy([Cut(max(0, manifest.shape.layers // 8 - 1), keep)], revive=0)))
