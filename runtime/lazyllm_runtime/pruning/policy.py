"""Policies: after which layers to cut, how much of the prompt to keep, and how to choose it. See docs/pruning.md."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from fractions import Fraction
from itertools import pairwise
from typing import Any

from lazyllm_runtime.errors import LazyLLMError, require_fields, require_integer, require_share
from lazyllm_runtime.pruning.scorers import scorer_kinds

MAX_SCORERS = 64
_MAX_TOKENS = 2**24
_MAX_SPAN = 4096
_USUAL_CHANCE = 0.06
_MAX_SEGMENT = 1024  # The fewest rows that any back end takes in one call.


@dataclass(frozen=True)
class Cut:
    """After `layer` (counted from 0), keep the share `keep` of the whole prompt."""

    layer: int
    keep: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", require_integer("a cut's layer", self.layer, 0))
        object.__setattr__(self, "keep", require_share(f"keep at layer {self.layer}", self.keep))


@dataclass(frozen=True)
class Scorer:
    """One term of a token's score."""

    kind: str = "attention"
    """"attention", or "overlap": the spelling that a token shares with the end of the prompt."""
    heads: Sequence[tuple[int, int]] = ()
    """(layer, head). With none, every head of each cut's own layer."""
    window: int = 1
    """The observation window: how many of the last tokens give the scores."""
    pool: int = 1
    """The width of the triangle that spreads a score over its neighbours."""
    shift: int = 0
    """Moves the triangle this many tokens later: a subject is usually named before what is said of it."""
    weight: float = 1.0

    def __post_init__(self) -> None:
        kinds = scorer_kinds()
        if not isinstance(self.kind, str) or self.kind not in kinds:
            raise LazyLLMError(f"a scorer's kind is {' or '.join(map(repr, kinds))}, not {reprlib.repr(self.kind)}")
        if not _is_list(self.heads) or not all(_is_list(pair) and len(pair) == 2 for pair in self.heads):
            raise LazyLLMError(f"heads must be a list of [layer, head] pairs, not {reprlib.repr(self.heads)}")
        heads = {tuple(require_integer("each number in heads", item, 0) for item in pair) for pair in self.heads}
        object.__setattr__(self, "heads", tuple(sorted(heads)))
        object.__setattr__(self, "window", require_integer("window", self.window, 1, kinds[self.kind].max_window))
        object.__setattr__(self, "pool", require_integer("pool", self.pool, 1, _MAX_SPAN))
        object.__setattr__(self, "shift", require_integer("shift", self.shift, 0, self.pool // 2))
        object.__setattr__(self, "weight", require_share("weight", self.weight))
        if self.pool % 2 == 0:
            raise LazyLLMError(f"pool must be odd, so that it has a middle, not {self.pool}")
        kinds[self.kind].check(self)


@dataclass(frozen=True)
class CritiPrefill:
    """In prefill, each segment of queries attends only to itself and its most critical blocks of keys. In tokens."""

    segment: int = 512
    block: int = 32
    budget: int = 2048
    threshold: int = 4096
    """Segments within this many first tokens stay dense."""
    blend: float = 0.75
    """The weight of a layer's own criticality, against that of the layer before."""

    def __post_init__(self) -> None:
        for name, least, most in (
            ("segment", 2, _MAX_SEGMENT),
            ("block", 1, _MAX_SEGMENT),
            ("budget", 1, _MAX_TOKENS),
            ("threshold", 0, _MAX_TOKENS),
        ):
            object.__setattr__(self, name, require_integer(name, getattr(self, name), least, most))
        object.__setattr__(self, "blend", require_share("blend", self.blend))
        for name in "segment", "budget":
            if getattr(self, name) % self.block:
                raise LazyLLMError(f"{name} ({getattr(self, name)}) must be a multiple of block ({self.block})")


@dataclass(frozen=True)
class Routing:
    """Lets a policy choose for each request among whole passages, its own cuts, and a cached prefix."""

    least_chance: float | None = _USUAL_CHANCE
    """Scales the scorer's fitted threshold: half of the default halves it. None: no passage is ever dropped."""
    trusting: bool = False
    """Whether the caller vouches that a few passages hold the answer, so that weak signs of it are enough."""
    threshold: float | None = None
    """A passage stays if its score is at least this. It takes the place of the fitted one."""
    min_keep: int | None = 192
    """Once passages have gone, cuts keep at least this many tokens, if twice as many are left. None: no cut follows."""

    @property
    def shortest_to_cut(self) -> int:
        """In tokens left. In a shorter text most bear on the answer, and a cut would save little."""
        return 2 * (self.min_keep or 0)

    def threshold_for(self, fitted: float) -> float:
        return fitted * (self.least_chance or 0) / _USUAL_CHANCE if self.threshold is None else self.threshold

    def __post_init__(self) -> None:
        if self.threshold is not None:
            object.__setattr__(self, "threshold", require_share("threshold", self.threshold))
        if self.min_keep is not None:
            object.__setattr__(self, "min_keep", require_integer("routing's min_keep", self.min_keep, 0, _MAX_TOKENS))
        if self.least_chance is not None:
            object.__setattr__(self, "least_chance", require_share("least_chance", self.least_chance))
        if not isinstance(self.trusting, bool):
            raise LazyLLMError(f"trusting must be true or false, not {reprlib.repr(self.trusting)}")


@dataclass(frozen=True)
class Policy:
    """Cuts, held in layer order. With none, this is the dense model; with nothing else, LazyLLM as published."""

    cuts: Sequence[Cut] = ()
    scorers: Sequence[Scorer] = ()
    protect_first: int = 0
    protect_last: int = 1
    revive: int | None = None
    """The most tokens that a cut revives in a step. None: every step selects afresh."""
    min_keep: int = 0
    min_prompt_tokens: int = 0
    critiprefill: CritiPrefill | None = None
    taper_from: int = 0
    """Past this many prompt tokens, what the cuts keep grows only with the square root of the length. 0: never."""
    routing: Routing | None = None
    images: str = "cuts"
    """What a prompt with an image gets: the "cuts", on visual tokens as on any others, "dense" or "registers"."""

    def __post_init__(self) -> None:
        if self.images not in ("cuts", "dense", "registers"):
            raise LazyLLMError(f"images must be cuts, dense or registers, not {reprlib.repr(self.images)}")
        for name, section in _SECTIONS.items():
            if not isinstance(getattr(self, name), section | None):
                raise LazyLLMError(f"a Policy's {name} must be a {section.__name__}")
        for name, kind in ("cuts", Cut), ("scorers", Scorer):
            if not _is_list(items := getattr(self, name)) or not all(isinstance(item, kind) for item in items):
                raise LazyLLMError(f"a Policy's {name} must be a list of {kind.__name__}")
        object.__setattr__(self, "cuts", tuple(sorted(self.cuts, key=lambda cut: cut.layer)))
        object.__setattr__(self, "scorers", tuple(self.scorers))
        counts = ["protect_first", "protect_last", "min_keep", "min_prompt_tokens", "taper_from"]
        for name in counts if self.revive is None else [*counts, "revive"]:
            object.__setattr__(self, name, require_integer(name, getattr(self, name), 0, _MAX_TOKENS))
        for earlier, later in pairwise(self.cuts):
            if later.layer == earlier.layer:
                raise LazyLLMError(f"the policy cuts twice at layer {later.layer}")
            if later.keep > earlier.keep:
                raise LazyLLMError(
                    f"keep rises from {earlier.keep} at layer {earlier.layer} to {later.keep} at layer {later.layer}; "
                    "it is a share of the whole prompt, so it can only fall with depth"
                )
        if len(self.scorers) > MAX_SCORERS:
            raise LazyLLMError(f"the policy has {len(self.scorers)} scorers, and the limit is {MAX_SCORERS}")
        first_cut = self.cuts[0].layer if self.cuts else math.inf
        if self.scorers and all(scorer.heads and scorer.heads[0][0] > first_cut for scorer in self.scorers):
            raise LazyLLMError(f"the policy cuts at layer {first_cut}, before any of its scorers' heads")


_SECTIONS: dict[str, Any] = {"critiprefill": CritiPrefill, "routing": Routing}


def kept_count(cut: Cut, prompt_tokens: int, taper_from: int = 0) -> int:
    if 0 < taper_from < prompt_tokens:
        prompt_tokens = math.isqrt(taper_from * prompt_tokens)
    # In decimal, as the user wrote it: 0.07 x 100 is 7, though floating point makes it a little more.
    return math.ceil(Fraction(str(cut.keep)) * prompt_tokens)


def policy_from_json(content: object) -> Policy:
    given = dict(require_fields("the policy", content, [], [field.name for field in fields(Policy)]))
    sections = {name: section for name, section in _SECTIONS.items() if given.get(name) is not None}
    for name, section in sections.items():
        given[name] = section(**require_fields(name, given[name], [], [field.name for field in fields(section)]))
    if not sections and not given.keys() & {"cuts", "images"}:
        raise LazyLLMError("the policy lacks the field 'cuts'")
    for name, kind in ("cuts", Cut), ("scorers", Scorer):
        if not _is_list(items := given.get(name, [])):
            raise LazyLLMError(f"the policy's {name} must be a list, not {reprlib.repr(items)}")
        required = [field.name for field in fields(kind) if field.default is MISSING]
        optional = [field.name for field in fields(kind) if field.default is not MISSING]
        given[name] = [
            kind(**require_fields(f"{name}[{index}]", item, required, optional)) for index, item in enumerate(items)
        ]
    return Policy(**given)


def policy_to_json(policy: Policy) -> dict[str, Any]:
    """What `policy_from_json` reads, without the fields that are at their defaults."""

    def plain(value: Any) -> Any:
        if isinstance(value, Policy | Scorer | Cut | CritiPrefill | Routing):
            given = ((field, getattr(value, field.name)) for field in fields(value))
            return {field.name: plain(item) for field, item in given if item != field.default}
        return [plain(item) for item in value] if _is_list(value) else value

    return {"cuts": [], **plain(policy)}


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)
