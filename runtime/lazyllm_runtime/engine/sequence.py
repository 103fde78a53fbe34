"""LazyLLM (Fu et al., 2024) for one sequence. Prefill and decode are the same procedure, on every back end."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import Segment, States
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.cache.kv_cache import CachedPrefix
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_cache import PrefixCache
from lazyllm_runtime.cache.slot_index import SlotIndex
from lazyllm_runtime.engine.images import adapting, embed_images
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.work import Computation, HeadWork, LayerWork, StreamWork
from lazyllm_runtime.pruning.attention_view import AttentionView
from lazyllm_runtime.pruning.critiprefill import CriticalBlocks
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
        self._prefix_cache, self._observer = prefix_cache, observer
        self._positions = prompt.all_positions()
        self._slots = {stage: SlotIndex(self._positions) for stage in self.plan.stages}
        self._selector = make_selector(self.plan, prompt.token_ids, prompt.tokenizer, backend.memory)
        self.depth = np.zeros(len(self._positions), np.int64)
        """How many layers each token has passed."""
        self.length = self.reused_tokens = 0
        self._prefilling, self._drafted = True, 0
        self._unembedded: Indices | None = None
        self._streams: tuple[Streams, int] | None = None
        self._predicting: HeadWork | StreamWork
        self.stream_logits: NDArray[np.float32] | None = None
        """[1 + drafted, streams, vocab] Of the latest step, if it had streams."""
        self._borrowed_slots = 0
        self._first_logits: NDArray[np.float32] | None = None

    def step(self, token_ids: Indices, drafted: int = 0) -> Computation[NDArray[np.float32]]:
        """Append the prompt, or generated tokens, of which the last `drafted` are guesses.

        Returns the logits [rows, vocab] after the last sure token, and after each guess that could be checked.
        """
        if self._prefilling and self._first_logits is not None:  # It was forked.
            self._prefilling = False
            return self._first_logits
        self._append(token_ids, drafted)
        if self._prefilling and self.prompt.visual:
            yield from embed_images(self.prompt.visual, self.caches.aux_cache, self.reused_tokens, self.backend.memory)
        depth = self.depth[: self.length]
        # 1. Select every token.
        selected = np.ones(self.length, np.bool_)
        for stage in self.plan.stages:
            # 2. Compute the selected tokens that have not passed these layers: new ones, and any that are revived.
            tokens = np.flatnonzero(selected & (depth == stage.layers.start))
            yield from self._compute(stage, tokens, selected)
            depth[tokens] = stage.layers.stop
            # 3. At a cut, keep the tokens that score best. The states of the others stay in the Aux Cache.
            if stage.keep_count is not None:
                self._prune(stage, selected)
        # 4. Predict from the newest tokens.
        return (yield from self._predict())

    @property
    def most_drafts(self) -> int:
        """0 where each step selects afresh, since drafts share their step's selection."""
        selects_afresh = self.plan.cut_layers and self.plan.policy.revive is None
        if selects_afresh or not self._observer.allows_drafts:
            return 0
        return min(_MOST_DRAFTS, self.backend.head_rows - 1)

    def use_streams(self, streams: Streams, count: int, drafted: int) -> None:
        """In the next step, if no cut comes among their layers and there is room."""
        rows = (1 + drafted) * (1 + count)
        steps_left = len(self._positions) - self.length
        is_uncut = streams.layer_count <= len(self.plan.stages[-1].layers)
        if self.most_drafts and is_uncut and rows <= min(steps_left, self.backend.head_rows):
            self._streams, self._borrowed_slots = (streams, count), rows - 1 - drafted

    def fork_from(self, other: "Sequence") -> None:
        """Take a copy of the prefill that `other` has just done for the same prompt."""
        for stage, slots in other._slots.items():
            self.caches.kv_cache.copy_from(other.caches.kv_cache, stage.layers, slots.filled)
            self._slots[stage].append(slots.tokens, np.ones(other.length, np.bool_))
        self.caches.aux_cache.states[: other.length] = other.caches.aux_cache.states[: other.length]
        self.depth[:], self.length, self.reused_tokens = other.depth, other.length, other.reused_tokens
        self._selector, self._first_logits = other._selector.copy(), other._first_logits

    def accept(self, logits: NDArray[np.float32]) -> None:
        """Keep the step's first drafts, which gave these logits. The others are in the last slots of every stage."""
        rejected = self._drafted - len(logits)
        for slots in self._slots.values():
            slots.filled -= rejected
        self.length -= rejected
        self.depth[self.length : self.length + rejected] = 0
        for row in logits:
            self._observer.stepped(self, row)

    def states(self, tokens: Indices) -> States:
        return States(self.caches.aux_cache, self.caches.aux_cache.rows(tokens))

    def slots_after(self, new_tokens: int) -> list[int]:
        """By stage, the most that a step with these many tokens can leave filled."""
        if self._prefilling:
            return self.plan.prefill_slots()
        filled = [slots.filled for slots in self._slots.values()]
        return self.plan.slots_after(filled, self.length - self.plan.prompt_tokens, new_tokens + self._borrowed_slots)

    def _append(self, token_ids: Indices, drafted: int) -> None:
        first, self._drafted = self.length, drafted
        if self._prefilling:
            self._adopt_prefix()
        # A decode step embeds in the call that runs its layers, unless an observer wants the states.
        self._unembedded = None if self._prefilling or self._observer.every_layer else token_ids
        for tokens in _chunks(np.arange(self.length, first + len(token_ids)), self.backend.tuning.chunk_rows):
            if self._unembedded is None:
                self.backend.embed(token_ids[tokens - first], self._positions[tokens], self.states(tokens))
            self._observer.embedded(self, tokens, token_ids[tokens - first])
        self.length = first + len(token_ids)
        self._predicting = HeadWork(self.states(np.arange(self.length - 1 - drafted, self.length)))

    def _compute(self, stage: Stage, tokens: Indices, selected: Mask) -> Computation[None]:
        slots = self._slots[stage]
        for chunk, blocks in self._stage_chunks(slots.filled, tokens):
            ids = None if self._unembedded is None or stage.layers.start else self._unembedded[chunk - self.length]
            metadata = slots.append(chunk, selected)
            segment = Segment(self.states(chunk), self.caches.kv_cache, metadata, not self._prefilling, ids)
            keeps_states = self._prefilling or self._observer.every_layer
            all_predict = not keeps_states and len(tokens) == len(chunk) == 1 + self._drafted
            scoring, start = chunk[-1] == tokens[-1], stage.layers.start
            own_layers = stage.layers
            if self._streams and scoring and stage is self.plan.stages[-1]:  # The top layers run with the head.
                (streams, count), split = self._streams, len(own_layers) - self._streams[0].layer_count
                self._predicting = StreamWork(own_layers[split:], segment, streams, 1 + self._drafted, count)
                own_layers = own_layers[:split]
            for layer in own_layers:
                # A call gives only its last layer's queries, so one ends at each layer that a scorer reads.
                read = scoring and self._selector.reads(layer)
                if not (read or blocks or self._observer.every_layer or layer == own_layers[-1]):
                    continue
                layers, start = range(start, layer + 1), layer + 1
                sparse = blocks and layer > 0 and not self.backend.manifest.attention[layer].sliding_window
                choose = partial(blocks.choose, layer, metadata.first_slot) if blocks and sparse else None
                head_follows = all_predict and start == self.backend.manifest.shape.layers
                queries = yield LayerWork(layers, segment, choose, head_follows, adapting(self.prompt.visual, chunk))
                attention = AttentionView(self.backend, layer, segment, queries, slots, self._drafted)
                self._observer.computed(self, layers, metadata, attention)
                if read:
                    with self._observer.selecting():
                        self._selector.read(attention)
        if self._prefilling and self._prefix_cache and stage.layers.stop == self.plan.unpruned_layers.stop:
            self._prefix_cache.add(stage.layers.stop, self.prompt.shareable_ids(), self._copy_prefix)

    def _prune(self, stage: Stage, selected: Mask) -> None:
        """Protected and generated tokens are not candidates, so they stay."""
        with self._observer.selecting():
            candidates = self.plan.candidates.start + np.flatnonzero(selected[self.plan.candidates])
            chosen = self._selector.choose(stage, candidates, self.depth)
            selected[candidates] = False
            selected[chosen] = True
        self._observer.selected(self, stage.layers[-1], candidates, chosen)

    def _predict(self) -> Computation[NDArray[np.float32]]:
        every_row: NDArray[np.float32] = yield self._predicting
        logits, of_streams = np.split(every_row, [1 + self._drafted])
        self.stream_logits = of_streams.reshape(len(logits), -1, logits.shape[1]) if self._streams else None
        self._streams, self._borrowed_slots = None, 0
        if (sound_drafts := self._selector.sound_drafts) is not None:
            logits = logits[: 1 + sound_drafts]
        self._first_logits, self._prefilling = logits if self._prefilling else None, False
        self._selector.next_step()
        self._observer.stepped(self, logits[0])
        return logits

    def _stage_chunks(self, filled: int, tokens: Indices) -> Iterator[tuple[Indices, CriticalBlocks | None]]:
        """Each with what chooses its keys, if its attention is block-sparse."""
        tuning, policy = self.backend.tuning, self.plan.policy
        size = tuning.chunk_rows
        if not self._prefilling:  # Revived tokens need a mask.
            size = max(1 + self._drafted, min(size, tuning.mask_size // (filled + len(tokens))))
        elif self.prompt.visual and (adapted := np.count_nonzero(tokens < self.prompt.visual.adapted_stop)):
            yield from ((chunk, None) for chunk in _chunks(tokens[:adapted], size))
            tokens = tokens[adapted:]
        elif policy.critiprefill and (segments := self.plan.sparse_segments(filled + len(tokens))):
            blocks = CriticalBlocks(policy.critiprefill, self.backend.memory, policy.protect_first)
            yield from ((chunk, None) for chunk in _chunks(tokens[: segments.start - filled], size))
            yield from ((tokens[start - filled :][: segments.step], blocks) for start in segments)
            tokens = tokens[segments.stop - filled :]
        yield from ((chunk, None) for chunk in _chunks(tokens, size))

    def _adopt_prefix(self) -> None:
        stage = self.plan.stages[0]
        for prefix in self.prompt.cached_prefixes(self._prefix_cache):
            self.caches.kv_cache.write(stage.layers, self.length, prefix.keys_and_values)
            if prefix.states is not None:
                self.caches.aux_cache.states[self.length : self.length + len(prefix)] = prefix.states
            self.length += len(prefix)
        if self.length:
            self._slots[stage].append(np.arange(self.length), np.ones(self.length, np.bool_))
        self.depth[: self.length], self.reused_tokens = stage.layers.stop, self.length

    def _copy_prefix(self, tokens: range, into: CachedPrefix) -> None:
        self.caches.kv_cache.read(self.plan.unpruned_layers, tokens, into.keys_and_values)
        if into.states is not None:
            into.states[:] = self.caches.aux_cache.states[tokens.start : tokens.stop]


def _chunks(tokens: Indices, size: int) -> Iterator[Indices]:
    """The short chunk comes first, so that the last rows, whose queries give the scores, are in one chunk."""
    for stop in range((len(tokens) - 1) % size + 1, len(tokens) + 1, size):
        yield tokens[max(0, stop - size) : stop]
