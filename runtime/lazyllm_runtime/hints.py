"""What clients of other servers send, and we can leave unused with no answer made wrong."""

from collections.abc import Mapping
from typing import Any

REQUEST_HINTS = frozenset(
    (
        # Who is asking
        *("user", "safety_identifier", "metadata", "request_id", "session_id", "store", "client_metadata"),
        # Caching
        *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control", "cache_prompt"),
        *("id_slot", "n_cache_reuse", "n_keep", "keep_alive", "storage_routing"),
        # Speed and scheduling
        *("service_tier", "priority", "prediction", "speculative.n_max", "speculative.n_min", "speculative.p_min"),
        "guided_decoding_backend",
        # How much to think and to say
        *("reasoning_effort", "reasoning", "reasoning_format", "include_reasoning", "thinking", "verbosity"),
        "text.verbosity",
        # For OpenAI's built-in tools, which are refused
        "max_tool_calls",
        # Extra figures in the reply
        *("timings_per_token", "return_progress", "usage", "stream_options.include_obfuscation"),
        # Meant for a proxy on the way
        *("provider_specific_fields", "anthropic_version", "anthropic_beta", "drop_params", "allowed_openai_params"),
        *("litellm_call_id", "litellm_metadata", "litellm_session_id", "litellm_trace_id", "num_retries"),
    )
)
NESTED_HINTS = frozenset(
    (
        *("cache_control", "prompt_cache_breakpoint", "provider_specific_fields", "extra_content"),
        *("defer_loading", "eager_input_streaming"),
        # What a server or its client added to a reply, which now comes back as history
        *("annotations", "citations", "thinking_blocks", "reasoning_details", "id", "index", "status"),
        *("parsed", "parsed_arguments", "phase", "encrypted_content", "output_schema"),
    )
)
"""On a message, a part of its content, a call or a tool."""
SWITCHED_OFF: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logprobs": [False],
    "top_logprobs": [0],
    "tools": [[]],
    "functions": [[]],
    "documents": [[]],
    "tool_choice": ["none", "auto"],
    "function_call": ["none", "auto"],
    "parallel_tool_calls": [False, True],
    "modalities": [["text"]],
    "extra_body": [{}],
    "context_management": [[]],
    "safe_prompt": [False],  # Mistral's
    "think": [False],  # Ollama's
    # vLLM's
    "min_tokens": [0],
    "bad_words": [[]],
    "use_beam_search": [False],
    "early_stopping": [False],
    "length_penalty": [1, 1.0],
    "skip_special_tokens": [True],
    "spaces_between_special_tokens": [True],
    "include_stop_str_in_output": [False],
    "return_token_strs": [False],
    "return_token_ids": [False],
    "return_tokens_as_token_ids": [False],
    # llama.cpp's
    "n_predict": [-1],
    "grammar": [""],
    "lora": [[]],
    "post_sampling_probs": [False],
    "top_n_sigma": [-1, -1.0],
    **{name: [1, 1.0] for name in ("repeat_penalty", "typical_p", "tfs_z")},
    **{name: [0, 0.0] for name in ("n_probs", "mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range")},
}
"""Options that we lack, on one route or all, with the values that ask for nothing. Many clients send them all."""
_TUNES_WHAT_IS_OFF = frozenset(
    (
        *("mirostat_tau", "mirostat_eta", "xtc_threshold", "dynatemp_exponent", "min_keep", "repeat_last_n"),
        *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
    )
)


def is_harmless(path: str, value: object) -> bool:
    """`path` names a field that we do not read, such as `verbosity` or `messages[0].cache_control`."""
    if value is None or path in REQUEST_HINTS or path in _TUNES_WHAT_IS_OFF:
        return True
    owner, _, name = path.rpartition(".")
    if owner and (name in NESTED_HINTS or value in ([], {})):
        return True
    return any(type(value) is type(each) and value == each for each in SWITCHED_OFF.get(path, ()))


def is_thought(part: object) -> bool:
    """A part of an earlier reply in which another server showed its model's thinking."""
    return isinstance(part, Mapping) and part.get("type") in ("thinking", "redacted_thinking")


def without_hints(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in NESTED_HINTS}
