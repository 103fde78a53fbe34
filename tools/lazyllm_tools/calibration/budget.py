"""Keep a calibration within its time, and show how far it has come."""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np

from lazyllm_runtime.bundle.manifest import DTYPES, Manifest
from lazyllm_runtime.errors import LazyLLMError

DEFAULT_BUDGET_S = 1200
_STEPS_TO_ESTIMATE = 3
_MOST_INTEGER_SPEEDUP = 4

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
        self._started = self._first_step = perf_counter()
        self._done = self._expected = 0
        self._work_done = self._work_expected = 0.0
        """In dense passes' worth of time."""

    @property
    def spent_s(self) -> float:
        return perf_counter() - self._started

    @property
    def left_s(self) -> float:
        return self._seconds - self.spent_s

    def require(self, seconds: float) -> None:
        if seconds > self.left_s:
            raise OutOfTimeError(self._seconds, self.spent_s + seconds)

    def expect(self, steps: int, passes_each: float = 1) -> None:
        """More steps will come; or fewer, if `steps` is negative."""
        self._expected += steps
        self._work_expected += steps * passes_each

    def step(self, description: str, passes: float = 1) -> None:
        self.require(0)
        if not self._done:
            self._first_step = perf_counter()
        elif self._done >= _STEPS_TO_ESTIMATE:
            left_s = (perf_counter() - self._first_step) * (self._work_expected / self._work_done - 1)
            description += f", about {max(1, round(left_s / 60))} min left"
        self._progress(description, self._done, max(self._expected, self._done + 1))
        self._done, self._work_done = self._done + 1, self._work_done + passes


def layer_weights(manifest: Manifest) -> float:
    """About how many there are."""
    files = (file for role, file in manifest.files.items() if role.startswith("layer_") and "safetensors" in role)
    bytes_each = manifest.quantisation.bits / 8 if manifest.quantisation else DTYPES[manifest.dtype].itemsize
    return sum(file.size for file in files) / bytes_each


def cpu_prefill_seconds(manifest: Manifest, tokens: int) -> float:
    """A low estimate, made without loading the model, which may not even fit in memory."""
    side, times = 1024, []
    matrix = np.ones((side, side), np.float32)
    for _ in range(3):
        started = perf_counter()
        matrix @ matrix
        times.append(perf_counter() - started)
    speedup = _MOST_INTEGER_SPEEDUP if manifest.quantisation else 1
    return tokens * layer_weights(manifest) / side**3 * min(times) / speedup
