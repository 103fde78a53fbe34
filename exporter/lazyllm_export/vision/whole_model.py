"""Present a vision-language model's decoder as a language model of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from lazyllm_export.shards import StoredTensor
from lazyllm_export.support import refuse_unsupported_model
from lazyllm_runtime.backends.torch.weightless_model import stored_names, weightless_model


def decoder_config(whole: PreTrainedConfig) -> PreTrainedConfig:
    text, model = whole.get_text_config(), weightless_model(whole, torch.float32, "eager")
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    settings = text.to_dict() | {"architectures": None, "tie_word_embeddings": is_tied, "dtype": whole.dtype}
    refuse_unsupported_model(settings)
    config: PreTrainedConfig = type(text).from_dict(settings)
    return config


def renamed_tensors(
    whole: PreTrainedConfig, decoder: PreTrainedConfig, tensors: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The decoder's by their names in a language model, and the encoder's by theirs in the whole."""
    model, language_model = (weightless_model(config, torch.float32, "eager") for config in (whole, decoder))
    prefixes = list(zip(_decoder_prefixes(model), _decoder_prefixes(language_model), strict=True))
    names: dict[str, str] = {}
    for name, stored in stored_names(model, tensors).items():
        for prefix, own_prefix in prefixes:
            if name.startswith(prefix):
                name = own_prefix + name.removeprefix(prefix)
                break
        names.setdefault(stored, name)
    return {names.get(stored, stored): tensor for stored, tensor in tensors.items()}


def as_language_model(model: Any, config: PreTrainedConfig) -> Any:
    """It shares the whole model's weights."""
    language_model = weightless_model(config, model.dtype, "eager")
    for prefix, part in zip(_decoder_prefixes(language_model), _decoder_parts(model), strict=True):
        language_model.set_submodule(prefix[:-1], part)
    return language_model


def _decoder_parts(model: Any) -> tuple[torch.nn.Module, torch.nn.Module]:
    return model.get_decoder(), model.get_output_embeddings()


def _decoder_prefixes(model: Any) -> list[str]:
    names = {module: f"{name}." for name, module in model.named_modules()}
    return [names[part] for part in _decoder_parts(model)]
