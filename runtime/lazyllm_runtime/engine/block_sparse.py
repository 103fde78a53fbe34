"""A prefill under CritiPrefill: past a threshold, each segment attends only to itself and to its critical blocks."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import ForwardBatch, Segment
from lazyllm_runtime.backends.kv_cache import ArrayCache
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.slot_index import AttentionMetadata
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.work import Computation, SoloWork
from lazyllm_runtime.pruning.critiprefill import CriticalBlocks
from lazyllm_runtime.pruning.plan import Plan


class BlockSparsePrefill(ForwardPass):
    def __init__(self, backend: Backend, token_ids: Indices, plan: Plan) -> None:
        super().__init__(backend, token_ids)
        self._plan = plan
        self._starts = range(0)
        """The first slot of each sparse segment, in the stage that is running."""

    def chunks(self, tokens: Indices, filled: int) -> Iterator[Indices]:
        policy, self._starts = self._plan.policy, self._plan.sparse_segments(filled + len(tokens))
        if policy.critiprefill and (starts := self._starts):
            self._blocks = CriticalBlocks(policy.critiprefill, self.backend.memory, policy.protect_first)
            yield from super().chunks(tokens[: starts.start - filled], filled)
            yield from (tokens[start - filled :][: starts.step] for start in starts)
            tokens = tokens[starts.stop - filled :]
        yield from super().chunks(tokens, filled)

    def run(self, layers: range, segment: Segment) -> Computation[Array]:
        if segment.metadata.first_slot not in self._starts:
            return (yield from super().run(layers, segment))
        for layer in layers:
            if layer == 0 or self.backend.manifest.attention[layer].sliding_window:
                queries = yield from super().run(range(layer, layer + 1), segment)
            else:
                queries = yield SoloWork(partial(self._run_sparse, layer, segment), len(segment))
        return queries

    def _run_sparse(self, layer: int, segment: Segment) -> Array:
        """The chosen slots are gathered into a spare cache, on which the layer runs as it always does."""
        backend, count, metadata = self.backend, len(segment), segment.metadata
        backend.gather(segment.states, backend.working_states(count))
        backend.finish_layer(layer - 1, metadata.positions)
        cache, spare = segment.kv_cache, ArrayCache(backend.memory, rows := backend.cache_rows)
        queries = backend.queries_for(layer, metadata.positions)
        slots = self._blocks.choose(
            layer, metadata.first_slot, queries, lambda new: rows.widened(layer, cache.load(layer, new)[0])
        )
        spare.grow(range(layer, layer + 1), backend.cache_capacity((kept := slots.shape[1]) + count))
        spare.store(layer, 0, *cache.select(layer, slots))
        key_positions = np.append(np.zeros(kept, np.float32), metadata.positions)  # All lie in the past.
        sparse = AttentionMetadata(metadata.tokens, metadata.positions, kept, key_positions, masked=False)
        hidden, queries = backend.run_layer(layer, ForwardBatch([Segment(segment.states, spare, sparse)]), finish=False)
        cache.store(layer, metadata.first_slot, *spare.load(layer, range(kept, kept + count)))
        backend.scatter(hidden, segment.states)
        return queries
