"""The checkpoint's own vision encoder and connector, which the exporter traces and the torch back end runs."""

from typing import Any

import torch
from torch import Tensor, nn

from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.torch.weightless_model import set_parameter, weightless_model
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import TILED
from lazyllm_runtime.bundle.weights import stored_config, stored_weights

WHOLE_CONFIG = "encoder.json"


def pixel_values(pixels: Tensor, layout: str) -> Tensor:
    """From one tile [1, 3, size, size]. A tiled model has an axis for a prompt's tiles."""
    return pixels[None] if layout == TILED else pixels


def tile_features(model: Any, pixels: Tensor, layout: str) -> Tensor:
    """[tokens, hidden]"""
    found = model.base_model.get_image_features(pixel_values(pixels.to(model.dtype), layout), return_dict=True)
    features: Tensor = found.pooler_output[0]
    return features


def encoder_parameters(model: Any) -> dict[str, nn.Parameter]:
    """Those outside the decoder and its head."""
    decoders = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return {name: each for name, each in model.named_parameters() if each not in decoders}


def open_encoder(bundle: Bundle, dtype: torch.dtype, device: torch.device) -> Graph:
    vision, model = bundle.manifest.vision, weightless_model(stored_config(bundle, WHOLE_CONFIG), dtype, "sdpa")
    assert vision
    stored = dict(stored_weights(bundle, of_encoder=True))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        # What the bundle lacks has no part in the features, and takes no memory.
        weight = stored.get(name, parameter.new_zeros(())).to(device, dtype, copy=True)
        set_parameter(model, name, nn.Parameter(weight.expand(parameter.shape), False))
    model.to(device)

    def encode(pixels: Tensor, features: Tensor) -> None:
        features.copy_(tile_features(model, pixels, vision.layout))

    return encode
