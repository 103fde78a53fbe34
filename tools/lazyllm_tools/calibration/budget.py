"""Keep a calibration within its time, and show how far it has come."""

import math
from collections.abc import Callable, Sequence
from time import perf_counter, thread_time

import numpy as np

from lazyllm_runtime.bundle.manifest import DTYPES, Manifest
from lazyllm_runtime.errors import LazyLLMError

DEFAULT_BUDGET_S = 1200
_STEPS_TO_ESTIMATE = 3
_STEPS_TO_GIVE_UP, _SHARE_TO_GIVE_UP = 6, 0.2
"""A forecast ends a calibration only after this many steps, and this share of its time: a busy spell may pass."""
_MOST_INTEGER_SPEEDUP = 4
_SAMPLE_S = 0.05
"""Several ticks of the coarsest clock of CPU time."""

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

    def forecast(self, times_s: Sequence[float], steps_left: float) -> None:
        """Give up if the rest cannot fit even at the fastest pace so far."""
        if len(times_s) >= _STEPS_TO_GIVE_UP and self.spent_s > _SHARE_TO_GIVE_UP * self._seconds:
            self.require(steps_left * min(times_s))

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
            description += f", about {round(left_s / 60)} min left" if left_s >= 60 else ", under 1 min left"
        self._progress(description, self._done, max(self._expected, self._done + 1))
        self._done, self._work_done = self._done + 1, self._work_done + passes


def layer_weights(manifest: Manifest) -> float:
    """About how many there are."""
    files = (file for role, file in manifest.files.items() if role.startswith("layer_") and "safetensors" in role)
    bytes_each = manifest.quantisation.bits / 8 if manifest.quantisation else DTYPES[manifest.dtype].itemsize
    return sum(file.size for file in files) / bytes_each


def cpu_prefill_seconds(manifest: Manifest, tokens: int) -> float:
    """A low estimate, made without loading the model, which may not even fit in memory.

    It goes by this thread's CPU time, which other programs do not lengthen.
    """
    side, products = 1024, 0
    matrix, started = np.ones((side, side), np.float32), thread_time()
    while (seconds := thread_time() - started) < _SAMPLE_S or products < 3:
        matrix @ matrix
        products += 1
    speedup = _MOST_INTEGER_SPEEDUP if manifest.quantisation else 1
    return tokens * layer_weights(manifest) / side**3 * seconds / products / speedup
