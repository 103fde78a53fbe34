"""Score tokens by the attention that the newest tokens pay them, as LazyLLM does."""

from typing import TYPE_CHECKING

import numpy as np

from lazyllm_plugins.operations import MAX_WINDOW
from lazyllm_runtime.pruning.scorer import Floats, LayerAttention, ScoredPrompt, TokenScorer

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
        self._scores: Floats | None = None

    @classmethod
    def check(cls, settings: "Scorer") -> None:
        pass

    def scores(self) -> Floats | None:
        return self._scores

    def reads(self, layer: int) -> bool:
        return layer in self._heads_at

    def read(self, attention: LayerAttention) -> None:
        heads, by_head = self._heads_at[attention.layer], attention.on_host(self.settings.window)
        scores = np.zeros(len(self.prompt.token_ids))
        in_prompt = attention.tokens < len(scores)
        scores[attention.tokens[in_prompt]] = (by_head[heads] if heads else by_head).sum(0)[in_prompt]
        self._scores = scores + self._scores if heads and self._scores is not None else scores

    def next_step(self) -> None:
        if self.settings.window == 1:
            self._scores = None
        else:  # A wider window is of the prompt's last tokens, which run once, so its scores stand.
            self._heads_at = {}
