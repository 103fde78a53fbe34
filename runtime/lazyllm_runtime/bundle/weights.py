"""A bundle's settings and weights, as transformers and torch take them."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from lazyllm_runtime.bundle import Bundle, w8a8
from lazyllm_runtime.bundle.manifest import ENCODER, weights_role
from lazyllm_runtime.bundle.quantisation import CODES, SCALES, ZERO_POINTS, dequantise
from lazyllm_runtime.files import read_json

TRANSPOSED = ".T"
"""It ends the name of a stack of experts that the checkpoint has as [experts, inputs, outputs]."""


def config_from(settings: Mapping[str, Any]) -> PreTrainedConfig:
    """From a config.json, in which transformers spells infinity as an object."""
    decoded = json.loads(
        json.dumps(settings), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )
    config: PreTrainedConfig = AutoConfig.for_model(**decoded)
    return config


def stored_config(bundle: Bundle, role: str = "config.json") -> PreTrainedConfig:
    bundle.verify_files(role)
    path = bundle.path(role)
    settings = read_json(path, str(path))
    try:
        return config_from(settings)
    except Exception as error:  # Another version of transformers may reject it, with any kind of error.
        raise bundle.damaged(f"{path.name} does not load ({error})") from error


def stored_tensors(bundle: Bundle, role: str) -> dict[str, Tensor]:
    """Of one file, with palettes expanded."""
    location = bundle.weights_location(role)
    with bundle.readable_weights([location]) as folder:
        return load_file(folder / location)


def stored_weights(bundle: Bundle, of_encoder: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The decoder's, or the vision encoder's. A quantised one is turned back into floating point."""
    for name, tensor in _as_stored(bundle, of_encoder):
        yield (name.removesuffix(TRANSPOSED), tensor.mT) if name.endswith(TRANSPOSED) else (name, tensor)


def dequantised(parts: Mapping[str, Tensor]) -> Tensor:
    """A matrix, or a stack of them."""
    if w8a8.SMOOTHING not in parts:
        if parts[SCALES].ndim == 2:
            return dequantise(parts)
        experts = range(len(parts[SCALES]))
        return torch.stack([dequantise({part: each[expert] for part, each in parts.items()}) for expert in experts])
    if parts[SCALES].ndim == 1:
        return w8a8.dequantise(parts)
    flat = {CODES: parts[CODES].flatten(0, 1).T, SCALES: parts[SCALES].flatten()}
    return w8a8.dequantise({**parts, **flat}).view(parts[CODES].shape)


def _as_stored(bundle: Bundle, of_encoder: bool) -> Iterator[tuple[str, Tensor]]:
    for role in bundle.manifest.files:
        if role.endswith(".safetensors") and (role == weights_role(ENCODER)) == of_encoder:
            quantised: dict[str, dict[str, Tensor]] = {}
            for stored, tensor in stored_tensors(bundle, role).items():
                name, _, part = stored.rpartition(".")
                if bundle.manifest.quantisation and part in (CODES, SCALES, ZERO_POINTS, w8a8.SMOOTHING):
                    quantised.setdefault(name, {})[part] = tensor
                else:
                    yield stored, tensor
            for name, parts in quantised.items():
                yield name, dequantised(parts).to(getattr(torch, bundle.manifest.dtype))
