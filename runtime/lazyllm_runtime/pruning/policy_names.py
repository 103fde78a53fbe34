"""Turn whatever names a policy into one that fits a bundle."""

import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lazyllm_runtime.bundle.additions import REGISTERS, addition_role
from lazyllm_runtime.bundle.manifest import Manifest, ModelShape
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import parse_json, read_json
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid, require_suited, suited_to
from lazyllm_runtime.pruning.policy import CritiPrefill, Cut, Policy, policy_from_json, policy_to_json

PolicyLike = Policy | Mapping[str, Any] | str | os.PathLike[str]

DENSE, PAPER, DEFAULT, RETRIEVAL = "dense", "paper", "default", "retrieval"
CRITIPREFILL = "critiprefill"
UNCALIBRATED = (
    "this bundle is not calibrated, so by default it prunes nothing; "
    "run lazyllm-calibrate on it to get the first token sooner"
)


def paper_policy(layer_count: int) -> Policy:
    """Halve after a third and after two thirds of the layers."""
    layers = sorted({layer_count // 3 - 1, 2 * layer_count // 3 - 1} - {-1})
    return Policy([Cut(layer, 0.5**halvings) for halvings, layer in enumerate(layers, 1)])


def example_policy(manifest: Manifest) -> str:
    """What the tools try if they are given none: the paper's, or the nearest that the model can run."""
    nearest = suited_to(manifest, paper := paper_policy(manifest.shape.layers))
    return PAPER if nearest is paper else json.dumps(policy_to_json(nearest), separators=(",", ":"))


def stored_default(manifest: Manifest) -> Policy:
    return _stored(DEFAULT, manifest) if DEFAULT in manifest.policies else Policy()


def resolve_policy(policy: PolicyLike, manifest: Manifest) -> Policy:
    if isinstance(policy, str):
        policy = _from_string(policy, manifest)
    elif isinstance(policy, os.PathLike):
        policy = _from_file(Path(policy))
    elif not isinstance(policy, Policy):
        policy = policy_from_json(policy)
    _check_fit(policy, manifest.shape)
    require_suited(manifest, policy)
    if policy.images == REGISTERS and addition_role(REGISTERS) not in manifest.files:
        refuse_if_hybrid(manifest, REGISTERS, "use cuts that revive nothing, or dense")
        advice = "run lazyllm-train registers on it" if manifest.vision else "its model reads only text"
        raise LazyLLMError(f"this bundle has no registers; {advice}")
    return policy


def named_policy(name: str, manifest: Manifest, or_else: str = "an object") -> Policy:
    """It never reads a file, so the name may be a stranger's."""
    if name == DENSE:
        return Policy()
    if name == PAPER:
        return paper_policy(manifest.shape.layers)
    if name == DEFAULT:
        return stored_default(manifest)
    if name in manifest.policies:
        return _stored(name, manifest)
    if name == REGISTERS:
        return replace(stored_default(manifest), images=REGISTERS)
    if name == CRITIPREFILL:
        return Policy(critiprefill=CritiPrefill())
    if name == RETRIEVAL:
        raise LazyLLMError(f"this bundle has no {RETRIEVAL!r} policy until lazyllm-calibrate has been run on it")
    built_in = [DENSE] if manifest.recurrences else [DENSE, PAPER, CRITIPREFILL]
    names = ", ".join(map(repr, [*built_in, *manifest.policies, *[REGISTERS] * bool(manifest.registers)]))
    raise LazyLLMError(f"no policy is named {reprlib.repr(name)}; use {names} or {or_else}")


def _from_string(text: str, manifest: Manifest) -> Policy:
    if text.lstrip().startswith("{"):
        return policy_from_json(parse_json(text, "the policy"))
    # A file comes before a stored name, so that calibrating a bundle never changes what a path means.
    is_file = os.path.exists(text) and not os.path.isdir(text)  # noqa: PTH110, PTH112 - these take overlong names
    if is_file and text not in (DENSE, PAPER):
        return _from_file(Path(text))
    return named_policy(text, manifest, "the path of a JSON file that exists")


def _stored(name: str, manifest: Manifest) -> Policy:
    """Unless it was fitted to prompts with images, it prunes none."""
    try:
        return policy_from_json(({"images": DENSE} if manifest.vision else {}) | manifest.policies[name].policy)
    except LazyLLMError as error:
        raise LazyLLMError(f"the bundle's policy {name!r} is unusable: {error}; run lazyllm-calibrate") from None


def _from_file(path: Path) -> Policy:
    return policy_from_json(read_json(path, f"policy file {path}"))


def _check_fit(policy: Policy, shape: ModelShape) -> None:
    if policy.cuts and policy.cuts[-1].layer >= shape.layers:
        raise LazyLLMError(
            f"the policy cuts at layer {policy.cuts[-1].layer}, but this model's layers are 0 to {shape.layers - 1}"
        )
    for scorer in policy.scorers:
        for layer, head in scorer.heads:
            if layer >= shape.layers or head >= shape.heads:
                raise LazyLLMError(
                    f"the policy's heads include [{layer}, {head}], but this model's layers are 0 to "
                    f"{shape.layers - 1} and its heads 0 to {shape.heads - 1}"
                )
