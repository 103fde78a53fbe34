"""An experts implementation for transformers in which each stack of matrices is one node, for the tracer.

Routers, gates, biases and shared experts stay the checkpoint's own code.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.moe import ExpertsInterface

from lazyllm_runtime.backends.onnxruntime.native_experts import EXPERTS_DOMAIN, IN_FLOATS
from lazyllm_runtime.backends.torch.weightless_model import has_experts

IMPLEMENTATION = "lazyllm"


def stack_names(module: Any) -> tuple[str, str]:
    """Of the matrices that a row meets first, and last."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def expert_stacks(model: nn.Module) -> dict[str, bool]:
    """By parameter, whether it is [experts, inputs, outputs], and not [experts, outputs, inputs]."""
    owners = ((prefix, module) for prefix, module in model.named_modules() if has_experts(module))
    return {f"{prefix}.{name}": bool(module.is_transposed) for prefix, module in owners for name in stack_names(module)}


def _delegate(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[rows, hidden], and each row's experts and their shares, both [rows, k] -> [rows, hidden]"""
    (up, down), shares = stack_names(module), top_k_weights.to(hidden_states.dtype)
    apart, ones = top_k_index[:, :, None], torch.ones_like(shares)[:, :, None]
    inner = _product(module, up, hidden_states[:, None], apart, ones)
    inner = module._apply_gate(inner) if module.has_gate else module.act_fn(inner)
    if not getattr(module, "has_post_expert_norm", False):
        return _product(module, down, inner, top_k_index[:, None], shares[:, None]).squeeze(1)
    results = _product(module, down, inner, apart, ones)
    normed: Tensor = module._apply_post_expert_norm(results.flatten(0, 1), top_k_index.flatten()).view_as(results)
    return (normed * shares[:, :, None]).sum(1).to(hidden_states.dtype)


def _product(module: Any, name: str, rows: Tensor, experts: Tensor, factors: Tensor) -> Tensor:
    """See ExpertMatMul in docs/architecture.md."""
    stack = getattr(module, name)
    result: Tensor = torch.onnx.ops.symbolic(
        f"{EXPERTS_DOMAIN}::{IN_FLOATS}",
        [rows, experts, factors, stack],
        dtype=rows.dtype,
        shape=(*experts.shape[:2], stack.shape[2 if module.is_transposed else 1]),
        version=1,
    )
    if module.has_bias:
        biases = nn.functional.embedding(experts, getattr(module, f"{name}_bias"))
        result = result + (factors[..., None] * biases).sum(2)
    return result


ExpertsInterface.register(IMPLEMENTATION, _delegate)
