"""Find how far back each layer sees, and which layers run the same code, so that each kind is traced once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import AttentionMaskInterface

from lazyllm_runtime.backends.torch.skeleton import Skeleton
from lazyllm_runtime.errors import LazyLLMError

_IMPLEMENTATION = "lazyllm_mask_probe"
_PROBED_ROWS = 24
_NUMBERING = ("layer_idx", "layer_id", "layer_number")


@dataclass(frozen=True)
class LayerKind:
    first_layer: int
    sliding_window: int
    """How many positions a token sees, its own included. 0 for all."""


@dataclass(frozen=True)
class _Mask:
    """What a layer is given in place of a mask."""

    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """(batch, head, query position, key position) -> bool"""


AttentionMaskInterface.register(_IMPLEMENTATION, lambda mask_function, **_: _Mask(mask_function))


def layer_kinds(skeleton: Skeleton, max_context: int) -> list[LayerKind]:
    """For each layer. If two are wrongly taken to be alike, the export's own check fails."""
    config, positions = skeleton.model.config, torch.arange(min(3, max_context))
    delegated, config._attn_implementation_internal = config._attn_implementation_internal, _IMPLEMENTATION
    try:
        calls = skeleton.layer_calls(torch.zeros_like(positions), positions)
    finally:
        config._attn_implementation_internal = delegated
    kinds: dict[str, LayerKind] = {}
    found = []
    for index, (layer, call) in enumerate(zip(skeleton.layers, calls, strict=True)):
        given = tree_leaves(call)
        window = next((_window(each, index, max_context) for each in given if isinstance(each, _Mask)), 0)
        signature = repr((window, _structure(layer), [_plain(each) for each in given]))
        found.append(kinds.setdefault(signature, LayerKind(index, window)))
    stated = getattr(config, "sliding_window", None) or max_context
    if stated < max_context and not getattr(config, "layer_types", None) and not found[0].sliding_window:
        raise LazyLLMError(f"config.json gives a sliding_window, which the model type {config.model_type!r} lacks")
    return found


def _window(mask: _Mask, layer: int, max_context: int) -> int:
    keys, zero = torch.arange(max_context), torch.tensor(0)
    queries = torch.linspace(0, max_context - 1, _PROBED_ROWS, dtype=torch.float64).long()[:, None]
    seen = mask.sees(zero, zero, queries, keys).expand(len(queries), max_context)
    window = int(seen[-1].sum())
    if not window or not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise LazyLLMError(
            f"layer {layer} has chunked, bidirectional or sparse attention; "
            "only causal attention and sliding windows are supported"
        )
    return window % max_context


def _structure(layer: nn.Module) -> list[Any]:
    settings = [
        (name, type(module), {key: _plain(value) for key, value in vars(module).items() if key not in _NUMBERING})
        for name, module in layer.named_modules()
    ]
    shapes = [(name, parameter.shape) for name, parameter in layer.named_parameters()]
    return [settings, shapes, [_plain(buffer) for buffer in layer.buffers()]]


def _plain(value: object) -> object:
    if isinstance(value, Tensor):
        return value.tolist()
    return value if isinstance(value, int | float | str | tuple | list | None) else type(value)
