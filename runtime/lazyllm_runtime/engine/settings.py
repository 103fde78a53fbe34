"""How a model is to be loaded: the keyword arguments of `LLM`."""

import os
import reprlib
from dataclasses import dataclass, field

from lazyllm_runtime.errors import LazyLLMError, require_integer, require_number

DEFAULT_MAX_SEQUENCES = 16
MOST_SEQUENCES = 1024
DEFAULT_PREFIX_CACHE_DIR_MB = 10_240
AUTO = "auto"
_KV_CACHE_DTYPES = AUTO, "float32", "float16", "int8"


@dataclass(frozen=True)
class EngineSettings:
    backend: str | None = None
    device: str | None = None
    threads: int | None = None
    prefix_cache_mb: float = 0
    kv_cache_mb: float | None = None
    max_sequences: int = DEFAULT_MAX_SEQUENCES
    special_tokens_in_messages: bool = False
    documents_cache_mb: float = 0
    documents_cache: str | os.PathLike[str] | None = None
    prefix_cache_dir: str | os.PathLike[str] | None = None
    prefix_cache_dir_mb: float = DEFAULT_PREFIX_CACHE_DIR_MB
    kv_cache_dtype: str = field(default=AUTO, kw_only=True)

    def __post_init__(self) -> None:
        for name in "prefix_cache_mb", "documents_cache_mb":
            if require_number(name, getattr(self, name)) < 0:
                raise LazyLLMError(f"{name} must be at least 0, not {getattr(self, name)}")
        if self.kv_cache_mb is not None and require_number("kv_cache_mb", self.kv_cache_mb) <= 0:
            raise LazyLLMError(f"kv_cache_mb must be above 0, not {self.kv_cache_mb}")
        if require_number("prefix_cache_dir_mb", self.prefix_cache_dir_mb) <= 0:
            raise LazyLLMError(f"prefix_cache_dir_mb must be above 0, not {self.prefix_cache_dir_mb}")
        if not isinstance(self.prefix_cache_dir, str | os.PathLike | None) or self.prefix_cache_dir == "":
            raise LazyLLMError(f"prefix_cache_dir must name a folder, not {reprlib.repr(self.prefix_cache_dir)}")
        require_integer("max_sequences", self.max_sequences, 1, MOST_SEQUENCES)
        if not isinstance(self.special_tokens_in_messages, bool):
            raise LazyLLMError("special_tokens_in_messages must be True or False")
        if not isinstance(self.kv_cache_dtype, str) or self.kv_cache_dtype not in _KV_CACHE_DTYPES:
            choices = ", ".join(_KV_CACHE_DTYPES)
            raise LazyLLMError(f"kv_cache_dtype must be one of {choices}, not {self.kv_cache_dtype!r}")
