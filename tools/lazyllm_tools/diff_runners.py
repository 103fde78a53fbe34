"""Two Polygraphy runners: the bundle, recorded as it generates, and transformers, made to follow that recording."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata
from torch import Tensor, nn

from lazyllm_export.router_ties import Routing, settle
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.backends.slot_index import HIDDEN, AttentionMetadata
from lazyllm_runtime.backends.torch.delegated_recurrence import mixers
from lazyllm_runtime.backends.torch.weightless_model import find_layers, has_experts, weightless_model
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import layer_name
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.request import Logits, Scripted
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.attention_view import AttentionView
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_tools.tolerances import Tolerance

Floats = NDArray[np.floating[Any]]

# The reference runs a batch of two. One goes through the model undisturbed. The other is given the bundle's own input
# at every stage, so that a fault shows in its stage alone.
_CHAINED, _ISOLATED = 0, 1


@dataclass(frozen=True)
class Selection:
    layer: int
    newest: int
    """The token whose attention decided."""
    candidates: Indices
    chosen: Indices


@dataclass
class Recording(Observer):
    every_layer = True

    states: list[dict[int, Floats]]
    """[layers + 1] Each token's state after the embedding, and after each layer that it passed."""
    visible: list[dict[int, Indices]]
    """[layers] The tokens that each token attended to."""
    token_ids: list[int] = field(default_factory=list)
    selections: list[Selection] = field(default_factory=list)
    logits: list[Floats] = field(default_factory=list)

    def outputs(self, depth: int) -> tuple[list[int], Floats]:
        tokens = sorted(self.states[depth])
        return tokens, np.array([self.states[depth][token] for token in tokens], np.float32)

    def embedded(self, sequence: Sequence, tokens: Indices, token_ids: Indices) -> None:
        self.token_ids += token_ids.tolist()
        self._record_states(sequence, 0, tokens)

    def computed(
        self, sequence: Sequence, layers: range, metadata: AttentionMetadata, attention: AttentionView
    ) -> None:
        selected = attention.tokens[metadata.key_positions != HIDDEN]
        self.visible[attention.layer] |= {token: selected[selected <= token] for token in metadata.tokens.tolist()}
        self._record_states(sequence, layers.stop, metadata.tokens)

    def selected(self, sequence: Sequence, layer: int, candidates: Indices, chosen: Indices) -> None:
        if sequence.plan.selects_as_published and len(chosen):  # The reference has only the paper's scorer.
            self.selections.append(Selection(layer, sequence.length - 1, candidates, chosen))

    def stepped(self, sequence: Sequence, logits: Logits) -> None:
        self.logits.append(logits)

    def _record_states(self, sequence: Sequence, depth: int, tokens: Indices) -> None:
        states = sequence.states(tokens)
        on_host = sequence.backend.memory.download(states.buffer[states.rows])
        self.states[depth] |= zip(tokens.tolist(), on_host, strict=True)


def stage_names(layers: int) -> list[str]:
    return ["embedding", *map(layer_name, range(layers))]


class _Runner(BaseRunner):  # type: ignore[misc]
    def get_input_metadata_impl(self) -> TensorMetadata:
        return TensorMetadata().add("prompt", np.int64, (-1,))

    def infer_impl(self, feed_dict: dict[str, Indices]) -> dict[str, Floats]:
        started = perf_counter()
        outputs = self._outputs(feed_dict["prompt"])
        self.inference_time = perf_counter() - started
        return outputs

    def _outputs(self, prompt: Indices) -> dict[str, Floats]:
        raise NotImplementedError


class BundleRunner(_Runner):
    """Generates greedily under `policy`, through the stepping loop that serves requests."""

    def __init__(self, backend: Backend, bundle: Bundle, steps: int) -> None:
        super().__init__(name="bundle")
        self.policy = Policy()
        self.recording: Recording
        self._model = Model(bundle, backend, EngineSettings())
        self._layers, self._steps = bundle.manifest.shape.layers, steps

    def _outputs(self, prompt: Indices) -> dict[str, Floats]:
        recording = Recording([{} for _ in range(self._layers + 1)], [{} for _ in range(self._layers)])
        self.recording, planned = recording, self._model.plan(prompt.tolist(), self.policy, self._steps - 1)
        with self._model.engine.observed_by(recording):  # Logits that are not finite are a finding, not an error.
            self._model.engine.result(Scripted(planned, lambda logits: int(logits.argmax())))
        outputs = {name: recording.outputs(depth)[1] for depth, name in enumerate(stage_names(self._layers))}
        return outputs | {"head": np.array(recording.logits), "whole model": np.array(recording.logits)}


class TransformersRunner(_Runner):
    """The checkpoint's own forward pass in float32, with eager attention and masks that repeat the bundle's selections.

    A token passes each layer once, so one pass over all tokens, with a mask a layer, equals the bundle's many steps.
    """

    def __init__(self, model: Any, bundle_runner: BundleRunner, tolerance: Tolerance) -> None:
        super().__init__(name="transformers")
        self._model, self._bundle_runner, self._tolerance = model, bundle_runner, tolerance
        self._layers = find_layers(model)[1]
        in_layers = set(self._layers.parameters())
        for parameter in set(model.parameters()) - in_layers:
            parameter.data = parameter.data.float()
        for name, buffer in weightless_model(model.config, torch.float32, "eager").named_buffers():
            model.get_buffer(name).data = buffer  # Loading in a narrow dtype rounds some constants.
        self.attention: dict[int, Floats] = {}
        """For each cut layer, [tokens, tokens] averaged over heads."""
        self.router_ties: dict[int, dict[int, float]] = {}
        """By layer and token, where the bundle chose another expert: how much lower that one scores."""

    @torch.no_grad()
    def _outputs(self, prompt: Indices) -> dict[str, Floats]:
        recording = self._bundle_runner.recording
        token_ids = torch.tensor([recording.token_ids] * 2)
        outputs: dict[str, Floats] = {}
        with ExitStack() as hooks:
            for index, layer in enumerate(self._layers):
                stored = [parameter.data for parameter in layer.parameters()]
                hooks.enter_context(
                    layer.register_forward_pre_hook(partial(self._before, index, outputs), with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(partial(self._after, index, outputs, stored)))
                for mixer in mixers(layer):
                    vars(mixer)["forward"] = partial(_on_tokens, recording.outputs(index + 1)[0], mixer.forward)
                    hooks.callback(vars(mixer).pop, "forward")
                if any(map(has_experts, layer.modules())):
                    vars(layer)["forward"] = partial(self._following_ties, index, layer.forward)
                    hooks.callback(vars(layer).pop, "forward")
            for cut in self._bundle_runner.policy.cuts:
                for module in self._layers[cut.layer].children():
                    hooks.enter_context(module.register_forward_hook(partial(self._keep_attention, cut.layer)))
            logits = self._model(token_ids, use_cache=False, logits_to_keep=len(recording.logits)).logits
        return outputs | {"head": logits[_ISOLATED].numpy(), "whole model": logits[_CHAINED].numpy()}

    def _before(
        self,
        index: int,
        outputs: dict[str, Floats],
        layer: nn.Module,
        arguments: tuple[Any, ...],
        options: dict[str, Any],
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        layer.float()  # One at a time, so that a 7B model never exists in float32.
        hidden, *others = arguments or (options.pop("hidden_states"),)
        if index == 0:
            outputs["embedding"] = hidden[_CHAINED].numpy().copy()
            hidden = self._with_bundle_states(hidden, 0)
        mask = torch.full((hidden.shape[1],) * 2, -torch.inf).fill_diagonal_(0)
        for token, visible in self._bundle_runner.recording.visible[index].items():
            mask[token, visible] = 0

        def narrowed(given: Any) -> Any:
            """The model's own mask, which holds its sliding window, hides what it did and ours too."""
            is_mask = isinstance(given, Tensor) and given.ndim == 4 and given.shape[2:] == mask.shape
            return torch.minimum(given, mask) if is_mask else given

        return (hidden, *map(narrowed, others)), {name: narrowed(given) for name, given in options.items()}

    def _following_ties(
        self, index: int, forward: Callable[..., Any], hidden: Tensor, *others: Any, **options: Any
    ) -> Any:
        tokens, found = self._bundle_runner.recording.outputs(index + 1)
        batch, length, _ = hidden.shape

        def errors() -> Tensor:
            output = forward(hidden, *others, **options)
            expected = (output[0] if isinstance(output, tuple) else output)[_ISOLATED, tokens]
            by_row = torch.zeros(batch, length)
            by_row[_ISOLATED, tokens] = (expected - torch.from_numpy(found)).abs().amax(1) / expected.abs().amax(1)
            return by_row.flatten()

        settled = settle(errors, batch * length, self._tolerance.stage, self._tolerance.tie)
        self.router_ties[index] = {row % length: gap for row, gap in settled.gaps.items()}
        # Or the undisturbed states, which differ a little, would break other ties in their own way.
        both = {call: chosen.chunk(batch)[_ISOLATED].repeat(batch, 1) for call, chosen in settled.chosen.items()}
        with Routing(batch * length, both):
            return forward(hidden, *others, **options)

    def _after(
        self, index: int, outputs: dict[str, Floats], stored: list[Tensor], layer: nn.Module, _: Any, output: Any
    ) -> Any:
        hidden, *others = output if isinstance(output, tuple) else (output,)
        for parameter, data in zip(layer.parameters(), stored, strict=True):
            parameter.data = data
        outputs[layer_name(index)] = hidden[_ISOLATED, self._bundle_runner.recording.outputs(index + 1)[0]].numpy()
        hidden = self._with_bundle_states(hidden, index + 1)
        return (hidden, *others) if isinstance(output, tuple) else hidden

    def _keep_attention(self, index: int, module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, tuple) and getattr(output[1], "ndim", 0) == 4:  # A router's scores have fewer axes.
            self.attention[index] = output[1][_ISOLATED].mean(0).numpy()

    def _with_bundle_states(self, hidden: Tensor, depth: int) -> Tensor:
        tokens, states = self._bundle_runner.recording.outputs(depth)
        hidden = hidden.clone()
        hidden[_ISOLATED] = 0
        hidden[_ISOLATED, tokens] = torch.from_numpy(states)
        return hidden


def _on_tokens(
    tokens: list[int], forward: Callable[..., Tensor], hidden_states: Tensor, *others: Any, **options: Any
) -> Tensor:
    """No mask hides a token from a recurrence, so it is given only those that reached its layer."""
    result = torch.zeros_like(hidden_states)
    result[:, tokens] = forward(hidden_states[:, tokens], *others, **options)
    return result
