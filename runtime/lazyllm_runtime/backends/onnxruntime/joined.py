"""The default back end on the CPU: one ONNX Runtime session runs any layers, or the head, for a batch of sequences."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.cache_rows import NARROW_DTYPES
from lazyllm_plugins.cpu_operators import operator_library
from lazyllm_runtime.backends.base import Backend, Graph, Tuning
from lazyllm_runtime.backends.batch import ForwardBatch, QueryWindow, Segment, States
from lazyllm_runtime.backends.cache_rows import CacheRows
from lazyllm_runtime.backends.kv_cache import KVCache
from lazyllm_runtime.backends.memory import Array, Memory
from lazyllm_runtime.backends.onnxruntime.encoder import open_encoder
from lazyllm_runtime.backends.onnxruntime.gates import CACHES, gate_name, input_name, output_name, queries_key
from lazyllm_runtime.backends.onnxruntime.joined_graph import join
from lazyllm_runtime.backends.onnxruntime.lanes import LaneCache, Lanes
from lazyllm_runtime.backends.onnxruntime.narrow_rows import NarrowRows
from lazyllm_runtime.backends.onnxruntime.native_attention import NativeAttention, domains
from lazyllm_runtime.backends.onnxruntime.padded_attention import PaddedAttention
from lazyllm_runtime.backends.onnxruntime.recurrences import NativeRecurrences, Recurrences, StoredRecurrences
from lazyllm_runtime.backends.onnxruntime.sessions import (
    CPU_PROVIDER,
    BoundSession,
    open_model,
    open_on_cpu,
    prepare_cpu,
    read_graph,
    release_free_heap,
)
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import ENCODER, W8A8, layer_name

_FLOAT_ROW_COST, _ROW_COSTS = 0.08, {W8A8: 0.16, "int8": 0.3, "int4": 0.3}
"""Smaller weights are read sooner, so the arithmetic of a row counts for more."""
_EXPERTS_ROW_COST = 0.5
"""A further row brings experts of its own, which must be read too."""


class JoinedBackend(Backend):
    """The states between two layers are not those of the checkpoint's own: see joined_graph.py."""

    batches = joins_head = True

    def __init__(self, bundle: Bundle, threads: int | None, trace_prefix: Path | None = None) -> None:
        """With `trace_prefix`, ONNX Runtime records the time of every kernel in `session`."""
        prepare_cpu(bundle)
        self._bundle, self._threads, manifest = bundle, threads, bundle.manifest
        layers = range(manifest.shape.layers)
        row_cost = _EXPERTS_ROW_COST if manifest.experts else _ROW_COSTS.get(manifest.runs_as, _FLOAT_ROW_COST)
        tuning = Tuning(row_cost=row_cost)
        operators = [operator_library(*each) for each in domains(manifest).items()]
        native = all(operators) and NativeAttention.supports(manifest)
        self._attention = NativeAttention(manifest) if native else PaddedAttention(manifest, tuning.mask_size)
        self.mixes_steps = native
        native = all(operators) and NativeRecurrences.supports(manifest)
        self._recurrences: Recurrences = NativeRecurrences(manifest) if native else StoredRecurrences(manifest)
        try:
            graphs = [read_graph(bundle, layer_name(index)) for index in layers]
            head = read_graph(bundle, "head")
            model = join(graphs, head, manifest, self._attention, all(operators), self._recurrences)
        except (LookupError, ValueError) as error:
            raise bundle.damaged(f"its graphs are not those of a model ({error!r})") from error
        self.session = open_model(bundle, model, "the layers", threads, CPU_PROVIDER, trace_prefix, operators)
        del graphs, head, model
        super().__init__(manifest, Memory(), tuning)
        release_free_heap()
        self._bound, self._lanes = BoundSession(self.session, "the layers"), Lanes(self.cache_rows)
        self._head_gate = 2 * len(layers)
        self._runs = np.zeros(self._head_gate + 1, np.bool_)
        for gate in range(len(self._runs)):
            self._bound.bind([gate_name(gate)], self._runs[gate : gate + 1])
        self._hidden_names = [output_name(gate, "hidden") for gate in range(self._head_gate)]
        keys = [queries_key(manifest, layer) for layer in layers]
        self._query_names = {
            keys.index(key): [key, *(output_name(2 * layer, key) for layer in layers if keys[layer] == key)]
            for key in keys
        }
        """By the first of the layers that share them."""
        self._logit_names = ["logits", output_name(self._head_gate, "logits")]
        self._cache_names = [
            [[input_name(layer, name), output_name(2 * layer, name)] for name in CACHES] for layer in layers
        ]
        self._bound_caches: dict[int, tuple[Array, Array] | None] = {}
        # The gates that a call skips need their inputs and outputs too.
        self._bound.bind(self._logit_names, np.zeros(manifest.shape.vocab_size, np.float32))
        self._bind_idle_caches()
        self._recurrences.bind_idle(self._bound)
        self._bound_rows = 0

    def new_kv_cache(self) -> KVCache:
        return LaneCache(self.memory, self._lanes)

    @property
    def cache_dtypes(self) -> tuple[str, ...]:
        return (*super().cache_dtypes, *(NARROW_DTYPES if isinstance(self._attention, NativeAttention) else ()))

    def hold_caches_as(self, dtype: str) -> None:
        if dtype != self.cache_rows.dtype:
            manifest = self.manifest
            self.cache_rows = CacheRows(manifest) if dtype == manifest.dtype else NarrowRows(manifest, dtype)
            self._lanes = Lanes(self.cache_rows)
            self._bind_idle_caches()

    def importance(self, layer: int, windows: Sequence[QueryWindow]) -> list[Array]:
        if not isinstance(self.cache_rows, NarrowRows):
            return super().importance(layer, windows)
        return self._for_every_head([self.cache_rows.importance(layer, each) for each in windows])

    def can_batch(self, segments: Sequence[Segment]) -> bool:
        return super().can_batch(segments) and self._attention.takes(segments, _lanes_of(segments))

    def run_to_logits(self, layers: range, batch: ForwardBatch) -> tuple[Array, NDArray[np.float32]]:
        self._load(layers, batch)
        logits = np.empty(len(batch) * self.manifest.shape.vocab_size, np.float32)
        self._bound.bind(self._logit_names, logits)
        self._run_gates(2 * layers.start - 1, self._head_gate, layers, batch)
        return self._queries_of(layers[-1], len(batch)), logits.reshape(len(batch), -1)

    def finish_layer(self, layer: int, positions: NDArray[np.float32]) -> None:
        self._run(2 * layer + 1, 2 * layer + 1, positions)

    def run_layer(self, layer: int, batch: ForwardBatch, finish: bool) -> tuple[Array, Array]:
        hidden = self._run_gates(2 * layer, 2 * layer + finish, range(layer, layer + 1), batch)
        return hidden, self._queries_of(layer, len(batch))

    def head(self, count: int, finished: bool) -> NDArray[np.float32]:
        logits = np.empty(count * self.manifest.shape.vocab_size, np.float32)
        self._bound.bind(self._logit_names, logits)
        self._run(self._head_gate - (not finished), self._head_gate, np.zeros(count, np.float32))
        return logits.reshape(count, -1)

    def gather(self, states: States, into: Array) -> None:
        states.buffer.take(states.rows, 0, into, "clip")  # In any other mode, numpy copies twice.

    def scatter(self, hidden: Array, states: States) -> None:
        states.buffer[states.rows] = hidden

    def _open(self, name: str) -> Graph:
        if name == ENCODER:
            return open_encoder(self._bundle, self._threads)
        threads = self._threads if name.startswith("queries_") else 1  # The other graphs are small.
        return open_on_cpu(self._bundle, name, threads)

    def _forward(self, layers: range, batch: ForwardBatch) -> Array:
        return self._run_gates(2 * layers.start - 1, 2 * layers[-1], layers, batch)

    def _run_gates(self, first_gate: int, last_gate: int, layers: range, batch: ForwardBatch) -> Array:
        attending = self.manifest.attending(layers)
        if len(batch.segments) == 1:
            lanes, pairs = [0], [batch.segments[0].kv_cache.pair(layer) for layer in attending]
        else:
            lanes = _lanes_of(batch.segments)
            span = range(min(lanes), max(lanes) + 1)
            lanes, pairs = [lane - span.start for lane in lanes], [self._lanes.pair(each, span) for each in attending]
        for layer, pair in zip(attending, pairs, strict=True):
            self._bind_caches(layer, pair)
        with self._recurrences.bound(self._bound, self.state_pool, layers, batch):
            self._run(first_gate, last_gate, batch.positions, **self._attention.feeds(batch, lanes))
        return self._states[: len(batch)]

    def _bind_idle_caches(self) -> None:
        for layer in self.manifest.attending(range(self.manifest.shape.layers)):
            self._bind_caches(layer, self._lanes.pair(layer, range(1)))

    def _bind_caches(self, layer: int, pair: tuple[Array, Array]) -> None:
        if self._bound_caches.get(layer) is not pair:
            self._bound_caches[layer] = None  # A failure may come between the two.
            for names, array in zip(self._cache_names[layer], pair, strict=True):
                self._bound.bind(names, array)
            self._bound_caches[layer] = pair

    def _run(self, first_gate: int, last_gate: int, positions: NDArray[np.float32], **feeds: Array) -> None:
        """On the first rows of `_states`, in place."""
        self._runs[:] = False
        self._runs[max(0, first_gate) : last_gate + 1] = True
        if (count := len(positions)) != self._bound_rows:
            self._bound.bind(self._hidden_names, self._states[None, :count])
            for layer, names in self._query_names.items():
                self._bound.bind(names, self._queries_of(layer, count))
            self._bound.bind(["rows"], self._every_row[:count])
            self._bound_rows = count
        self._bound(states=self._states, positions=positions, **feeds)


def _lanes_of(segments: Sequence[Segment]) -> list[int]:
    return [segment.kv_cache.lane for segment in segments if isinstance(segment.kv_cache, LaneCache)]
