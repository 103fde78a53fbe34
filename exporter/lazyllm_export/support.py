"""Model features that the exporter refuses by name. The export's own check catches those that nothing here foresees."""

import logging
import re
from typing import Any

from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]

from lazyllm_runtime.errors import LazyLLMError, require_integer

logger = logging.getLogger("lazyllm_export")

_FEATURES = {
    r"(num_(local_)?|n_routed_|moe_num_)experts": "a mixture of experts",
    r"mamba_.*|ssm_.*|state_size": "state-space layers",
    r"(text|audio)_config": "several models in one, such as a text and an audio model",
    r"is_encoder_decoder|add_cross_attention|encoder_layers": "an encoder",
    r"(use_)?alibi": "ALiBi position biases",
    r"num_kv_shared_layers": "layers that share keys and values",
}
"""By the settings that switch them on."""
_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_IMAGE_PROCESSORS = "Idefics3Processor", "SmolVLMProcessor", "LlavaProcessor"
"""The models that use these put visual tokens among the text's, with the same positions and causal attention."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


def refuse_unsupported_model(settings: dict[str, Any]) -> None:
    """Check config.json as it is stored, before transformers interprets it."""
    kind = settings.get("model_type")
    if settings.get("quantization_config"):
        raise LazyLLMError("checkpoints with a quantization_config are not supported; use the floating-point original")
    if settings.get("vision_config"):
        return _refuse_unsupported_vision(str(kind), settings)
    own_class = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(str(kind))
    _refuse_own_code(settings.get("auto_map") or {}, own_class)
    if own_class is None or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise LazyLLMError(
            f"the model type {kind!r} is not supported; use a decoder-only language model that transformers knows"
        )
    if not all(re.search("ForCausalLM|LMHeadModel", name) for name in settings.get("architectures") or []):
        _refuse_features(kind, settings)
        raise LazyLLMError(f"{settings['architectures']} is not supported; use a causal language model")
    if settings.get("is_causal") is False:
        raise LazyLLMError("bidirectional attention (is_causal: false) is not supported")


def refuse_unsupported_layers(config: PreTrainedConfig) -> None:
    _refuse_features(config.model_type, config.to_dict())
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _LAYER_TYPES:
            raise LazyLLMError(f"layers of the type {kind!r} are not supported, nor other state-space or linear layers")
    for rope in _rope_settings(config):
        if rope["rope_type"] not in _ROPE_TYPES:
            raise LazyLLMError(f"the rope type {rope['rope_type']!r} is not supported; {', '.join(_ROPE_TYPES)} are")


def context_length(config: PreTrainedConfig, asked: int | None) -> int:
    trained = int(config.max_position_embeddings)
    limit = max(trained, min((_stretched(rope, trained) for rope in _rope_settings(config)), default=0))
    reason = f"the model has only {limit} positions"
    for rope in _rope_settings(config):
        if rope["rope_type"] == "longrope" and rope["original_max_position_embeddings"] < limit:
            limit = rope["original_max_position_embeddings"]
            reason = f"longrope changes its frequencies past {limit} tokens, and a cached key is rotated only once"
    if asked is None:
        if limit < trained:
            logger.warning("the context is %d tokens, not %d: %s", limit, trained, reason)
        return min(limit, trained)
    if require_integer("max_context", asked, 1) > limit:
        raise LazyLLMError(f"max_context is {asked}, but {reason}")
    return int(asked)


def _refuse_unsupported_vision(kind: str, settings: dict[str, Any]) -> None:
    known = sorted(name for name, processor in PROCESSOR_MAPPING_NAMES.items() if processor in _IMAGE_PROCESSORS)
    _refuse_own_code(settings.get("auto_map") or {}, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind))
    if kind not in known:
        raise LazyLLMError(
            f"the model type {kind!r} has a vision_config, and its way of taking images is not supported; "
            f"those of {', '.join(known)} are"
        )


def _stretched(rope: dict[str, Any], trained: int) -> int:
    """Users add a factor to a config, and leave its max_position_embeddings as it was."""
    original = {"yarn": rope.get("original_max_position_embeddings") or trained, "linear": trained}
    return min(2**24, int(original.get(rope["rope_type"], 0) * (rope.get("factor") or 1)))


def _refuse_features(kind: object, settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        for pattern, feature in _FEATURES.items():
            if value and re.fullmatch(pattern, name):
                raise LazyLLMError(
                    f"the {name} setting of this {kind!r} model is for {feature}, which is not supported"
                )


def _refuse_own_code(auto_map: dict[str, Any], own_class: str | None) -> None:
    """Some checkpoints still carry the code of a model that transformers has since taken in, under the same name."""
    named = auto_map.get("AutoModelForCausalLM") or auto_map.get("AutoModel")
    if named and str(named).rpartition(".")[2] != own_class:
        raise LazyLLMError("the checkpoint brings its own model code (auto_map), which is never run")
    if named:
        logger.warning("the checkpoint's own code (auto_map) is never run; this exports transformers' %s", own_class)


def _rope_settings(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """One set, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope] if "rope_type" in rope else [each for each in rope.values() if isinstance(each, dict)]
