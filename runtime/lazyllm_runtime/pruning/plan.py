"""What a policy comes to for one prompt: its stages, and how many tokens each can hold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.pruning.policy import Policy, kept_count
from lazyllm_runtime.pruning.scorers import scorer_kinds

DENSE_ROUTE, CUTS_ROUTE, SPARSE_ROUTE = "dense", "cuts", "critiprefill"
PASSAGES_ROUTE, CACHED_ROUTE, REGISTERS_ROUTE = "passages", "cached", "registers"


@dataclass(frozen=True, eq=False)
class Stage:
    """Layers with no cut between them, so they compute the same tokens."""

    layers: range
    prefill_tokens: int
    keep_count: int | None
    """How many unprotected prompt tokens go on after the last layer; None if no cut follows."""


@dataclass(frozen=True)
class Plan:
    policy: Policy
    prompt_tokens: int
    decode_steps: int
    """The most that may follow the prefill. The last generated token needs none."""
    candidates: slice
    """The prompt tokens that a cut may drop. The last is never one."""
    stages: Sequence[Stage]
    route: str = DENSE_ROUTE
    reason: str = ""
    """Why a policy with routing took that route."""
    passing: NDArray[np.bool_] | None = None
    """[tokens] Those that pass the cut, if that is fixed and not scored."""

    @property
    def cut_layers(self) -> list[int]:
        return [stage.layers[-1] for stage in self.stages if stage.keep_count is not None]

    @property
    def unpruned_layers(self) -> range:
        return range(self.cut_layers[0] + 1 if self.cut_layers else self.stages[-1].layers.stop)

    @property
    def prefill_work(self) -> int:
        """In tokens x layers, with nothing cached."""
        return sum(stage.prefill_tokens * len(stage.layers) for stage in self.stages)

    @property
    def selects_as_published(self) -> bool:
        return not self.policy.scorers and self.policy.revive is None

    @property
    def revives(self) -> bool:
        return bool(self.cut_layers) and self.policy.revive != 0

    @property
    def observation_window(self) -> int:
        """The prompt's last rows give the scores and the logits, so they are always computed, with full attention."""
        windows = [scorer.window for scorer in self.policy.scorers if scorer_kinds()[scorer.kind].reads_queries]
        return max(windows, default=1) if self.cut_layers else 1

    def sparse_segments(self, slots: int) -> range:
        """Under CritiPrefill, where each block-sparse segment starts in a stage that fills `slots`."""
        settings = self.policy.critiprefill
        if settings is None or self.prompt_tokens < self.policy.min_prompt_tokens:
            return range(0)
        size = settings.segment
        first = max(settings.threshold // size, settings.budget // size + 1)
        return range(first * size, (slots - self.observation_window) // size * size, size)

    def prefill_slots(self) -> list[int]:
        return [stage.prefill_tokens for stage in self.stages]

    def most_slots(self) -> list[int]:
        return self.slots_after(self.prefill_slots(), 0, self.decode_steps)

    def slots_after(self, filled: Sequence[int], generated: int, steps: int) -> list[int]:
        """By stage, the most that are filled after more `steps`, when `filled` includes `generated` tokens."""
        revive = self.policy.revive
        revivals = [0, *(stage.keep_count or 0 if revive is None else revive for stage in self.stages[:-1])]
        return [
            min(self.prompt_tokens + generated, count + steps * each) + steps
            for count, each in zip(filled, revivals, strict=True)
        ]


def make_plan(policy: Policy, layer_count: int, prompt_tokens: int, decode_steps: int) -> Plan:
    stop = max(0, prompt_tokens - max(1, policy.protect_last))
    candidates = slice(min(policy.protect_first, stop), stop)
    remaining = candidates.stop - candidates.start
    protected = prompt_tokens - remaining
    kept_before_layer: dict[int, int] = {}
    for cut in policy.cuts if prompt_tokens >= policy.min_prompt_tokens else ():
        keep_count = max(kept_count(cut, prompt_tokens, policy.taper_from), policy.min_keep, protected) - protected
        if _drops_tokens(keep_count, remaining) and cut.layer + 1 < layer_count:
            kept_before_layer[cut.layer + 1] = remaining = keep_count
    tokens = {0: prompt_tokens} | {layer: protected + count for layer, count in kept_before_layer.items()}
    stages = [
        Stage(range(start, stop), tokens[start], kept_before_layer.get(stop))
        for start, stop in pairwise([*tokens, layer_count])
    ]
    plan = Plan(policy, prompt_tokens, decode_steps, candidates, stages)
    if plan.cut_layers:
        return replace(plan, route=CUTS_ROUTE)
    return replace(plan, route=SPARSE_ROUTE) if plan.sparse_segments(prompt_tokens) else plan


def uncut_plan(plan: Plan, cached_layers: int) -> Plan:
    """The same tokens with no cut, from a prefix that has passed `cached_layers`."""
    edges = sorted({0, cached_layers, plan.stages[-1].layers.stop})
    stages = [Stage(range(start, stop), plan.prompt_tokens, None) for start, stop in pairwise(edges)]
    return replace(plan, policy=Policy(), stages=stages)


def cached_plan(plan: Plan, count: int, cached_layers: int) -> Plan:
    """As `uncut_plan`, with all the `count` tokens that were sent."""
    dense = make_plan(Policy(), plan.stages[-1].layers.stop, count, plan.decode_steps)
    reason = "most of the prompt has been seen before"
    return replace(uncut_plan(dense, cached_layers), route=CACHED_ROUTE, reason=reason)


def fixed_plan(passing: NDArray[np.bool_], layers: int, layer_count: int, decode_steps: int, route: str) -> Plan:
    """Only `passing`, which has the last token, goes on after the first `layers`. Nothing is revived."""
    count, kept = len(passing), int(passing.sum())
    stages = [Stage(range(layers), count, kept - 1), Stage(range(layers, layer_count), kept, None)]
    return Plan(Policy(revive=0), count, decode_steps, slice(0, count - 1), stages, route, passing=passing)


def _drops_tokens(keep_count: int, candidates: int) -> bool:
    """A cut that drops nothing would only cost time."""
    return keep_count < candidates
