"""An attention implementation for transformers that hands queries, keys and values to our caller."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from lazyllm_runtime.errors import LazyLLMError

IMPLEMENTATION = "lazyllm"

Attend = Callable[..., Tensor]
"""(query, key, value [1, heads, rows, head_size], scale, soft cap or 0) -> context [1, rows, heads, head_size]

A layer with attention sinks gives those too, [heads].
"""

_HEAD_SIZES = (16, 32, 64, 80, 96, 128, 256, 512)
_HARMLESS_TENSORS = ("position_ids", "cache_position")
_FEATURES = {"attention_mask": "a mask or bias of the model's own making"}
_attend: ContextVar[Attend] = ContextVar("attend")


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)


def _delegate(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> tuple[Tensor, None]:
    sinks = [each for each in [options.pop("s_aux", None)] if each is not None]
    for name, option in {"attention_mask": attention_mask, **options}.items():
        if isinstance(option, Tensor) and name not in _HARMLESS_TENSORS:
            raise LazyLLMError(f"attention with {_FEATURES.get(name, name)} is not supported")
    size, value_size = query.shape[-1], value.shape[-1]
    scale = size**-0.5 if options.get("scaling") is None else float(options["scaling"])
    padded = next((larger for larger in _HEAD_SIZES if larger >= max(size, value_size)), None)
    if padded is None:
        raise LazyLLMError(f"a head size of {max(size, value_size)} is not supported; the limit is {_HEAD_SIZES[-1]}")
    # Fused kernels take only those sizes. Zeros change no product.
    query, key, value = (
        part if part.shape[-1] == padded else nn.functional.pad(part, (0, padded - part.shape[-1]))
        for part in (query, key, value)
    )
    context = _attend.get()(query, key, value, scale, float(options.get("softcap") or 0), *sinks)
    return (context if value_size == padded else context[..., :value_size]).contiguous(), None  # Some models view it.


AttentionInterface.register(IMPLEMENTATION, _delegate)
