"""Present the decoder of a model that also takes images or sound as a language model of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_MAPPING, PreTrainedConfig

from lazyllm_export.conversions import converted_tensors
from lazyllm_export.shards import StoredTensor
from lazyllm_runtime.backends.torch.weightless_model import stored_names, weightless_model
from lazyllm_runtime.errors import LazyLLMError


def decoder_config(whole: PreTrainedConfig) -> PreTrainedConfig:
    text = whole.get_text_config()
    is_known = type(text) in MODEL_FOR_CAUSAL_LM_MAPPING or type(text) in MODEL_MAPPING
    if text is whole or not is_known or whole.is_encoder_decoder:
        raise LazyLLMError(
            f"the model type {whole.model_type!r} is not supported, even with --text-only: "
            "transformers has no decoder-only language model for its text alone"
        )
    model = weightless_model(whole, torch.float32, "eager")
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    settings = text.to_dict() | {"architectures": None, "tie_word_embeddings": is_tied}
    config: PreTrainedConfig = type(text).from_dict(settings | {"dtype": whole.dtype or text.dtype})
    return config


def renamed_tensors(
    whole: PreTrainedConfig, language_model: Any, tensors: Mapping[str, StoredTensor], owner: str, with_encoder: bool
) -> dict[str, StoredTensor]:
    """The decoder's by their names in a language model, and the encoder's by theirs in the whole."""
    model = weightless_model(whole, torch.float32, "eager")
    prefixes = dict(zip(_decoder_prefixes(model), _decoder_prefixes(language_model), strict=True))
    tensors, names = converted_tensors(model, tensors, owner, tuple(prefixes)), dict[str, str | None]()
    for name, stored in stored_names(model, tensors).items():
        prefix = next((each for each in prefixes if name.startswith(each)), None)
        new_name = prefixes[prefix] + name.removeprefix(prefix) if prefix else name if with_encoder else None
        names[stored] = names.get(stored) or new_name
    return {new: tensor for stored, tensor in tensors.items() if (new := names.get(stored, stored))}


def as_language_model(model: Any, config: PreTrainedConfig) -> Any:
    """It shares the whole model's weights."""
    return _with_decoder_of(model, weightless_model(config, model.dtype, "eager"))


def as_whole_model(language_model: Any, whole: PreTrainedConfig) -> Any:
    """For text alone: only the decoder has weights."""
    return _with_decoder_of(language_model, weightless_model(whole, language_model.dtype, "eager"))


def _with_decoder_of(source: Any, model: Any) -> Any:
    for prefix, part in zip(_decoder_prefixes(model), _decoder_parts(source), strict=True):
        model.set_submodule(prefix[:-1], part)
    return model


def _decoder_parts(model: Any) -> tuple[torch.nn.Module, torch.nn.Module]:
    decoder = model.get_decoder()  # It may be a language model, with the head.
    return decoder.get_decoder() if decoder.get_output_embeddings() else decoder, model.get_output_embeddings()


def _decoder_prefixes(model: Any) -> list[str]:
    names = {module: f"{name}." for name, module in model.named_modules()}
    return [names[part] for part in _decoder_parts(model)]
