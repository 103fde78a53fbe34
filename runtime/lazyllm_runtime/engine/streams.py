"""Speculative Streaming (Bhendawade et al., 2024), lossless: extra rows in the top layers guess the tokens to come.

Stream j of the token at t starts as that token's state plus a learned vector, at position t + j, and predicts token
t + 1 + j. It passes the ordinary layers and head, with a low-rank adapter before each. No main row sees it.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from lazyllm_runtime.backends.batch import ForwardBatch, Segment, States
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.slot_index import HIDDEN, AttentionMetadata
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.engine.decode import Decode
from lazyllm_runtime.engine.request import Logits
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation, SoloWork


def has_room_for_streams(sequence: Sequence, streams: Streams, tokens: int, count: int) -> bool:
    """For `count` on each of a step's `tokens`. No cut may come among their layers."""
    plan = sequence.plan
    most_rows = min(plan.prompt_tokens + plan.decode_steps - sequence.length, sequence.backend.head_rows)
    is_uncut = streams.layer_count <= len(plan.stages[-1].layers)
    return bool(sequence.most_drafts) and is_uncut and tokens * (1 + count) <= most_rows


class DecodeWithStreams(Decode):
    """For the newest token and its drafts, each with `count` streams."""

    def __init__(self, sequence: Sequence, token_ids: Indices, streams: Streams, count: int) -> None:
        super().__init__(sequence, token_ids, len(token_ids) - 1)
        self._streams, self._count, self.spare_slots = streams, count, count * len(token_ids)
        self._logits: Logits | None = None
        self.stream_logits: Logits | None = None
        """[tokens, count, vocab] After the step."""

    def run(self, layers: range, segment: Segment) -> Computation[Array]:
        split = len(layers) - self._streams.layer_count
        if split < 0 or not self._is_last_call(layers, segment):
            return (yield from super().run(layers, segment))
        if split:
            yield from super().run(layers[:split], segment)
        main, top = replace(segment, decoding=True), layers[split:]
        return (yield SoloWork(partial(self._run_with_head, top, main), len(main) * len(top)))

    def logits(self, states: States) -> Computation[Logits]:
        return (yield from super().logits(states)) if self._logits is None else self._logits

    def _run_with_head(self, layers: range, main: Segment) -> Array:
        backend, streams, tokens, first = self.backend, self._streams, len(self.token_ids), len(main)
        shape, batch = backend.manifest.shape, ForwardBatch([main, *_stream_segments(main, tokens, self._count)])
        calls = [(batch, slice(None))]
        if not backend.can_batch(batch.segments):
            calls = [(ForwardBatch([each]), rows) for each, rows in zip(batch.segments, batch.rows, strict=True)]
        backend.gather(main.states, backend.working_states(first))
        backend.finish_layer(layers.start - 1, main.metadata.positions)
        hidden = backend.memory.zeros((len(batch), shape.hidden_size), "float32")
        heads, _, head_size = backend.manifest.heads_of(layers[-1])
        queries = backend.memory.zeros((len(batch), heads, head_size), backend.manifest.dtype)
        hidden[:first] = backend.working_states(first)
        hidden[first:] = streams.adapted(0, streams.started(hidden[first - tokens : first], self._count))
        for place, layer in enumerate(layers, 1):
            for part, rows in calls:
                backend.working_states(len(part))[:] = hidden[rows]
                hidden[rows], own_queries = backend.run_layer(layer, part, finish=True)
                if layer == layers[-1]:
                    queries[rows] = own_queries
            hidden[first:] = streams.adapted(place, hidden[first:])
        predicting = hidden[first - tokens :]
        backend.working_states(len(predicting))[:] = predicting
        logits = backend.head(len(predicting), finished=True)
        self._logits, self.stream_logits = logits[:tokens], logits[tokens:].reshape(tokens, self._count, -1)
        return queries[:first]


def _stream_segments(main: Segment, tokens: int, count: int) -> list[Segment]:
    """For each of the last `tokens` rows. They borrow the slots after those that are filled."""
    metadata, segments = main.metadata, []
    filled, states = len(metadata.key_positions), replace(main.states, rows=np.arange(count))
    for index in range(tokens):
        positions = metadata.positions[index - tokens] + np.arange(1, count + 1, dtype=np.float32)
        key_positions = np.full(filled + (index + 1) * count, HIDDEN)
        visible = filled - tokens + index + 1
        key_positions[:visible], key_positions[-count:] = metadata.key_positions[:visible], positions
        own = AttentionMetadata(metadata.tokens[:0], positions, filled + index * count, key_positions, masked=True)
        segments.append(Segment(states, main.kv_cache, own, decoding=True))
    return segments
