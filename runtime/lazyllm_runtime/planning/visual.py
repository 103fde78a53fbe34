"""The plan for a prompt with images. No passage is dropped from one."""

from dataclasses import replace

import numpy as np

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle.additions import REGISTERS
from lazyllm_runtime.bundle.manifest import ModelShape
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.planning.sources import Source
from lazyllm_runtime.pruning.plan import REGISTERS_ROUTE, fixed_plan, make_plan
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import DENSE
from lazyllm_runtime.vision.registers import VisualLayout, visual_layers
from lazyllm_runtime.vision.visual_prompt import tiles_in


def visual_prompt_plan(
    source: Source, policy: Policy, decode_steps: int, shape: ModelShape, registers: Adapters | None
) -> PlannedPrompt:
    token_ids = source.token_ids
    is_dense = policy.images == DENSE or source.has_unprunable_message
    has_registers = policy.images == REGISTERS and not is_dense
    visual = VisualLayout(tiles_in(token_ids), len(token_ids), registers if has_registers else None)
    if not has_registers:
        policy = Policy() if is_dense else source.protecting(replace(policy, routing=None), token_ids, {})
        plan = make_plan(policy, shape.layers, len(visual), decode_steps)
    elif visual.adapted_stop == len(visual):
        raise LazyLLMError("with registers, some text must follow the last image")
    elif (room := shape.max_context - len(visual)) < 0:
        raise PromptTooLongError(
            f"with its registers the prompt has {len(visual)} tokens, "
            f"but this bundle's context holds {shape.max_context}"
        )
    else:
        steps = min(decode_steps, room)
        plan = fixed_plan(~visual.is_visual, visual_layers(shape.layers), shape.layers, steps, REGISTERS_ROUTE)
    return PlannedPrompt(np.array(token_ids), plan, visual=visual)
