"""What an operator chooses."""

from dataclasses import dataclass, field
from pathlib import Path

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.cache.prefix_cache import bytes_a_token
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.pruning.policy import Policy

_MOST_DEFAULT_CACHE_MB = 2048


@dataclass(frozen=True)
class Settings:
    folder: Path
    model_name: str
    policy: Policy
    """For requests that name none."""
    api_key: str | None = field(repr=False)
    max_queue: int
    max_body_bytes: int
    max_new_tokens: int | None
    """The most that any answer may have."""
    engine: EngineSettings
    cors_origins: tuple[str, ...] = ()


def default_prefix_cache_mb(manifest: Manifest) -> float:
    """Two full contexts."""
    shape = manifest.shape
    return min(_MOST_DEFAULT_CACHE_MB, 2 * shape.max_context * bytes_a_token(manifest, shape.layers) / 2**20)
