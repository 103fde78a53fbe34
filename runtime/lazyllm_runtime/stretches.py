"""What a policy's cuts come to for one prompt."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.cache_index import CacheIndex
from lazyllm_runtime.policy import Policy, kept_count


@dataclass(frozen=True)
class Stretch:
    """Layers with no cut between them, so they compute the same tokens."""

    layers: range
    slots: CacheIndex
    places: int | None
    """How many unprotected prompt tokens go on after the last layer; None at the end of the model."""


def candidates_of(policy: Policy, prompt_tokens: int) -> slice:
    """The prompt tokens that a cut may drop. The last is never one."""
    stop = max(0, prompt_tokens - max(1, policy.protect_last))
    return slice(min(policy.protect_first, stop), stop)


def plan_stretches(
    policy: Policy, layer_count: int, prompt_tokens: int, positions: NDArray[np.float32]
) -> list[Stretch]:
    candidates = candidates_of(policy, prompt_tokens)
    remaining = candidates.stop - candidates.start
    protected = prompt_tokens - remaining
    places_before_layer: dict[int, int] = {}
    for cut in policy.cuts if prompt_tokens >= policy.min_prompt_tokens else ():
        places = max(kept_count(cut, prompt_tokens, policy.taper_from), policy.min_keep, protected) - protected
        # A cut that drops nothing, or has no layer after it, changes nothing.
        if places < remaining and cut.layer + 1 < layer_count:
            places_before_layer[cut.layer + 1] = remaining = places
    return [
        Stretch(range(start, stop), CacheIndex(positions), places_before_layer.get(stop))
        for start, stop in pairwise([0, *places_before_layer, layer_count])
    ]
