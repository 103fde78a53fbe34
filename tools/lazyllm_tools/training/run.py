"""A training run's time budget, and the files from which it resumes. They lie outside the bundle."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import Any, Self

import torch

from lazyllm_plugins.cache import cache_path
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import weights_digest
from lazyllm_runtime.writing import replacing

_SAVE_EVERY_S = 30


class TrainingRun:
    """Leaving it by an exception saves its state. Otherwise that is discarded."""

    def __init__(
        self, bundle: Bundle, kind: str, data: object, budget_s: float, progress: Callable[[str, int, int], None]
    ) -> None:
        """It resumes only a run on the same weights and `data`."""
        name = hashlib.sha256(repr((weights_digest(bundle.manifest), data)).encode()).hexdigest()[:32]
        folder = cache_path(kind) / name
        folder.mkdir(parents=True, exist_ok=True)
        self._path, self._budget_s, self._progress = folder / "state.pt", budget_s, progress
        self.state: dict[str, Any] = {}
        """Whatever is to outlast an interruption."""
        with suppress(FileNotFoundError):
            self.state = torch.load(self._path, "cpu", weights_only=True)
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
        with replacing(self._path) as file:
            torch.save(self.state, file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            self.save()
        else:
            shutil.rmtree(self._path.parent, ignore_errors=True)
