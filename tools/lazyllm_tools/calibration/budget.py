"""Keep a calibration within its time."""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np

from lazyllm_runtime.bundle.manifest import DTYPES, Manifest
from lazyllm_runtime.errors import LazyLLMError

DEFAULT_BUDGET_S = 1200

Progress = Callable[[str, int, int], None]


class OutOfTimeError(LazyLLMError):
    def __init__(self, budget_s: float, needed_s: float) -> None:
        self.enough_s = 60 * math.ceil(2 * needed_s / 60)
        super().__init__(
            f"calibration does not fit in {budget_s:.0f} s on this machine, and the bundle is as it was; "
            f"allow more with --time-budget {self.enough_s}"
        )


class Budget:
    def __init__(self, seconds: float, progress: Progress) -> None:
        self._seconds, self._progress = seconds, progress
        self._started = perf_counter()

    @property
    def spent_s(self) -> float:
        return perf_counter() - self._started

    @property
    def left_s(self) -> float:
        return self._seconds - self.spent_s

    def require(self, seconds: float) -> None:
        if seconds > self.left_s:
            raise OutOfTimeError(self._seconds, self.spent_s + seconds)

    def step(self, description: str, done: int, total: int) -> None:
        self.require(0)
        self._progress(description, done, total)


def cpu_prefill_seconds(manifest: Manifest, tokens: int) -> float:
    """A low estimate, made without loading the model, which may not even fit in memory."""
    stored = sum(
        file.size for role, file in manifest.files.items() if role.startswith("layer_") and "safetensors" in role
    )
    side, times = 1024, []
    matrix = np.ones((side, side), np.float32)
    for _ in range(3):
        started = perf_counter()
        matrix @ matrix
        times.append(perf_counter() - started)
    return tokens * stored / DTYPES[manifest.dtype].itemsize / side**3 * min(times)
