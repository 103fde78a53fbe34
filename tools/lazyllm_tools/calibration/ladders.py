"""The policies to try, fastest first. The survey places their cuts; docs/calibration.md explains their shapes."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from lazyllm_plugins.operations import MAX_WINDOW
from lazyllm_runtime.bundle.manifest import ModelShape
from lazyllm_runtime.pruning.policy import Cut, Policy, Routing, Scorer
from lazyllm_tools.calibration.survey import Survey

SHORTEST_PRUNED_PROMPT = 768
"""For the default policy. Below it there is little time to save, and each token holds more of the prompt."""
SHORTEST_ROUTED_PROMPT = 384

_QUESTION_TOKENS = 48
_TAPER_FROM = 2048
_WARY_CHANCE = 0.015


def routing_ladder(cuts: Policy, trusting: bool = False) -> list[Policy]:
    """Each as it will run: with the cuts on what stays, then without them, then with more passages too."""
    rungs = [*[Routing()] * bool(cuts.cuts), Routing(min_keep=None), Routing(_WARY_CHANCE, min_keep=None)]
    return [with_routing(cuts, each, trusting) for each in rungs]


def with_routing(cuts: Policy, passages: Routing | None, trusting: bool) -> Policy:
    """If no way of dropping passages was safe, the routing only watches for a cached prefix."""
    routing = replace(passages, trusting=trusting) if passages else Routing(None)
    if not cuts.cuts and not passages:
        return Policy()
    return replace(
        cuts, routing=routing, min_prompt_tokens=SHORTEST_ROUTED_PROMPT if trusting else SHORTEST_PRUNED_PROMPT
    )


def early_ladder(survey: Survey, shape: ModelShape) -> list[Policy]:
    """For prompts that all end in their question: cut after each layer whose heads find answers."""
    heads = survey.finding_heads()
    shares = dict(zip(heads, np.geomspace(0.33, 0.16, len(heads)), strict=True))
    if not heads or min(heads) > shape.layers // 8:
        shares = {shape.layers // 16: 0.4, **shares}  # Overlap alone misses more, so more is kept.
    fastest = Policy(
        [], _passage_scorers(heads, 191, 1), protect_first=16, protect_last=_QUESTION_TOKENS, revive=0, min_keep=256
    )
    ladder = []
    for scale in 0.5, 0.7, 1, 1.4, 2:
        cuts = _cuts({layer: scale * keep for layer, keep in shares.items()})
        # A model that needs wider cuts on short probes is not trusted with narrower ones on long prompts.
        ladder.append(replace(fastest, cuts=cuts, taper_from=_TAPER_FROM if scale <= 1 else 0))
    if len(heads) > 1:
        ladder.append(replace(fastest, cuts=_cuts({max(heads): 0.3})))
    return ladder


def default_ladder(survey: Survey, shape: ModelShape) -> list[Policy]:
    """Cut hard only once the model has begun to read its answer, and revive what later tokens ask for."""
    main, step = survey.first_reading_layer() + 1, max(1, shape.layers // 8)
    schedules = [
        {main: 0.3, main + step: 0.08},
        {main: 0.5, main + step: 0.15},
        {main + step: 0.3},
    ]
    heads, ladder = survey.finding_heads(), []
    for shares in schedules:
        cuts = _cuts({layer: keep for layer, keep in shares.items() if layer < shape.layers - 1})
        if cuts:
            layers = _reading_layers(survey, [cut.layer for cut in cuts], step)
            newest = Scorer(heads=[(layer, head) for layer in layers for head in range(shape.heads)])
            scorers = [newest, *_passage_scorers(heads, 63, round(0.3 / (len(heads) + 1), 3))]
            ladder.append(Policy(cuts, scorers, 4, 32, 32, min_keep=96, min_prompt_tokens=SHORTEST_PRUNED_PROMPT))
    return ladder


def full_ladder(survey: Survey, shape: ModelShape) -> list[Policy]:
    """In no order, and with bolder rungs: the user's own prompts can justify what probes cannot."""
    late = default_ladder(survey, shape)
    routed = routing_ladder(late[0] if late else Policy(), trusting=True)
    return list(dict.fromkeys([*routed, *early_ladder(survey, shape), *late]))


def _passage_scorers(heads: dict[int, list[int]], pool: int, weight: float) -> list[Scorer]:
    """One a layer, so that each has the same say."""
    shape: dict[str, Any] = {"pool": pool, "shift": (pool + 1) // 8, "weight": weight}
    attention = [Scorer(heads=[(layer, head) for head in heads[layer]], window=MAX_WINDOW, **shape) for layer in heads]
    return [Scorer("overlap", window=_QUESTION_TOKENS, **shape), *attention]


def _reading_layers(survey: Survey, cut_layers: Sequence[int], reach: int) -> list[int]:
    """Shortly before each cut, the layer that looks at the prompt most. Only one, as each costs time in every step."""
    starts = [max(previous, cut - reach) + 1 for previous, cut in pairwise([-1, *cut_layers])]
    return [
        start + int(survey.reading[start : cut + 1].argmax()) for start, cut in zip(starts, cut_layers, strict=True)
    ]


def _cuts(shares: dict[int, float]) -> list[Cut]:
    return [Cut(layer, round(float(keep), 2)) for layer, keep in shares.items()]
