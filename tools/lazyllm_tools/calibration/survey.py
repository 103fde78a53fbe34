"""Find, from the dense model's attention on probes, which heads find an answer and which layers read it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.operations import MAX_WINDOW
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.slot_index import AttentionMetadata
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.pruning.attention_view import AttentionView
from lazyllm_runtime.pruning.scores import spread
from lazyllm_tools.calibration.cases import ProbeCase
from lazyllm_tools.calibration.probes import ASKED_AFTER_SYSTEM, ASKED_LAST

WINDOWS = 1, MAX_WINDOW

_BODY = slice(16, -48)
"""The prompt without its opening and its question."""
_ASKED_AT_THE_END = ASKED_LAST, ASKED_AFTER_SYSTEM
_LEAST_LIFT = 1.3
_MOST_LAYERS = 4
_HEADS_PER_LAYER = 3


Attention = dict[int, dict[int, NDArray[np.float32]]]
"""Window, then layer: [heads, prompt tokens]."""


class AttentionRecorder(Observer):
    """Every layer's attention in a dense prefill."""

    every_layer = True

    def __init__(self) -> None:
        self.attention: Attention = {window: {} for window in WINDOWS}

    def computed(
        self, sequence: Sequence, layers: range, metadata: AttentionMetadata, attention: AttentionView
    ) -> None:
        if metadata.tokens[-1] == sequence.plan.prompt_tokens - 1:
            for window, by_layer in self.attention.items():
                by_layer[attention.layer] = attention.on_host(window)


@dataclass
class Survey:
    _lifts: list[NDArray[np.floating]] = field(default_factory=list)
    """A probe each, [layers, heads]: a head's attention on the evidence, as a multiple of chance."""
    _reading: list[NDArray[np.floating]] = field(default_factory=list)
    """A probe each, [layers]: the share of the last token's attention that falls on the body of the prompt."""

    def add(self, case: ProbeCase, attention: Attention) -> None:
        newest, window = (np.array(list(attention[width].values())) for width in WINDOWS)
        if case.shape in _ASKED_AT_THE_END and case.evidence:  # Heads that suit only look-ups mislead on prose.
            self._lifts.append(spread(Memory(), window, _BODY)[..., case.evidence].mean(-1) * len(case.prompt))
        if case.probe.answers_at_once:
            self._reading.append(newest[..., _BODY].sum(-1).mean(-1))

    @property
    def reading(self) -> NDArray[np.floating]:
        """[layers]"""
        reading: NDArray[np.floating] = np.mean(self._reading, 0)
        return reading

    def first_reading_layer(self) -> int:
        """Early layers look everywhere. Later, attention on the prompt peaks where the answer is copied."""
        half = len(self.reading) // 2
        late = self.reading[half:]
        return half + int(np.argmax(late >= 0.8 * late.max()))

    def finding_heads(self) -> dict[int, list[int]]:
        """Before the answer is read: the best heads of each layer that beats chance and every layer before it."""
        if not self._lifts:
            return {}
        # The root keeps one lucky probe from deciding.
        lifts = np.sqrt(self._lifts).mean(0)[: self.first_reading_layer()] ** 2
        found, best = [], _LEAST_LIFT
        for layer, row in enumerate(lifts):
            if row.max() > best:
                best = row.max()
                heads = np.argsort(-row)[:_HEADS_PER_LAYER]
                found.append((layer, heads[row[heads] >= max(_LEAST_LIFT, 0.7 * best)].tolist()))
        return dict(found[:1] + found[1:][1 - _MOST_LAYERS :])
