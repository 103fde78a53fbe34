"""Model features that the exporter refuses by name. The export's own check catches those that nothing here foresees."""

import logging
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]

from lazyllm_runtime.backends.torch.delegated_recurrence import mixers, require_delegable, require_mixer
from lazyllm_runtime.backends.torch.weightless_model import find_layers, has_experts
from lazyllm_runtime.errors import LazyLLMError, require_integer

logger = logging.getLogger("lazyllm_export")

TEXT_ONLY = "To export its language model alone, give --text-only"

_SWITCHES = {
    "is_encoder_decoder": "an encoder",
    "add_cross_attention": "an encoder",
    "alibi": "ALiBi position biases",
}
_RECURRENT_TYPES = "linear_attention", "conv"
_LAYER_TYPES = ("attention", "full_attention", "sliding_attention", "chunked_attention", *_RECURRENT_TYPES)
_PARTS = "text_config", "vision_config", "audio_config"
_IMAGE_PROCESSORS = "Idefics3Processor", "SmolVLMProcessor", "LlavaProcessor"
"""The models that use these put visual tokens among the text's, with the same positions and causal attention."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional")


def is_multimodal(kind: object) -> bool:
    return str(kind) in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES and bool(CONFIG_MAPPING[str(kind)].sub_configs)


def checked_settings(settings: dict[str, Any], text_only: bool) -> dict[str, Any]:
    """Check config.json as it is stored, before transformers interprets it. Returns what describes the model."""
    kind = settings.get("model_type")
    names = MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES if is_multimodal(kind) else MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    _refuse_own_code(settings.get("auto_map") or {}, own_class := names.get(str(kind)))
    if is_multimodal(kind):
        if not text_only:
            _refuse_unsupported_inputs(str(kind))
    elif own_class is None or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        raise LazyLLMError(
            f"the model type {kind!r} is not supported; use a decoder-only language model that transformers knows"
        )
    elif not all(re.search("ForCausalLM|LMHeadModel", name) for name in settings.get("architectures") or []):
        encoder = ", as it has an encoder" * bool(settings.get("is_encoder_decoder"))
        raise LazyLLMError(f"{settings['architectures']} is not supported{encoder}; use a causal language model")
    unused = {"quantization_config", *_PARTS} - CONFIG_MAPPING[str(kind)].sub_configs.keys()
    return {name: value for name, value in settings.items() if name not in unused}


def refuse_unsupported_settings(config: PreTrainedConfig) -> None:
    """Of a language model. A setting counts only if its family has it: config.json may hold any others."""
    if getattr(config, "is_causal", True) is False:
        raise LazyLLMError("bidirectional attention (is_causal: false) is not supported")
    for name, feature in _SWITCHES.items():
        if _own_setting(config, name):
            raise LazyLLMError(f"this {config.model_type!r} model has {feature} ({name}), which is not supported")
    for kind in _own_setting(config, "layer_types") or ():
        if kind not in _LAYER_TYPES:
            raise LazyLLMError(f"layers of the type {kind!r} are not supported; those of {', '.join(_LAYER_TYPES)} are")
    for rope in _rope_settings(config):
        if rope["rope_type"] not in _ROPE_TYPES:
            raise LazyLLMError(f"the rope type {rope['rope_type']!r} is not supported; {', '.join(_ROPE_TYPES)} are")
    if not hasattr(config, "max_position_embeddings"):
        raise LazyLLMError(
            f"the model type {config.model_type!r} is not supported: it has no max_position_embeddings, "
            "as with state-space or recurrent layers, or ALiBi"
        )
    for name in "num_hidden_layers", "max_position_embeddings":
        require_integer(name, getattr(config, name, None), 1, 2**24)


def refuse_unsupported_modules(model: Any) -> None:
    kinds = dict(enumerate(_own_setting(model.config, "layer_types") or ()))
    for index, layer in enumerate(find_layers(model)[1]):
        if kinds.get(index) in _RECURRENT_TYPES:
            require_mixer(index, layer, kinds[index])
        for mixer in mixers(layer):
            require_delegable(index, mixer)
        for module in layer.modules():
            name = type(module).__name__
            if name.endswith("Experts") and "Shared" not in name and not has_experts(module):
                raise LazyLLMError(
                    f"layer {index} has a mixture of experts ({name}) that does not go through transformers' "
                    "ExpertsInterface, which is not supported"
                )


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


def _refuse_unsupported_inputs(kind: str) -> None:
    known = sorted(name for name, processor in PROCESSOR_MAPPING_NAMES.items() if processor in _IMAGE_PROCESSORS)
    if kind not in known:
        has_images = "vision_config" in CONFIG_MAPPING[kind].sub_configs
        cause = (
            f"has a vision_config, and its way of taking images is not supported; those of {', '.join(known)} are"
            if has_images
            else "takes sound or other inputs that are not supported"
        )
        raise LazyLLMError(f"the model type {kind!r} {cause}. {TEXT_ONLY}")


def _own_setting(config: PreTrainedConfig, name: str) -> Any:
    return getattr(config, name) if hasattr(type(config), name) else None


def _stretched(rope: dict[str, Any], trained: int) -> int:
    """Users add a factor to a config, and leave its max_position_embeddings as it was."""
    original = {"yarn": rope.get("original_max_position_embeddings") or trained, "linear": trained}
    return min(2**24, int(original.get(rope["rope_type"], 0) * (rope.get("factor") or 1)))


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
