"""Refuse a layer that needs more than its rows' states and positions, which are all that a revived token has."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from lazyllm_runtime.backends.torch.skeleton import LayerCall, Skeleton
from lazyllm_runtime.errors import LazyLLMError


def refuse_side_inputs(skeleton: Skeleton) -> None:
    position = torch.zeros(1, dtype=torch.int64)
    calls = skeleton.layer_calls(position, position)
    # The weights are zeros, so NaN shows where an embedding goes.
    with skeleton.model.get_input_embeddings().register_forward_hook(lambda _, __, rows: rows * torch.nan):
        other_calls = skeleton.layer_calls(position + 1, position)
    kinds: dict[tuple[str, ...], int] = {}
    for index, layer in enumerate(skeleton.layers):
        if not all(map(torch.equal, _side_inputs(calls[index]), _side_inputs(other_calls[index]))):
            raise LazyLLMError(
                f"layer {index} reads each token's id or embedding beside its state; per-layer inputs are not supported"
            )
        kinds.setdefault(tuple(layer.state_dict()), index)
    for index in kinds.values():
        if _needs_an_earlier_layer(skeleton, index, skeleton.layer_calls(position, position)[index]):
            raise LazyLLMError(
                f"layer {index} reads what an earlier layer leaves for it; "
                "layers that share keys and values (shared KV caches) are not supported"
            )


def _needs_an_earlier_layer(skeleton: Skeleton, index: int, call: LayerCall) -> bool:
    """A model hands such layers a dictionary, which is empty when a layer runs alone."""
    arguments, options = call
    if any(isinstance(each, Mapping) for each in (*arguments, *options.values())):
        try:
            skeleton.dry_run(index, call)
        except KeyError:
            return True
    return False


def _side_inputs(call: LayerCall) -> list[Tensor]:
    (_, *arguments), options = call
    return [each for each in tree_leaves((arguments, options)) if isinstance(each, Tensor)]
