"""The weighted sum of a policy's scorers, pooled and ranked on the device by what NumPy and torch share."""

from collections.abc import Sequence

from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.pruning.policy import Scorer
from lazyllm_runtime.pruning.scorer import LayerAttention, ScoredPrompt, TokenScorer
from lazyllm_runtime.pruning.scorers import scorer_kinds


def spread(memory: Memory, scores: Array, candidates: slice, pool: int = 1, shift: int = 0) -> Array:
    """[..., tokens] Zero all but the candidates, scale to a sum of 1, and smooth with a triangle `pool` wide.

    The first token and the newest draw most attention whatever they say, and would drown their neighbours.
    """
    *rows, count = scores.shape
    box = pool // 2 + 1  # A triangle is two boxes, and a box is a difference of running sums.
    padded = memory.zeros((*rows, count + 2 * box), memory.widest_float)
    shares = padded[..., box + 1 + shift :][..., :count] if pool > 1 else padded[..., :count]
    shares[..., candidates] = scores[..., candidates]
    shares /= shares.sum(-1)[..., None].clip(min=1e-37)
    if pool == 1:
        return shares
    for _ in range(2):
        sums = padded.cumsum(-1)
        padded = (sums[..., box:] - sums[..., :-box]) / box
    return padded


class Scores:
    def __init__(self, scorers: Sequence[Scorer], prompt: ScoredPrompt, candidates: slice) -> None:
        self._scorers = [scorer_kinds()[settings.kind](settings, prompt) for settings in scorers]
        self._candidates, self._memory = candidates, prompt.memory
        self._pooled: dict[TokenScorer, tuple[Array, Array]] = {}
        """A scorer's latest scores, and the same after `spread`."""

    def windows(self, layer: int) -> set[int]:
        return {scorer.settings.window for scorer in self._scorers if scorer.reads(layer)}

    def read(self, attention: LayerAttention) -> None:
        for scorer in self._scorers:
            if scorer.reads(attention.layer):
                scorer.read(attention)

    def next_step(self) -> None:
        for scorer in self._scorers:
            scorer.next_step()

    def ranking(self, tokens: Indices) -> Array:
        """[1, or 1 + drafted; tokens] On the device, indices into `tokens`. Best first, and ties to the earlier."""
        # Running sums leave noise where scores should tie.
        scores = self._total()[:, self._memory.array(tokens)].round(decimals=12)
        return (-scores).argsort(stable=True)

    def _total(self) -> Array:
        stop, memory = self._candidates.stop, self._memory
        total = memory.zeros((1, stop), memory.widest_float)
        for scorer in self._scorers:
            if (scores := scorer.scores()) is not None:
                settings = scorer.settings
                if scorer not in self._pooled or self._pooled[scorer][0] is not scores:
                    pooled = spread(memory, scores[..., :stop], self._candidates, settings.pool, settings.shift)
                    self._pooled[scorer] = scores, pooled
                total = total + settings.weight * self._pooled[scorer][1]
        return total
