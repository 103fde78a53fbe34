"""Model features that the exporter refuses, because a bundle would run and be wrong."""

import math
from typing import Any

from transformers import PreTrainedConfig

from lazyllm_runtime.errors import LazyLLMError

# The other types change their frequencies as the sequence grows, and a cached key is rotated only once.
_FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def refuse_unsupported_model(settings: dict[str, Any]) -> None:
    """Check config.json as it is stored, before transformers interprets it."""
    # Tracing knows no family, but only this one is tested, and one traced layer stands for all of a model's layers.
    if settings.get("model_type") != "llama":
        raise LazyLLMError(
            f"the model type {settings.get('model_type')!r} is not supported; use a decoder of the type 'llama'"
        )
    if settings.get("quantization_config"):
        raise LazyLLMError("checkpoints with a quantization_config are not supported; use the floating-point original")
    if any("ForCausalLM" not in name for name in settings.get("architectures") or []):
        raise LazyLLMError(f"{settings['architectures']} is not supported; use a causal language model")
    if any(name in settings.get("auto_map", {}) for name in ("AutoModel", "AutoModelForCausalLM")):
        raise LazyLLMError("the checkpoint brings its own model code (auto_map), which is never run")
    if settings.get("is_causal") is False:
        raise LazyLLMError("bidirectional attention (is_causal: false) is not supported")


def refuse_unsupported_positions(config: PreTrainedConfig) -> None:
    if (getattr(config, "sliding_window", None) or math.inf) < config.max_position_embeddings:
        raise LazyLLMError("attention with a sliding_window is not supported")
    if (rope_type := config.rope_parameters["rope_type"]) not in _FIXED_ROPE_TYPES:
        raise LazyLLMError(f"the rope type {rope_type!r} is not supported; {', '.join(_FIXED_ROPE_TYPES)} are")
