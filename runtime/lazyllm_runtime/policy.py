"""Policies: after which layers to cut, and how much of the prompt to keep."""

import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

from lazyllm_runtime.errors import LazyLLMError, require_integer, require_share
from lazyllm_runtime.text_files import parse_json, read_json


@dataclass(frozen=True)
class Cut:
    """After `layer` (counted from 0), keep the share `keep` of the whole prompt."""

    layer: int
    keep: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "layer", require_integer("a cut's layer", self.layer, 0))
        object.__setattr__(self, "keep", require_share(f"keep at layer {self.layer}", self.keep))


@dataclass(frozen=True)
class Policy:
    """Cuts, held in layer order. With none, this is the dense model."""

    cuts: Sequence[Cut] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.cuts, list | tuple) or not all(isinstance(cut, Cut) for cut in self.cuts):
            raise LazyLLMError("a Policy's cuts must be a list of Cut")
        object.__setattr__(self, "cuts", tuple(sorted(self.cuts, key=lambda cut: cut.layer)))
        for earlier, later in pairwise(self.cuts):
            if later.layer == earlier.layer:
                raise LazyLLMError(f"the policy cuts twice at layer {later.layer}")
            if later.keep > earlier.keep:
                raise LazyLLMError(
                    f"keep rises from {earlier.keep} at layer {earlier.layer} to {later.keep} at layer {later.layer}; "
                    "it is a share of the whole prompt, so it can only fall with depth"
                )


PolicyLike = Policy | Mapping[str, Any] | str | os.PathLike[str]


def kept_count(cut: Cut, prompt_tokens: int) -> int:
    # In decimal, as the user wrote it: 0.07 x 100 is 7, though floating point makes it a little more.
    return math.ceil(Fraction(str(cut.keep)) * prompt_tokens)


def paper_policy(layer_count: int) -> Policy:
    """Halve after a third and after two thirds of the layers."""
    layers = sorted({layer_count // 3 - 1, 2 * layer_count // 3 - 1} - {-1})
    return Policy([Cut(layer, 0.5**halvings) for halvings, layer in enumerate(layers, 1)])


def resolve_policy(policy: PolicyLike, layer_count: int) -> Policy:
    if isinstance(policy, str):
        policy = _from_string(policy, layer_count)
    elif isinstance(policy, os.PathLike):
        policy = _from_file(Path(policy))
    elif not isinstance(policy, Policy):
        policy = _from_fields(policy)
    if policy.cuts and policy.cuts[-1].layer >= layer_count:
        raise LazyLLMError(
            f"the policy cuts at layer {policy.cuts[-1].layer}, but this model's layers are 0 to {layer_count - 1}"
        )
    return policy


def _from_string(text: str, layer_count: int) -> Policy:
    if text == "dense":
        return Policy()
    if text == "paper":
        return paper_policy(layer_count)
    if text.lstrip().startswith("{"):
        return _from_fields(parse_json(text, "the policy"))
    if not os.path.exists(text):  # noqa: PTH110 - unlike Path.exists, it is False for "" and for an overlong name
        raise LazyLLMError(
            f"no policy or policy file is named {reprlib.repr(text)}; use 'dense', 'paper' or the path of a JSON file"
        )
    return _from_file(Path(text))


def _from_file(path: Path) -> Policy:
    return _from_fields(read_json(path, f"policy file {path}"))


def _from_fields(fields: object) -> Policy:
    cuts = _require_fields("the policy", fields, ["cuts"])["cuts"]
    if not isinstance(cuts, list | tuple):
        raise LazyLLMError(f"the policy's cuts must be a list, not {reprlib.repr(cuts)}")
    return Policy([Cut(**_require_fields(f"cuts[{index}]", cut, ["layer", "keep"])) for index, cut in enumerate(cuts)])


def _require_fields(owner: str, fields: object, names: list[str]) -> Mapping[str, Any]:
    expected = " and ".join(map(repr, names))
    if not isinstance(fields, Mapping):
        raise LazyLLMError(f"{owner} must be an object with {expected}, not {reprlib.repr(fields)}")
    for name in fields:
        if name not in names:
            raise LazyLLMError(f"{owner} has an unknown field {reprlib.repr(name)}; it takes {expected}")
    for name in names:
        if name not in fields:
            raise LazyLLMError(f"{owner} lacks the field {name!r}")
    return fields
