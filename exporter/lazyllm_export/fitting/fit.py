"""The fitting stage of an export: its text, its time and its results."""

import hashlib
from collections.abc import Callable
from functools import cache, cached_property
from time import perf_counter

from torch import Tensor

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.fitting.formats import Format, Parts
from lazyllm_export.fitting.layerwise import LayerwiseFit
from lazyllm_export.fitting.store import FitStore
from lazyllm_export.fitting.text import given_tokens, sampled_tokens, sequences_for
from lazyllm_export.machine import physical_memory
from lazyllm_export.streamed_model import streamed_model
from lazyllm_runtime.bundle.manifest import ModelShape
from lazyllm_runtime.version import __version__

DEFAULT_BUDGET_S = 600
_SAMPLING_SHARE = 0.3
_MEMORY_SHARE = 0.25
"""A model that fits in this stays in memory while it writes its text, and is not read again for every token."""


class Fit:
    def __init__(
        self, checkpoint: Checkpoint, shape: ModelShape, text: str | None, tokens: int | None, budget_s: float | None
    ) -> None:
        """It refuses an unusable text, before any weight is downloaded."""
        self._checkpoint, self._shape, self._sequences = checkpoint, shape, sequences_for(tokens)
        self._budget_s = DEFAULT_BUDGET_S if budget_s is None else budget_s
        self._given = None if text is None else given_tokens(text, checkpoint.tokenizer(), shape, self._sequences)
        self._format: Format

    def run(self, form: Format, weight: Callable[[str], Tensor], report: Callable[[str], None]) -> None:
        self._format, began, config = form, perf_counter(), self._checkpoint.config
        report("Making text to fit on")
        if "tokens" not in self._store:
            tokens = self._sampled(weight, began) if self._given is None else self._given
            self._store.save({"tokens": {"ids": tokens}})
        fit = LayerwiseFit(streamed_model(config, weight), form, self._store, began + self._budget_s, report)
        fit.run(self._store["tokens"]["ids"])

    def covers(self, name: str) -> bool:
        return name in self._format.matrices or name == self._format.embedding

    def parts(self, name: str) -> Parts:
        return self._format.stored(name, self._store[name])

    def matrix(self, name: str) -> Tensor:
        return self._format.matrix(name, self._store[name])

    def discard(self) -> None:
        self._store.discard()

    @cached_property
    def _store(self) -> FitStore:
        """Named by everything that its contents depend on."""
        text = self._sequences if self._given is None else self._given.tolist()
        settings = __version__, self._checkpoint.stamp(), self._shape, self._format, self._budget_s, text
        return FitStore(hashlib.sha256(repr(settings).encode()).hexdigest())

    def _sampled(self, weight: Callable[[str], Tensor], began: float) -> Tensor:
        config = self._checkpoint.config
        model = streamed_model(config, weight)
        if 4 * model.num_parameters() < _MEMORY_SHARE * physical_memory():
            model = streamed_model(config, cache(weight))
        deadline = began + _SAMPLING_SHARE * self._budget_s
        return sampled_tokens(model, self._checkpoint.tokenizer(), self._shape, self._sequences, deadline)
