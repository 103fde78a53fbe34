"""The LazyLLM loop (Fu et al., 2024). Prefill and every decode step are the same procedure, on every back end."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.backends.base import Array
from lazyllm_runtime.cache_index import Batch, Indices, Span
from lazyllm_runtime.critical_blocks import CriticalBlocks, thinned_slots
from lazyllm_runtime.executor import Executor
from lazyllm_runtime.overlap import spell
from lazyllm_runtime.policy import Policy
from lazyllm_runtime.prefix_cache import PrefixCache
from lazyllm_runtime.scoring import Scores
from lazyllm_runtime.stretches import Stretch, candidates_of, plan_stretches

_TOKENS_PER_TRIGGER = 8


class Request:
    """The state of one sequence. Nothing in the executor's buffers is read before this request has written it."""

    def __init__(
        self,
        executor: Executor,
        policy: Policy,
        prompt: Sequence[int],
        capacity: int,
        tokenizer: Tokenizer | None,
        *,
        prefixes: PrefixCache | None = None,
        known: Sequence[Span] = (),
        positions: NDArray[Any] | None = None,
    ) -> None:
        """`known` is the start of the prompt, already computed. `positions` are the prompt's, if not 0, 1, 2..."""
        self._executor, self._policy, self._prefixes, self._known = executor, policy, prefixes, known
        self._prompt_tokens = len(prompt)
        self._length = self.reused_tokens = 0
        self._depth = np.zeros(capacity, np.int64)
        self._positions = np.arange(capacity, dtype=np.float32)
        if positions is not None:
            self._positions[:] = np.append(positions, positions[-1] + 1 + np.arange(capacity - len(prompt)))
        self._candidates = candidates_of(policy, len(prompt))
        self._stretches = plan_stretches(policy, executor.shape.layers, len(prompt), self._positions)
        cut_layers = [stretch.layers[-1] for stretch in self._stretches[:-1]]
        self._scores = Scores(policy, cut_layers, self._candidates, cache(lambda: spell(tokenizer, prompt)))
        # The paper's selection has a graph of its own, which keeps the scores on the device.
        self._as_published = not policy.scorers and policy.revive is None
        windows = [scorer.window for scorer in policy.scorers if scorer.kind == "attention"]
        self._asking_rows = max(windows, default=1) if cut_layers else 1
        """The prompt's last rows give the scores and the logits, so they are never reused or thinned."""
        self._suspended: list[Array] = []

    @property
    def started(self) -> bool:
        return self._length > 0

    def step(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """Append the prompt, or one generated token, and return the logits [vocab] of the next."""
        for _ in self._advance(np.asarray(token_ids)):
            pass
        return self._executor.logits()

    def read_prompt(self, prompt: Sequence[int]) -> list[float]:
        """In place of a dense first step: the log-probability of each token after the first one that is not known."""
        token_ids, found = np.asarray(prompt), []
        for tokens in self._advance(token_ids):
            found += self._executor.log_probabilities(token_ids[tokens[0] + 1 : tokens[-1] + 2])
        return found

    def suspend(self) -> None:
        """Between steps, copy out all that `resume` needs after another request has had the buffers."""
        saved = [self._executor.save_caches(each.layers, range(len(each.slots.tokens))) for each in self._stretches]
        self._suspended = [*saved, self._executor.save_states(range(self._length))]

    def resume(self) -> None:
        self._executor.reset()
        if self._suspended:
            self._executor.restore_states(0, self._suspended.pop())
            for stretch in reversed(self._stretches):
                self._executor.restore_caches(stretch.layers, 0, self._suspended.pop())

    def _advance(self, new_ids: Indices) -> Iterator[Indices]:
        """Yields each chunk of tokens as it leaves the last layer."""
        prefill, first_new = not self.started, self._length
        if prefill:
            self._executor.reset()
            self._adopt(new_ids)
        for tokens in self._chunks(np.arange(self._length, first_new + len(new_ids))):
            self._executor.embed(new_ids[tokens - first_new], tokens, self._positions[tokens])
        self._length = first_new + len(new_ids)

        selected = np.ones(self._length, np.bool_)
        depth = self._depth[: self._length]
        scoring = not self._as_published and (prefill or self._policy.revive != 0)
        for stretch in self._stretches:
            todo = np.flatnonzero(selected & (depth == stretch.layers.start))  # new and revived tokens
            for tokens, blocks in self._batches(stretch, todo, prefill):
                batch = stretch.slots.admit(tokens, selected)
                if blocks:
                    self._run_thinned(stretch.layers, batch, blocks)
                else:
                    self._run(stretch, batch, scoring and tokens[-1] == todo[-1])
                if stretch.places is None:
                    yield tokens
            depth[todo] = stretch.layers.stop
            if stretch.places is not None:
                # Protected and generated tokens are not candidates, so they stay.
                candidates = self._candidates.start + np.flatnonzero(selected[self._candidates])
                selected[candidates] = False
                if prefill or self._policy.revive is None:
                    selected[self._best(stretch, candidates, stretch.places)] = True
                else:
                    selected[self._kept_and_revived(stretch, candidates, self._policy.revive)] = True
            if prefill and self._prefixes and stretch is self._stretches[0]:
                self._prefixes.add(stretch.layers.stop, self._as_in_dense(new_ids), self._share)
        self._scores.next_step()

    def _adopt(self, prompt: Indices) -> None:
        first, known, self._known = self._stretches[0], self._known, ()
        if self._prefixes:
            known = self._prefixes.find(
                first.layers.stop, self._as_in_dense(prompt)[: max(0, len(prompt) - self._asking_rows)]
            )
        for span in known:
            self._executor.restore_caches(first.layers, self._length, span.caches)
            if span.states is not None:
                self._executor.restore_states(self._length, span.states)
            self._length += len(span)
        if known:
            first.slots.admit(np.arange(self._length), np.ones(self._length, np.bool_))
        self._depth[: self._length], self.reused_tokens = first.layers.stop, self._length

    def _share(self, tokens: range, span: Span) -> None:
        self._executor.save_caches(self._stretches[0].layers, tokens, span.caches)
        if span.states is not None:
            self._executor.save_states(tokens, span.states)

    def _as_in_dense(self, prompt: Indices) -> Indices:
        """The start of the prompt on which the first stretch does what it would under any other policy."""
        thinned = self._thinned(len(prompt))
        return prompt[: thinned.start] if thinned else prompt

    def _thinned(self, rows: int) -> range:
        settings = self._policy.critiprefill
        if settings is None or self._prompt_tokens < self._policy.min_prompt_tokens:
            return range(0)
        return thinned_slots(settings, rows, self._asking_rows)

    def _batches(
        self, stretch: Stretch, todo: Indices, prefill: bool
    ) -> Iterator[tuple[Indices, CriticalBlocks | None]]:
        filled, settings = len(stretch.slots.tokens), self._policy.critiprefill
        if settings and prefill and (thinned := self._thinned(filled + len(todo))):
            blocks = CriticalBlocks(settings, self._executor.memory, self._policy.protect_first)
            yield from ((tokens, None) for tokens in self._chunks(todo[: thinned.start - filled]))
            yield from ((todo[start - filled :][: settings.segment], blocks) for start in thinned)
            todo = todo[thinned.stop - filled :]
        yield from ((tokens, None) for tokens in self._chunks(todo))

    def prompt_depths(self) -> Indices:
        """[prompt tokens] How many layers each has passed so far."""
        return self._depth[: self._prompt_tokens].copy()

    def prompt_tokens_per_layer(self) -> list[int]:
        """How many prompt tokens each layer has computed so far. Reused ones are not among them."""
        depth, first = self._depth[: self._prompt_tokens], self._stretches[0].layers
        return [
            int(np.count_nonzero(depth > layer)) - self.reused_tokens * (layer in first)
            for layer in range(self._executor.shape.layers)
        ]

    def _run_thinned(self, layers: range, batch: Batch, blocks: CriticalBlocks) -> None:
        for layer in layers:
            if layer == 0 or self._executor.sliding_windows[layer]:
                self._executor.run_layers(range(layer, layer + 1), batch)
            else:
                self._executor.run_on_chosen_slots(layer, batch, partial(blocks.choose, layer, batch.first_slot))

    def _run(self, stretch: Stretch, batch: Batch, scoring: bool) -> None:
        """Only the newest layer's queries are held, so the pass stops after each layer that a scorer reads."""
        start = stretch.layers.start
        for layer in stretch.layers:
            read = scoring and self._scores.reads(layer)
            if read or layer == stretch.layers[-1]:
                self._executor.run_layers(range(start, layer + 1), batch)
                start = layer + 1
            if read:
                self._scores.read(self._executor, layer, stretch.slots)

    def _best(self, stretch: Stretch, candidates: Indices, count: int) -> Indices:
        """Ties go to the earlier position."""
        if count == 0:
            return candidates[:0]
        if self._as_published:
            scores = self._executor.importance(stretch.layers[-1], window=1)
            return candidates[self._executor.top_k(scores, stretch.slots.slot_of_token[candidates], count)]
        return self._ranked(candidates)[:count]

    def _kept_and_revived(self, stretch: Stretch, candidates: Indices, budget: int) -> Indices:
        """What has passed the cut stays. More come only when one of the very best is missing, and then a whole budget.

        A pass with two rows costs nearly as much as one with dozens, so reviving a few in every step would be slow.
        """
        if budget:
            candidates = self._ranked(candidates)
        waiting = self._depth[candidates] == stretch.layers.stop
        if waiting[: -(-budget // _TOKENS_PER_TRIGGER)].any():
            waiting[np.flatnonzero(waiting)[:budget]] = False
        return candidates.compress(~waiting)

    def _ranked(self, candidates: Indices) -> Indices:
        return candidates[np.argsort(-self._scores.total()[candidates], kind="stable")]

    def _chunks(self, tokens: Indices) -> Iterator[Indices]:
        """The short chunk comes first, so that the last rows, whose queries give the scores, are in one chunk."""
        size = self._executor.chunk_rows
        for stop in range((len(tokens) - 1) % size + 1, len(tokens) + 1, size):
            yield tokens[max(0, stop - size) : stop]
