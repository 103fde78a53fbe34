"""The checkpoint's own transformers model, with no weights and with attention handed to the caller.

Running it with its layers bypassed yields whatever it does around them (rotary angles, scaling, the final norm), so
none of that is written in this project. It needs torch, so the base install never imports it.
"""

from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig

from lazyllm_runtime.errors import LazyLLMError

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""(query, key, value [1, heads, rows, head_size], scale) -> context [1, rows, heads, head_size]"""

LayerCall = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments that the model gave a layer. The first is the hidden states."""

_HEAD_SIZES = (16, 32, 64, 80, 96, 128, 256)


def _delegate_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    size = query.shape[-1]
    if size in _HEAD_SIZES:
        return attend(query, key, value, scaling), None
    if size > _HEAD_SIZES[-1]:
        raise LazyLLMError(f"a head size of {size} is not supported; the limit is {_HEAD_SIZES[-1]}")
    # Fused kernels take only those sizes. Zeros change no product.
    padding = (0, next(larger for larger in _HEAD_SIZES if larger > size) - size)
    query, key, value = (nn.functional.pad(part, padding) for part in (query, key, value))
    return attend(query, key, value, scaling)[..., :size], None


AttentionInterface.register("lazyllm", _delegate_attention)


class _LastLayerReached(Exception):
    pass


class Skeleton:
    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        self.model = _model_without_weights(config, dtype)
        self._layers_name, self.layers = find_layers(self.model)

    def layer_prefix(self, index: int) -> str:
        return f"{self._layers_name}.{index}."

    def parameters(self, layer: int | None) -> dict[str, nn.Parameter]:
        """One layer's, or with None those outside the layers. A tied parameter is there under each of its names."""
        if layer is not None:
            return dict(self.layers[layer].named_parameters(self.layer_prefix(layer)[:-1], remove_duplicate=False))
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in named if not name.startswith(self._layers_name + ".")}

    def stored_names(self, stored: Container[str]) -> dict[str, str]:
        """The name that each parameter is stored under: its own, unless only one that it is tied to is there."""
        parameters = dict(self.model.named_parameters(remove_duplicate=False))
        tied = {id(parameter): name for name, parameter in parameters.items() if name in stored}
        return {name: name if name in stored else tied.get(id(each), name) for name, each in parameters.items()}

    def embed(self, token_ids: Tensor) -> Tensor:
        """[rows] -> [rows, hidden]"""
        hidden: Tensor = self.layer_calls(token_ids, torch.zeros_like(token_ids))[0][0][0]
        return hidden[0]

    def layer_calls(self, token_ids: Tensor, positions: Tensor) -> list[LayerCall]:
        calls: list[LayerCall] = []

        def record(*arguments: Any, **options: Any) -> Any:
            calls.append((arguments, options))
            if len(calls) == len(self.layers):
                raise _LastLayerReached
            return arguments[0]

        with suppress(_LastLayerReached):
            self._run_with_layers_as(record, token_ids, positions)
        return calls

    def run_layer(self, index: int, hidden: Tensor, call: LayerCall, attend: Attend) -> Tensor:
        """[rows, hidden] -> [rows, hidden]"""
        (_, *arguments), options = call
        output: Tensor = self.layers[index](hidden[None], *arguments, **options, attend=attend)
        return output[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """[1, hidden] -> float32 [vocab]"""
        placeholder = torch.zeros(1, dtype=torch.int64, device=hidden.device)
        return self._run_with_layers_as(lambda *_, **__: hidden[None], placeholder, placeholder).flatten().float()

    def _run_with_layers_as(self, stand_in: Callable[..., Any], token_ids: Tensor, positions: Tensor) -> Tensor:
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(patch.object(layer, "forward", stand_in))
            output = self.model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, return_dict=True
            )
        logits: Tensor = output.logits
        return logits


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    return next(
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers
    )


def _model_without_weights(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers, such as rotary frequencies, are real: no checkpoint stores them."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        try:
            return AutoModelForCausalLM.from_config(config, attn_implementation="lazyllm", dtype=dtype).eval()
        except Exception as error:  # Settings are checked only by being used.
            raise LazyLLMError(f"config.json describes no valid model: {type(error).__name__}: {error}") from error
