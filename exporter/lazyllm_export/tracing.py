"""Trace the checkpoint's own code into ONNX graphs whose weights are still to be bound."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from lazyllm_export.recurrences import recurrence_marker
from lazyllm_runtime.backends.torch.skeleton import Skeleton

MARKER_DOMAIN = "lazyllm.marker"
_OPSET = 23  # the only one for which torch fuses norms and rotations


@dataclass(frozen=True)
class Traced:
    model: ir.Model
    weights: dict[str, ir.Value]
    """Initializers with no data yet, by their parameter's name."""
    parameters: list[str]
    """Those names as they were traced, before any became quantised parts."""

    def copy(self) -> "Traced":
        self.model.graph.initializers.update(self.weights)
        model = self.model.clone()
        return Traced(model, {name: model.graph.initializers[name] for name in self.weights}, self.parameters)


def trace_embedding(skeleton: Skeleton) -> Traced:
    token_ids, positions = (torch.zeros(3, dtype=torch.int64), "count"), (torch.arange(3.0), "count")
    traced = _trace_decoder(skeleton, skeleton.embed, {}, "hidden", token_ids=token_ids, positions=positions)
    if not traced.model.graph.inputs[1].uses():  # Only learned positions are added here.
        traced.model.graph.inputs.pop()
    return traced


def trace_layer(skeleton: Skeleton, index: int) -> Traced:
    def run_layer(states: Tensor, rows: Tensor, positions: Tensor) -> Tensor:
        call = skeleton.layer_calls(torch.zeros_like(rows), positions, index + 1)[index]
        is_complex = any(isinstance(each, Tensor) and each.is_complex() for each in tree_leaves(call))
        with _ComplexAsPairs() if is_complex else nullcontext():
            return skeleton.run_layer(index, states.index_select(0, rows), call, attention_marker, recurrence_marker)

    return _trace_decoder(
        skeleton,
        run_layer,
        skeleton.parameters(index),
        "hidden",
        states=(_example_states(skeleton), "tokens"),
        rows=(torch.arange(3), "count"),
        positions=(torch.arange(3.0), "count"),
    )


def trace_head(skeleton: Skeleton) -> Traced:
    def logits(states: Tensor, rows: Tensor) -> Tensor:
        return skeleton.logits(states.index_select(0, rows))

    states = _example_states(skeleton), "tokens"
    return _trace_decoder(skeleton, logits, {}, "logits", states=states, rows=(torch.arange(2), "predictions"))


def _example_states(skeleton: Skeleton) -> Tensor:
    return torch.zeros(5, skeleton.model.config.hidden_size, dtype=skeleton.model.dtype)


def attention_marker(query: Tensor, key: Tensor, value: Tensor, scale: float, softcap: float, *sinks: Tensor) -> Tensor:
    """One node, which each target lowers in its own way."""
    _, heads, rows, head_size = query.shape
    context: Tensor = torch.onnx.ops.symbolic(
        f"{MARKER_DOMAIN}::Attention",
        [*(part.transpose(1, 2).flatten(2) for part in (query, key, value)), *sinks],
        {"scale": scale, "softcap": softcap, "heads": heads, "kv_heads": key.shape[1], "head_size": head_size},
        dtype=query.dtype,
        shape=(1, rows, heads * head_size),
        version=1,
    )
    return torch.unflatten(context, 2, (heads, head_size))


def _trace_decoder(
    skeleton: Skeleton,
    function: Callable[..., Tensor],
    layer_parameters: dict[str, nn.Parameter],
    output: str,
    **inputs: tuple[Tensor, str],
) -> Traced:
    return trace(skeleton.model, function, skeleton.parameters(None) | layer_parameters, output, **inputs)


def trace(
    model: nn.Module,
    function: Callable[..., Tensor],
    parameters: dict[str, nn.Parameter],
    output: str,
    **inputs: tuple[Tensor, str],
) -> Traced:
    """`inputs` gives each input's example, and the name of its first dimension, if that is dynamic."""
    # As inputs, weights cannot be folded into the graph. These examples are never touched, so they take no memory.
    weights = {name: torch.empty(parameter.shape, dtype=parameter.dtype) for name, parameter in parameters.items()}
    dimensions = {name: torch.export.Dim(name) for _, name in inputs.values() if name}
    with _quiet():
        program = torch.export.export(
            _WeightsAsInputs(model, function, list(weights)),
            ([example for example, _ in inputs.values()], list(weights.values())),
            dynamic_shapes=(
                [{0: dimensions[name]} if name else None for _, name in inputs.values()],
                [None] * len(weights),
            ),
            strict=False,
        )
        exported = torch.onnx.export(
            program, input_names=[*inputs, *weights], output_names=[output], opset_version=_OPSET, verbose=False
        )
    assert exported is not None
    graph = exported.model.graph
    for value, (_, dimension) in zip(graph.inputs, inputs.values(), strict=False):
        if value.shape and dimension:
            value.shape = ir.Shape([dimension, *value.shape[1:]])
    weight_values = dict(zip(weights, list(graph.inputs)[len(inputs) :], strict=True))
    for value in weight_values.values():
        graph.inputs.remove(value)
    ClearMetadataAndDocStringPass()(exported.model)  # Stack traces, with this machine's paths in them.
    used = {name: value for name, value in weight_values.items() if value.uses()}
    return Traced(exported.model, used, list(used))


class _ComplexAsPairs(TorchFunctionMode):
    """Some models rotate by complex numbers, which torch's exporter multiplies, but cannot give another axis."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is Tensor.unsqueeze and args[0].is_complex() and len(args) == 2:
            return torch.view_as_complex(torch.view_as_real(args[0]).unsqueeze(args[1] - (args[1] < 0)))
        return func(*args, **kwargs or {})


class _WeightsAsInputs(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Tensor], names: list[str]) -> None:
        super().__init__()
        holder = nn.Module()
        holder.model, holder.forward = model, function
        # In a closure, not an attribute: torch.export would lift a submodule's parameters into the graph.
        self._call = lambda inputs, weights: torch.func.functional_call(
            holder,
            {f"model.{name}": weight for name, weight in zip(names, weights, strict=True)},
            tuple(inputs),
            tie_weights=False,
        )

    def forward(self, inputs: list[Tensor], weights: list[Tensor]) -> Any:
        return self._call(inputs, weights)


@contextmanager
def _quiet() -> Iterator[None]:
    """torch.onnx warns about torchvision and its own deprecations, which a user can do nothing about."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
