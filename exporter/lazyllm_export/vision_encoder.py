"""The vision encoder's part of an export: its weights, their smoothing, and its check."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.model_graphs import refusing_failures
from lazyllm_export.smoothing import Smoothing
from lazyllm_export.streamed_model import load_while_running
from lazyllm_export.tracing import Traced
from lazyllm_export.verification import require_close
from lazyllm_export.vision.encoder_graph import trace_encoder
from lazyllm_export.vision.pictures import drawn_picture
from lazyllm_export.vision.processor import vision_settings
from lazyllm_export.w8a8_matmuls import matrix_groups, with_w8a8_matmuls
from lazyllm_export.weights import Weight, rounded_weight
from lazyllm_export.widened_graph import WidenedGraph
from lazyllm_runtime.backends.pixels import normalised
from lazyllm_runtime.backends.torch.encoder import encoder_parameters, pixel_values
from lazyllm_runtime.backends.torch.weightless_model import weightless_model
from lazyllm_runtime.bundle.manifest import ENCODER

logger = logging.getLogger("lazyllm_export")

_SMOOTHING_TILES = 2


class _DecoderReached(Exception):
    pass


class Encoder:
    def __init__(self, checkpoint: Checkpoint, target: str, dtype: str) -> None:
        self._checkpoint, self._dtype, self._smoothing = checkpoint, dtype, Smoothing()
        config = checkpoint.whole_config
        with refusing_failures(config, "tracing"):
            self.vision = vision_settings(checkpoint.processor, config)
            self._traced = trace_encoder(config, self.vision, target, dtype)
            parameters = encoder_parameters(weightless_model(config, torch.float32, "eager"))
        self.shapes = {name: tuple(each.shape) for name, each in parameters.items()}
        """With those, such as a last layer's, that have no part in the features."""

    def require_weights(self) -> None:
        for name in self._traced.parameters:
            self._checkpoint.require_tensor(name, self.shapes[name])

    def graph(self) -> Traced:
        factors = self._smoothing.factors
        return with_w8a8_matmuls(self._traced, factors) if factors else self._traced

    def weights(self) -> dict[str, tuple[str, Weight]]:
        return {name: (name, self._weight(name)) for name in self._traced.parameters}

    def smooth(self) -> list[str]:
        """For W8A8. Returns the matrices that stay in floating point."""
        model = self._streamed_model()
        self._smoothing.watch(model, matrix_groups(self._traced), self._loader())
        with refusing_failures(self._checkpoint.whole_config, "the fitting of W8A8"):
            self._first_states(model, torch.cat([self._pixels(seed) for seed in range(_SMOOTHING_TILES)]))
        if harmed := self._smoothing.harmed:
            worst = max(harmed, key=harmed.__getitem__)
            logger.warning(
                "%d of the vision encoder's matrices stay in %s: int8 would move the output of %s by %.0f%%",
                *(len(harmed), self._dtype, worst, 100 * harmed[worst]),
            )
        return list(harmed)

    def check(self, graph: Path) -> None:
        """Against the whole model's own forward pass, which also shows that nothing else changes a visual token."""
        pixels = self._pixels(_SMOOTHING_TILES)
        with refusing_failures(self._checkpoint.whole_config, "the check of its graphs"):
            expected = self._first_states(self._streamed_model(), pixels)[0, 1:].numpy()
            found = WidenedGraph(graph, self._dtype == "float16")(pixels=pixels.numpy())["features"]
        require_close(self._checkpoint, self._dtype, ENCODER, found, expected)

    def _weight(self, name: str) -> Weight:
        return Weight(name, self.shapes[name], smoothing=self._smoothing.factors.get(name))

    def _pixels(self, seed: int) -> Tensor:
        side = self.vision.tile_size
        return torch.from_numpy(normalised(np.asarray(drawn_picture(side, side, seed)), self.vision))

    def _loader(self) -> Callable[[str], Tensor]:
        """It gives weights as they would be stored now."""
        weights, dtype = {name: self._weight(name) for name in self._traced.parameters}, getattr(torch, self._dtype)
        return lambda name: rounded_weight(self._checkpoint, weights[name], dtype)

    def _streamed_model(self) -> Any:
        """Only the encoder has weights."""
        model, weight = weightless_model(self._checkpoint.whole_config, torch.float32, "eager"), self._loader()
        for owner in {name.rpartition(".")[0] for name in self._traced.parameters}:
            load_while_running(model.get_submodule(owner), owner, weight, recurse=False)
        return model

    @torch.no_grad()
    def _first_states(self, model: Any, pixels: Tensor) -> Tensor:
        """What the decoder's first layer gets for one token of text, and then these tiles."""
        found = []

        def stop(_: nn.Module, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
            found.append(arguments[0] if arguments else options["hidden_states"])
            raise _DecoderReached

        vision = self.vision
        token_ids = torch.tensor([[int(not vision.token_id)] + [vision.token_id] * vision.tile_tokens * len(pixels)])
        layers = next(each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
        layers[0].register_forward_pre_hook(stop, with_kwargs=True)
        with suppress(_DecoderReached):
            model(input_ids=token_ids, pixel_values=pixel_values(pixels, vision.layout), use_cache=False)
        return found[0]
