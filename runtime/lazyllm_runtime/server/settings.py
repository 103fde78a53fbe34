"""What an operator chooses."""

import logging
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.cache.prefix_cache import bytes_a_token
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.pruning.policy import Policy

_MOST_DEFAULT_CACHE_MB = 2048
_DEFAULT_SNAPSHOTS = 32


class LogLevel(StrEnum):
    DEBUG, INFO, WARNING, ERROR, CRITICAL = "debug", "info", "warning", "error", "critical"

    def apply(self) -> None:
        """To this process. Other libraries say no more than their warnings, since they might quote a request."""
        level = logging.getLevelNamesMapping()[self.name]
        logging.basicConfig(
            format="%(asctime)s %(levelname)s %(message)s", level=max(level, logging.WARNING), force=True
        )
        logging.getLogger("lazyllm_runtime").setLevel(level)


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
    audit_share: float = 0
    audit_file: Path | None = None
    log_level: LogLevel = LogLevel.INFO


def default_prefix_cache_mb(manifest: Manifest) -> float:
    """Two full contexts, and some snapshots of any recurrent states."""
    shape = manifest.shape
    contexts = 2 * shape.max_context * bytes_a_token(manifest, shape.layers)
    return min(_MOST_DEFAULT_CACHE_MB, (contexts + _DEFAULT_SNAPSHOTS * manifest.state_bytes) / 2**20)
