"""Score tokens by the attention that the newest tokens pay them, as LazyLLM does."""

from typing import TYPE_CHECKING

import numpy as np

from lazyllm_plugins.operations import MAX_WINDOW
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.pruning.scorer import LayerAttention, ScoredPrompt, TokenScorer

if TYPE_CHECKING:
    from lazyllm_runtime.pruning.policy import Scorer


class AttentionScorer(TokenScorer):
    max_window = MAX_WINDOW
    reads_queries = True

    def __init__(self, settings: "Scorer", prompt: ScoredPrompt) -> None:
        super().__init__(settings, prompt)
        self._heads_at: dict[int, list[int]] = {} if settings.heads else {layer: [] for layer in prompt.cut_layers}
        """By layer. No heads stands for all of them."""
        for layer, head in settings.heads:
            if layer <= prompt.cut_layers[-1]:
                self._heads_at.setdefault(layer, []).append(head)
        self._scores: Array | None = None

    @classmethod
    def check(cls, settings: "Scorer") -> None:
        pass

    def scores(self) -> Array | None:
        return self._scores

    def reads(self, layer: int) -> bool:
        return layer in self._heads_at

    def read(self, attention: LayerAttention) -> None:
        memory, heads, count = self.prompt.memory, self._heads_at[attention.layer], len(self.prompt.token_ids)
        in_prompt = np.flatnonzero(attention.tokens < count)
        slots, tokens = memory.array(np.stack([in_prompt, attention.tokens[in_prompt]]))
        chosen = memory.array(np.array(heads)) if heads else slice(None)
        scores = memory.zeros((1 + attention.drafted, count), memory.widest_float)
        for drafts in range(len(scores)):
            scores[drafts, tokens] += attention.on_device(self.settings.window, drafts)[chosen].sum(0)[slots]
        self._scores = scores + self._scores if heads and self._scores is not None else scores

    def next_step(self) -> None:
        if self.settings.window == 1:
            self._scores = None
        else:  # A wider window is of the prompt's last tokens, which run once, so its scores stand.
            self._heads_at = {}
