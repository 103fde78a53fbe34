"""LazyLLM (Fu et al., 2024) for one sequence. Prefill and decode are the same procedure, on every back end."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import Segment, States
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.backends.slot_index import SlotIndex
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.cache.prefixes import Snapshot
from lazyllm_runtime.engine.forward import ForwardPass, in_chunks
from lazyllm_runtime.engine.images import embed_images
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.reply_prefix import ReplyPrefix
from lazyllm_runtime.engine.work import Computation, ScoreWork, WaitWork
from lazyllm_runtime.pruning.attention_view import AttentionView
from lazyllm_runtime.pruning.plan import Stage
from lazyllm_runtime.pruning.selection import make_selector

Mask = NDArray[np.bool_]

_MOST_DRAFTS = 15


class Sequence:
    def __init__(
        self,
        prompt: PlannedPrompt,
        backend: Backend,
        caches: Allocation,
        prefix_cache: PrefixCache | None,
        observer: Observer,
    ) -> None:
        self.prompt, self.plan, self.backend, self.caches = prompt, prompt.plan, backend, caches
        self._prefix_cache, self.observer = prefix_cache, observer
        self._positions = prompt.all_positions()
        self._slots = {stage: SlotIndex(self._positions) for stage in self.plan.stages}
        self._selector = make_selector(self.plan, prompt.token_ids, prompt.tokenizer, backend.memory)
        self.depth = np.zeros(len(self._positions), np.int64)
        """How many layers each token has passed."""
        self.length = self.reused_tokens = 0
        self._prefilling, self._drafted = True, 0
        self._reply = ReplyPrefix(prompt, prefix_cache, backend, caches) if prefix_cache else None
        self._first_logits: NDArray[np.float32] | None = None

    def step(self, forward: ForwardPass) -> Computation[NDArray[np.float32]]:
        """Append its tokens: the prompt, or generated ones, of which the last may be guesses.

        Returns the logits [rows, vocab] after the last sure token, and after each guess that could be checked.
        """
        if self._prefilling and self._first_logits is not None:  # It was forked.
            self._prefilling = False
            return self._first_logits
        yield from self._append(forward)
        depth = self.depth[: self.length]
        # 1. Select every token.
        selected = np.ones(self.length, np.bool_)
        for stage in self.plan.stages:
            # 2. Compute the selected tokens that have not passed these layers: new ones, and any that are revived.
            tokens = np.flatnonzero(selected & (depth == stage.layers.start))
            yield from self._compute(forward, stage, tokens, selected)
            depth[tokens] = stage.layers.stop
            # 3. At a cut, keep the tokens that score best. The states of the others stay in the Aux Cache.
            if stage.keep_count is not None:
                yield from self._prune(stage, selected)
        # 4. Predict from the newest tokens.
        return (yield from self._predict(forward))

    @property
    def most_drafts(self) -> int:
        """0 where each step selects afresh, since drafts share their step's selection."""
        selects_afresh = self.plan.cut_layers and self.plan.policy.revive is None
        if selects_afresh or not self.observer.allows_drafts:
            return 0
        return min(_MOST_DRAFTS, self.backend.head_rows - 1)

    def fork_from(self, other: "Sequence") -> None:
        """Start from the prefill that `other` has just done for the same prompt."""
        for stage, slots in other._slots.items():
            attending = self.backend.manifest.attending(stage.layers)
            self.caches.kv_cache.start_from(other.caches.kv_cache, attending, slots.filled)
            self.caches.recurrent.current(stage.layers)[:] = other.caches.recurrent.current(stage.layers)
            self._slots[stage].append(slots.tokens, np.ones(other.length, np.bool_))
        self.caches.aux_cache.states[: other.length] = other.caches.aux_cache.states[: other.length]
        self.depth[:], self.length, self.reused_tokens = other.depth, other.length, other.reused_tokens
        self._selector, self._first_logits = other._selector.copy(), other._first_logits

    def accept(self, logits: NDArray[np.float32]) -> None:
        """Keep the step's first drafts, which gave these logits. The others are in the last slots of every stage.

        A recurrent state cannot forget them, so there the whole step is taken back, and the next catches up.
        """
        rejected = self._drafted - len(logits)
        if rejected and self.backend.manifest.recurrences:
            rejected = 1 + self._drafted
            for stage in self.plan.stages:
                self.caches.recurrent.swap(stage.layers)
        for slots in self._slots.values():
            slots.filled -= rejected
        self.length -= rejected
        self.depth[self.length : self.length + rejected] = 0
        for row in logits:
            self.observer.stepped(self, row)

    def keep_reply(self, generated: list[int]) -> None:
        if self._reply:
            self._reply.keep(generated, self.length)

    def states(self, tokens: Indices) -> States:
        return States(self.caches.aux_cache.states, self.caches.aux_cache.rows(tokens))

    def slots_after(self, forward: ForwardPass) -> list[int]:
        """By stage, the most that a step can leave filled."""
        if self._prefilling:
            return self.plan.prefill_slots()
        filled = [slots.filled for slots in self._slots.values()]
        more = len(forward.token_ids) + forward.spare_slots
        return self.plan.slots_after(filled, self.length - self.plan.prompt_tokens, more)

    def _append(self, forward: ForwardPass) -> Computation[None]:
        first, token_ids, self._drafted = self.length, forward.token_ids, forward.drafted
        if self._prefilling:
            self._adopt_prefix()
        for tokens in in_chunks(np.arange(self.length, first + len(token_ids)), self.backend.tuning.chunk_rows):
            forward.embed(token_ids[tokens - first], self._positions[tokens], self.states(tokens))
            self.observer.embedded(self, tokens, token_ids[tokens - first])
        self.length = first + len(token_ids)
        if self._prefilling and self.prompt.visual:
            yield from embed_images(self.prompt.visual, self.caches.aux_cache, self.reused_tokens, self.backend)

    def _compute(self, forward: ForwardPass, stage: Stage, tokens: Indices, selected: Mask) -> Computation[None]:
        """The layers before the first cut are left in the prefix cache: a prompt's now, and a reply's at its end."""
        if not (self._prefix_cache and self._reply and stage.layers.stop == self.plan.unpruned_layers.stop):
            return (yield from self._run(forward, stage, tokens, selected))
        stops = self.prompt.stops_for(self._prefix_cache) if self._prefilling else []
        for part in filter(len, np.split(tokens, np.searchsorted(tokens, stops))):
            yield from self._run(forward, stage, part, selected)
            self._reply.passed(part)
            if self._prefilling:
                self._prefix_cache.add(stage.layers.stop, self.prompt.shareable_ids()[: part[-1] + 1], self.caches)

    def _run(self, forward: ForwardPass, stage: Stage, tokens: Indices, selected: Mask) -> Computation[None]:
        slots = self._slots[stage]
        for chunk in forward.chunks(tokens, slots.filled):
            metadata, state_row = slots.append(chunk, selected), self.caches.recurrent.swap(stage.layers)
            segment = Segment(self.states(chunk), self.caches.kv_cache, metadata, state_row=state_row)
            scoring, start = chunk[-1] == self.length - 1, stage.layers.start
            for layer in stage.layers:
                # A run gives only its last layer's queries, so one ends at each layer that a scorer reads.
                windows = self._selector.windows(layer) if scoring else set()
                if windows or self.observer.every_layer or layer == stage.layers[-1]:
                    layers, start = range(start, layer + 1), layer + 1
                    queries = yield from forward.run(layers, segment)
                    attention = AttentionView(self.backend, layer, segment, queries, slots, self._drafted)
                    self.observer.computed(self, layers, segment.metadata, attention)
                    if windows:
                        yield from self._score(attention, windows)

    def _score(self, attention: AttentionView, windows: set[int]) -> Computation[None]:
        with self.observer.selecting():
            wanted = attention.wanted(windows)
            attention.known |= zip(wanted, (yield ScoreWork(attention.layer, [*wanted.values()])), strict=True)
            self._selector.read(attention)

    def _prune(self, stage: Stage, selected: Mask) -> Computation[None]:
        """Protected and generated tokens are not candidates, so they stay."""
        with self.observer.selecting():
            candidates = self.plan.candidates.start + np.flatnonzero(selected[self.plan.candidates])
            on_device = self._selector.rank(stage, candidates)
            ranking = None if on_device is None else (yield WaitWork(on_device))
            chosen = self._selector.choose(stage, candidates, ranking, self.depth)
            selected[candidates] = False
            selected[chosen] = True
        self.observer.selected(self, stage.layers[-1], candidates, chosen)

    def _predict(self, forward: ForwardPass) -> Computation[NDArray[np.float32]]:
        logits = yield from forward.logits(self.states(np.arange(self.length - 1 - self._drafted, self.length)))
        if (sound_drafts := self._selector.sound_drafts) is not None:
            logits = logits[: 1 + sound_drafts]
        self._first_logits, self._prefilling = logits if self._prefilling else None, False
        self._selector.next_step()
        self.observer.stepped(self, logits[0])
        return logits

    def _adopt_prefix(self) -> None:
        stage = self.plan.stages[0]
        for prefix in self.prompt.cached_prefixes(self._prefix_cache):
            if isinstance(prefix, Snapshot):
                self.caches.recurrent.current(stage.layers)[:] = prefix.numbers
                continue
            prefix.load_into(self.caches.kv_cache, self.backend.manifest.attending(stage.layers), self.length)
            if prefix.states is not None:
                self.caches.aux_cache.states[self.length : self.length + len(prefix)] = prefix.states
            self.length += len(prefix)
        if self.length:
            self._slots[stage].append(np.arange(self.length), np.ones(self.length, np.bool_))
        self.depth[: self.length], self.reused_tokens = stage.layers.stop, self.length
