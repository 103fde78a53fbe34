"""The checkpoint's own transformers model, with no weights and with attention and recurrences handed to the caller.

Running it with its layers bypassed yields whatever it does around them (rotary angles, scaling, the final norm), so
none of that is written in this project. It needs torch, so the base install never imports it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from lazyllm_runtime.backends.torch.delegated_attention import IMPLEMENTATION, Attend, attending_with
from lazyllm_runtime.backends.torch.delegated_recurrence import (
    Recur,
    delegate_recurrence,
    mixers,
    recurring_with,
)
from lazyllm_runtime.backends.torch.weightless_model import find_layers, set_experts_implementation, weightless_model
from lazyllm_runtime.bundle.manifest import Recurrence
from lazyllm_runtime.errors import LazyLLMError

LayerCall = tuple[tuple[Any, ...], dict[str, Any]]
"""The arguments that the model gave a layer. The first is the hidden states."""


class _LastLayerReached(Exception):
    pass


class _ExactPositions(TorchFunctionMode):
    """Our positions are floating point, but a table of positions takes integers, and TF32 would round them."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding and args[0].is_floating_point():
            args = args[0].long(), *args[1:]
        elif func is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].is_floating_point():
            args = args[0], args[1].long()
        elif func in (Tensor.__matmul__, Tensor.matmul) and _is_outer_product(*args):  # The rotary angles.
            func = Tensor.mul
        return func(*args, **kwargs or {})


def _is_outer_product(left: Tensor, right: Tensor) -> bool:
    return not torch.compiler.is_exporting() and left.ndim == right.ndim > 1 and left.shape[-1] == 1


class Skeleton:
    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        self.model = _model_with_delegated_attention(config, dtype)
        self._layers_name, self.layers = find_layers(self.model)
        _freeze_rotary_frequencies(self.model)
        for index, layer in enumerate(self.layers):
            for mixer in mixers(layer):
                delegate_recurrence(index, mixer)
        token = torch.zeros(1, dtype=torch.int64)
        output, is_delegated = self.dry_run(0, self.layer_calls(token, token, 1)[0])
        self._layers_return_tuples = isinstance(output, tuple)
        if not is_delegated:
            raise _not_delegated(config)
        # Both group the rows by expert. The first also knows what a CUDA graph can capture.
        set_experts_implementation(self.model, "auto" if "auto" in ALL_EXPERTS_FUNCTIONS else "grouped_mm")

    def layer_prefix(self, index: int) -> str:
        return f"{self._layers_name}.{index}."

    def parameters(self, layer: int | None) -> dict[str, nn.Parameter]:
        """One layer's, or with None those outside the layers. A tied parameter is there under each of its names."""
        if layer is not None:
            return dict(self.layers[layer].named_parameters(self.layer_prefix(layer)[:-1], remove_duplicate=False))
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: parameter for name, parameter in named if not name.startswith(self._layers_name + ".")}

    def embed(self, token_ids: Tensor, positions: Tensor) -> Tensor:
        """[rows] -> [rows, hidden]"""
        hidden: Tensor = self.layer_calls(token_ids, positions, 1)[0][0][0]
        return hidden[0]

    def layer_calls(self, token_ids: Tensor, positions: Tensor, count: int | None = None) -> list[LayerCall]:
        """Of the first `count` layers, or of all."""
        calls: list[LayerCall] = []

        def record(*arguments: Any, **options: Any) -> Any:
            calls.append((arguments or (options.pop("hidden_states"),), options))
            if len(calls) == (count or len(self.layers)):
                raise _LastLayerReached
            return self._as_returned(calls[-1][0][0])

        with suppress(_LastLayerReached):
            self._run_with_layers_as(record, token_ids, positions)
        return calls

    def run_layer(
        self, index: int, hidden: Tensor, call: LayerCall, attend: Attend, recur: Recur | None = None
    ) -> Tensor:
        """[rows, hidden] -> [rows, hidden]"""
        (_, *arguments), options = call
        with attending_with(attend), recurring_with(recur):
            output = self.layers[index](hidden[None], *arguments, **options)
        batch: Tensor = output[0] if self._layers_return_tuples else output
        return batch[0]

    def dry_run(self, index: int, call: LayerCall) -> tuple[Any, bool]:
        """With no token seeing another. Returns its output, and whether it handed us attention or a recurrence."""
        handed: list[Tensor] = []

        def attend(query: Tensor, *_: object) -> Tensor:
            handed.append(query)
            return query.transpose(1, 2)

        def recur(kind: Recurrence, inputs: Tensor, *_: object) -> Tensor:
            handed.append(inputs)
            return inputs[..., : kind.width]

        with attending_with(attend), recurring_with(recur):
            return self.layers[index](*call[0], **call[1]), bool(handed)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] -> float32 [rows x vocab]"""
        tokens, returned = torch.zeros_like(hidden[:, 0], dtype=torch.int64), self._as_returned(hidden[None])
        return self._run_with_layers_as(lambda *_, **__: returned, tokens, tokens).flatten().float()

    def _as_returned(self, hidden: Tensor) -> Any:
        return (hidden, None) if self._layers_return_tuples else hidden

    def _run_with_layers_as(self, stand_in: Callable[..., Any], token_ids: Tensor, positions: Tensor) -> Tensor:
        with ExitStack() as stack, _ExactPositions():
            for layer in self.layers:
                vars(layer)["forward"] = stand_in  # An instance's attribute hides its class's method.
                stack.callback(vars(layer).pop, "forward")
            output = self.model(
                input_ids=token_ids[None], position_ids=positions[None], use_cache=False, return_dict=True
            )
        logits: Tensor = output.logits
        return logits


def _model_with_delegated_attention(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    try:
        model = weightless_model(config, dtype, "eager")
    except Exception as error:  # Settings are checked only by being used.
        raise LazyLLMError(f"config.json describes no valid model: {type(error).__name__}: {error}") from error
    model.set_attn_implementation(IMPLEMENTATION)
    if model.config._attn_implementation != IMPLEMENTATION:
        raise _not_delegated(config)
    return model


def _not_delegated(config: PreTrainedConfig) -> LazyLLMError:
    return LazyLLMError(
        f"the model type {config.model_type!r} is not supported: it has a state-space or recurrent layer of an "
        "unknown kind, or attention that does not go through transformers' AttentionInterface"
    )


def _freeze_rotary_frequencies(model: nn.Module) -> None:
    """The types `dynamic` and `longrope` change them past a length that the exporter keeps the context within."""
    for module in model.modules():
        kinds = vars(module).get("rope_type")
        if kinds is not None:
            vars(module)["rope_type"] = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
