"""When a prompt starts as earlier ones did, computing only the rest, in full, can be less work than any pruning.

A pruned request leaves only its first stage in the prefix cache. So when a prefix keeps coming, its request asks
for a fill, which computes the other layers once the engine is idle.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.prefix_cache import PrefixCache, shared_length
from lazyllm_runtime.engine.engine import Engine
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.pruning.plan import CUTS_ROUTE, PASSAGES_ROUTE, cached_plan, make_plan, uncut_plan
from lazyllm_runtime.pruning.policy import Policy

_MOST_REMEMBERED = 128
_REWRITTEN_TOKENS = 8
"""A chat's next turn may render this much of the last prompt's end differently, as with an empty <think> block."""


@dataclass(frozen=True)
class _Seen:
    salted_ids: Indices
    new_tokens: int
    asked_for_fill: bool


@dataclass(frozen=True)
class _Form:
    """One way to run a request with no cut: on all that was sent, or on the passages that stay."""

    prompt: PlannedPrompt
    work: int
    """With what is cached now."""
    shared: int
    """The longest start of it that a recent prompt had."""
    follows: _Seen | None
    """The latest prompt that it repeats or continues, as a chat's next turn does."""

    @property
    def length(self) -> int:
        return len(self.prompt.token_ids)

    @property
    def has_missed_its_fill(self) -> bool:
        """If it is still more work than its own plan: a chat whose turns come with no idle time between."""
        return bool(self.follows and self.follows.asked_for_fill and self.length > len(self.follows.salted_ids))


class WarmPrefixes:
    """Any thread may use it. Of two prompts that come at once one may be forgotten, which only delays a fill."""

    def __init__(self, engine: Engine, message_ends: Callable[[list[int]], list[int]] = lambda _: []) -> None:
        self._message_ends = message_ends
        self._engine, self._layer_count = engine, engine.scheduler.backend.manifest.shape.layers
        self._recent: tuple[_Seen, ...] = ()

    def finished(self, prompt: PlannedPrompt) -> PlannedPrompt:
        """Call it once for all of a prompt's answers, with the salt set. It never gives more work than from cold."""
        chosen, scheduler = self._cheapest(prompt), self._engine.scheduler
        takes_snapshots = scheduler.prefix_cache and scheduler.backend.manifest.recurrences
        return self._with_message_ends(chosen) if takes_snapshots else chosen

    def _with_message_ends(self, prompt: PlannedPrompt) -> PlannedPrompt:
        if_evicted, fill = (each and self._with_message_ends(each) for each in (prompt.if_evicted, prompt.fill))
        ends = self._message_ends(prompt.token_ids.tolist())
        return replace(prompt, message_ends=ends, if_evicted=if_evicted, fill=fill)

    def _cheapest(self, prompt: PlannedPrompt) -> PlannedPrompt:
        cache, pool = self._engine.scheduler.prefix_cache, self._engine.scheduler.pool
        if cache is None or prompt.plan.policy.routing is None or not pool.can_hold(prompt.plan):
            return prompt
        forms = [each for each in self._forms(prompt, cache) if pool.can_hold(each.prompt.plan)]
        chosen, to_fill = prompt, None
        if prompt.plan.route in (CUTS_ROUTE, PASSAGES_ROUTE):
            work = prompt.prefill_work(cache)
            if uncut := _least_work(forms, work, prompt.plan.prefill_work):
                chosen, work = replace(uncut.prompt, if_evicted=prompt), uncut.work
            if to_fill := self._worth_filling(forms, uncut, work, cache):
                chosen = replace(chosen, fill=self._fill(to_fill))
        self._remember(forms, to_fill, cache)
        return chosen

    def _forms(self, prompt: PlannedPrompt, cache: PrefixCache) -> list[_Form]:
        """All that was sent comes first."""
        sent, given = prompt.sent_ids, prompt.token_ids
        plan = cached_plan(prompt.plan, len(sent), cache.best_start(prompt.salted(sent[:-1]))[0])
        prompts = [replace(prompt, plan=plan, given_ids=None, passages=())]
        if len(given) != len(sent):
            plan = uncut_plan(prompt.plan, cache.best_start(prompt.salted(given[:-1]))[0])
            prompts.append(replace(prompt, plan=plan) if prompt.plan.cut_layers else prompt)
        return [_Form(each, each.prefill_work(cache), *self._history(each.shareable_ids())) for each in prompts]

    def _history(self, salted_ids: Indices) -> tuple[int, _Seen | None]:
        longest, follows = 0, None
        for seen in self._recent:
            shared, length = shared_length(seen.salted_ids, salted_ids), len(seen.salted_ids)
            if length - shared <= min(_REWRITTEN_TOKENS, length // 10):
                follows = seen
            longest = max(longest, shared)
        return longest, follows

    def _worth_filling(self, forms: list[_Form], taken: _Form | None, work: int, cache: PrefixCache) -> _Form | None:
        """The shorter form first: an agent's next turn drops the same passages. One that is taken fills itself."""
        if forms and taken is forms[0]:
            return None
        for form in reversed(forms):
            pays = form.follows or self._layer_count * (form.length - form.shared) < work
            if pays and cache.holds(self._layer_count, form.length if form.follows else form.shared):
                return None if form is taken else form
        return None

    def _fill(self, form: _Form) -> PlannedPrompt:
        """A chat's next turn will start with all of this one. Otherwise only the shared part will come again."""
        token_ids = form.prompt.token_ids[: None if form.follows else form.shared]
        return PlannedPrompt(
            token_ids, make_plan(Policy(), self._layer_count, len(token_ids), 0), salt=form.prompt.salt
        )

    def _remember(self, forms: list[_Form], to_fill: _Form | None, cache: PrefixCache) -> None:
        """Only as many as the cache could hold together, or their fills would push each other out."""
        new = (_Seen(each.prompt.shareable_ids(), each.length - each.shared, each is to_fill) for each in forms)
        recent = [*self._recent, *(each for each in new if cache.holds(self._layer_count, each.new_tokens))]
        while not cache.holds(self._layer_count, sum(each.new_tokens for each in recent)):
            del recent[0]
        self._recent = tuple(recent[-_MOST_REMEMBERED:])


def _least_work(forms: list[_Form], own_work: int, cold_work: int) -> _Form | None:
    """A chat that missed its fill may cost as much as from cold, once. Or every turn would compute all the old ones."""
    allowed = (each for each in forms if each.work <= (cold_work if each.has_missed_its_fill else own_work))
    return min(allowed, key=lambda each: each.work, default=None)
