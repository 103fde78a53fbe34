"""Hold the written graphs to the checkpoint's own forward pass, a layer at a time, before the bundle appears.

The reference shares nothing with tracing.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.router_ties import Routing, settle
from lazyllm_export.staging import Staging
from lazyllm_export.streamed_model import streamed_model
from lazyllm_export.whole_model import as_whole_model
from lazyllm_export.widened_graph import WidenedGraph
from lazyllm_runtime.backends.onnxruntime.stored_recurrence import STATE
from lazyllm_runtime.backends.torch.weightless_model import find_layers, has_experts
from lazyllm_runtime.bundle.manifest import Attention, ModelShape, Recurrence, layer_name
from lazyllm_runtime.errors import LazyLLMError

Floats = NDArray[np.float32]

_TOKENS = 40
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_TOLERANCES = {"float32": 1e-3, "float16": 4e-3, "bfloat16": 2e-2}
"""As a share of the largest change that a stage makes to a row. A narrow dtype rounds the graph's constants."""


class Verification:
    def __init__(
        self,
        checkpoint: Checkpoint,
        staging: Staging,
        shape: ModelShape,
        attention: Sequence[Attention],
        recurrences: Sequence[Recurrence | None],
        dtype: str,
        weight: Callable[[str], Tensor],
        report: Callable[[str], None],
    ) -> None:
        """`weight` gives a parameter in float32, rounded as the bundle's is."""
        self._checkpoint, self._staging = checkpoint, staging
        self._heads = [each.heads_in(shape) for each in attention]
        self._state_sizes = [each.state_size if each else 0 for each in recurrences] or [0] * shape.layers
        self._dtype, self._weight, self._report = dtype, weight, report
        self._has_experts = any(map(has_experts, checkpoint.model.modules()))
        count = min(_TOKENS, shape.max_context)
        # A multimodal model treats the placeholders of images and sound apart.
        marks = [each for name, each in vars(checkpoint.whole_config).items() if _PLACEHOLDER.fullmatch(name) and each]
        self._token_ids = np.random.default_rng(0).choice(np.setdiff1d(np.arange(shape.vocab_size), marks), count)
        self._positions = np.arange(shape.max_context - count, shape.max_context, dtype=np.float32)
        self._states: Floats
        """The last stage's output in the reference."""

    @torch.no_grad()
    def run(self) -> None:
        model = streamed_model(self._checkpoint.config, self._weight)
        layers = find_layers(model)[1]
        layers[0].register_forward_pre_hook(self._check_embedding, with_kwargs=True)
        for index, layer in enumerate(layers):
            vars(layer)["forward"] = partial(self._check_layer, index, layer.forward)
        if self._checkpoint.is_multimodal and not self._checkpoint.has_vision:  # It may change the logits.
            model = as_whole_model(model, self._checkpoint.whole_config)
        token_ids, positions = (torch.from_numpy(each).long()[None] for each in (self._token_ids, self._positions))
        mask = torch.ones_like(token_ids)
        logits = model(input_ids=token_ids, attention_mask=mask, position_ids=positions, use_cache=False).logits
        rows = np.arange(len(self._states))[-2:]
        found = self._graph("head")(states=self._states, rows=rows)["logits"]
        self._compare("head", found.reshape(len(rows), -1), logits[0, -2:].numpy())

    def _check_embedding(self, layer: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        self._states = (arguments[0] if arguments else options["hidden_states"])[0].numpy().copy()
        found = self._graph("embedding")(token_ids=self._token_ids, positions=self._positions)["hidden"]
        self._compare("embedding", found, self._states)

    def _check_layer(self, index: int, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._report(f"Checking layer {index}")
        found, chosen = self._run_layer(index), {}

        def errors() -> Tensor:
            return torch.from_numpy(_errors(found, _states_in(forward(*arguments, **options)), self._states))

        if self._has_experts:
            chosen = settle(errors, len(found), _TOLERANCES[self._dtype], _TOLERANCES[self._dtype]).chosen
        with Routing(len(found), chosen):
            output = forward(*arguments, **options)
        self._compare(layer_name(index), found, expected := _states_in(output), self._states)
        self._states = expected
        return output

    def _run_layer(self, index: int) -> Floats:
        """In three calls, as in serving: a prefill, more rows under a mask, and one row."""
        graph, count, found = self._graph(layer_name(index)), len(self._states), []
        cache = np.zeros((1, self._heads[index].kv_heads, count, self._heads[index].head_size), np.float32)
        carried = {"key_cache": cache, "value_cache": cache, STATE: np.zeros((1, self._state_sizes[index]), np.float32)}
        for call, (start, stop) in enumerate(pairwise(sorted({0, count * 3 // 4, count - 1, count}))):
            results = graph(
                states=self._states,
                rows=np.arange(start, stop),
                positions=self._positions[start:stop],
                first_slot=np.array([start]),
                key_positions=self._positions[:stop],
                masked=np.array([call == 1]),
                starts=np.array([0, stop - start], np.int32),
                **carried,
            )
            carried = {name: results[f"{name}_out"] for name in carried if f"{name}_out" in results}
            found.append(results["hidden"])
        return np.concatenate(found)

    def _graph(self, name: str) -> WidenedGraph:
        return WidenedGraph(self._staging.path(f"{name}.onnx"), load_as_written=self._dtype == "float16")

    def _compare(self, stage: str, found: Floats, expected: Floats, before: Floats | float = 0) -> None:
        require_close(self._checkpoint, self._dtype, stage, found, expected, before)


def require_close(
    checkpoint: Checkpoint, dtype: str, stage: str, found: Floats, expected: Floats, before: Floats | float = 0
) -> None:
    error = float(_errors(found, expected, before).max()) if found.shape == expected.shape else np.inf
    if not error <= _TOLERANCES[dtype]:
        raise LazyLLMError(
            f"{checkpoint.name} failed the export's check, so no bundle was written: {stage} differs from "
            f"the checkpoint's own code by {error:.1e}, above {_TOLERANCES[dtype]:g}; the model type "
            f"{checkpoint.whole_config.model_type!r} does something there that is not supported"
        )


def _errors(found: Floats, expected: Floats, before: Floats | float) -> Floats:
    """By row."""
    # A small change to a large state is itself known only roughly.
    scale = np.maximum(np.abs(expected - before), np.abs(expected) / 100).max(-1).clip(1e-20)
    errors: Floats = np.abs(found - expected).max(-1) / scale
    return errors


def _states_in(output: Any) -> Floats:
    states: Floats = (output[0] if isinstance(output, tuple) else output)[0].numpy().copy()
    return states
