"""LazyLLM's third step: which prompt tokens pass a cut."""

from copy import copy, deepcopy
from typing import Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.backends.memory import Array, Indices, Memory
from lazyllm_runtime.pruning.attention_view import AttentionView
from lazyllm_runtime.pruning.plan import Plan, Stage
from lazyllm_runtime.pruning.policy import Scorer
from lazyllm_runtime.pruning.scorer import ScoredPrompt
from lazyllm_runtime.pruning.scores import Scores

_TOKENS_PER_TRIGGER = 8


class PaperSelector:
    """As published: the newest token's attention in the cut's own layer. The scores stay on the device."""

    sound_drafts: int | None = None

    def __init__(self, plan: Plan) -> None:
        self._cut_layers = plan.cut_layers
        self._attention: AttentionView

    def windows(self, layer: int) -> set[int]:
        """How many of the last rows' attention `read` will ask for. With none, it is not called for this layer."""
        return {1} if layer in self._cut_layers else set()

    def read(self, attention: AttentionView) -> None:
        self._attention = attention

    def rank(self, stage: Stage, candidates: Indices) -> Array | None:
        """Indices into `candidates`, on the device, which `choose` then gets on the host. None if it needs none."""
        return self._attention.top_k(candidates, stage.keep_count) if stage.keep_count else None

    def choose(self, stage: Stage, candidates: Indices, ranking: Indices | None, depth: Indices) -> Indices:
        return candidates[:0] if ranking is None else candidates[ranking]

    def next_step(self) -> None:
        pass

    def copy(self) -> Self:
        return copy(self)


class FixedSelector(PaperSelector):
    """By position."""

    def __init__(self, passing: NDArray[np.bool_]) -> None:
        self._passing, self._cut_layers = passing, []

    def rank(self, stage: Stage, candidates: Indices) -> None:
        return None

    def choose(self, stage: Stage, candidates: Indices, ranking: Indices | None, depth: Indices) -> Indices:
        return candidates[self._passing[candidates]]


class ScoreSelector:
    """By the policy's scorers, and with its budget for revival."""

    def __init__(self, plan: Plan, prompt: ScoredPrompt) -> None:
        self._scores = Scores(plan.policy.scorers or [Scorer()], prompt, plan.candidates)
        self._revive, self._prompt = plan.policy.revive, prompt
        self._prefill = True
        self.sound_drafts: int | None = None
        """A step's rows share its first row's selection. If a draft would have revived tokens, how many precede it."""

    @property
    def _selects(self) -> bool:
        """In this step."""
        return self._prefill or self._revive != 0

    def windows(self, layer: int) -> set[int]:
        return self._scores.windows(layer) if self._selects else set()

    def read(self, attention: AttentionView) -> None:
        self._scores.read(attention)

    def rank(self, stage: Stage, candidates: Indices) -> Array | None:
        return self._scores.ranking(candidates) if self._selects else None

    def choose(self, stage: Stage, candidates: Indices, ranking: Indices | None, depth: Indices) -> Indices:
        """`depth` is how many layers each token has passed."""
        ranked, *by_draft = [candidates] if ranking is None else candidates.take(ranking)
        if self._prefill or self._revive is None:
            return ranked[: stage.keep_count]
        chosen: Indices = ranked[_kept_or_revived(depth[ranked] == stage.layers.stop, self._revive)]
        for index, own in enumerate(by_draft[: self.sound_drafts]):
            if not np.isin(own[: _triggers(self._revive)], chosen).all():
                self.sound_drafts = index
                break
        return chosen

    def next_step(self) -> None:
        self._prefill, self.sound_drafts = False, None
        self._scores.next_step()

    def copy(self) -> Self:
        return deepcopy(self, {id(shared): shared for shared in (self._prompt, self._prompt.memory)})


def make_selector(
    plan: Plan, token_ids: Indices, tokenizer: Tokenizer | None, memory: Memory
) -> PaperSelector | ScoreSelector:
    if plan.passing is not None:
        return FixedSelector(plan.passing)
    if not plan.cut_layers or plan.selects_as_published:
        return PaperSelector(plan)
    return ScoreSelector(plan, ScoredPrompt(token_ids, tokenizer, plan.cut_layers, memory))


def _kept_or_revived(pruned: NDArray[np.bool_], budget: int) -> NDArray[np.bool_]:
    """Best first. What has passed the cut stays. If one of the very best was pruned, a whole budget is revived.

    A pass with two rows costs nearly as much as one with dozens, so reviving a few in every step would be slow.
    """
    passing = ~pruned
    if pruned[: _triggers(budget)].any():
        passing[np.flatnonzero(pruned)[:budget]] = True
    return passing


def _triggers(budget: int) -> int:
    """How many of the best tokens set off a revival if they were pruned."""
    return -(-budget // _TOKENS_PER_TRIGGER)
