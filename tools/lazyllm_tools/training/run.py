"""A training run's time budget, and the files from which it resumes. They lie outside the bundle."""

import hashlib
import io
import logging
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, Self

import torch

from lazyllm_plugins.cache import resumable_folder
from lazyllm_plugins.scratch import replacement
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import weights_digest

logger = logging.getLogger("lazyllm_tools")

_SAVE_EVERY_S = 30


class TrainingRun:
    """Leaving it by an exception saves its state. Otherwise that is discarded."""

    def __init__(
        self, bundle: Bundle, kind: str, data: object, budget_s: float, progress: Callable[[str, int, int], None]
    ) -> None:
        """It resumes only a run on the same weights and `data`."""
        self._kind, self._budget_s, self._progress = kind, budget_s, progress
        self._digest = hashlib.sha256(repr((weights_digest(bundle.manifest), data)).encode()).hexdigest()
        self.state: dict[str, Any] = {}
        """Whatever is to outlast an interruption."""
        with suppress(OSError):
            self.state = torch.load(self._path(), "cpu", weights_only=True)
        self._has_warned = False
        self._started = perf_counter() - self.state.get("spent_s", 0.0)
        self._saved_s, self._shown = self.spent_s, -1

    @property
    def spent_s(self) -> float:
        """Over all the runs that this one resumes."""
        return float(perf_counter() - self._started)

    @property
    def share_spent(self) -> float:
        return self.spent_s / self._budget_s

    def tick(self, description: str) -> None:
        if (percent := min(99, int(100 * self.share_spent))) != self._shown:
            self._progress(f"{description}, {max(0, self._budget_s - self.spent_s) / 60:.0f} min left", percent, 100)
            self._shown = percent
        if self.spent_s > self._saved_s + _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        self._saved_s = self.state["spent_s"] = self.spent_s
        content = io.BytesIO()  # torch would report a full disk as a RuntimeError.
        torch.save(self.state, content)
        try:
            with replacement(self._path()) as file:
                file.write(content.getbuffer())
        except OSError as error:
            if not self._has_warned:
                logger.warning(
                    "this run cannot be resumed: %s; set LAZYLLM_CACHE to a writable folder with room", error
                )
            self._has_warned = True

    def _path(self) -> Path:
        return resumable_folder(self._kind, self._digest) / "state.pt"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.save()
        else:
            with suppress(OSError):
                shutil.rmtree(self._path().parent)
