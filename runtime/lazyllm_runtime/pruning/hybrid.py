"""What a policy may do in a model with recurrent layers, whose states cannot take a token in their middle."""

import json
from dataclasses import replace

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.pruning.policy import Cut, Policy, policy_to_json


def suited_to(manifest: Manifest, policy: Policy) -> Policy:
    """The nearest that the model can run: each cut follows the attention layer before it, and revives nothing."""
    if not manifest.recurrences:
        return policy
    attending = manifest.attending(range(manifest.shape.layers))
    keeps = {
        max((each for each in attending if each <= cut.layer), default=attending[0]): cut.keep for cut in policy.cuts
    }
    scorers = [replace(each, heads=[head for head in each.heads if head[0] in attending]) for each in policy.scorers]
    return replace(policy, cuts=[Cut(*each) for each in keeps.items()], scorers=scorers, revive=0 if keeps else None)


def require_suited(manifest: Manifest, policy: Policy) -> None:
    if not manifest.recurrences:
        return
    if policy.critiprefill:
        refuse_if_hybrid(manifest, "critiprefill", "use 'dense', or the default policy after lazyllm-calibrate")
    attending, faults = manifest.attending(range(manifest.shape.layers)), []
    if policy.cuts and policy.revive != 0:
        faults.append(
            "it revives tokens, as 'paper' and all cuts do unless revive is 0, and a state cannot take one in"
        )
    read = [cut.layer for cut in policy.cuts] + [layer for each in policy.scorers for layer, _ in each.heads]
    if recurrent := [layer for layer in read if layer not in attending]:
        faults.append(f"layer {recurrent[0]} has no attention to cut or score by, and only layers {attending} do")
    if faults:
        nearest = json.dumps(policy_to_json(suited_to(manifest, policy)))
        raise LazyLLMError(
            f"this policy cannot run on a model with recurrent layers: {'; '.join(faults)}. "
            f"Use the default policy after lazyllm-calibrate, or {nearest}"
        )


def refuse_if_hybrid(manifest: Manifest, method: str, advice: str) -> None:
    if manifest.recurrences:
        raise LazyLLMError(f"{method} cannot be used on a model with recurrent layers; {advice}")
