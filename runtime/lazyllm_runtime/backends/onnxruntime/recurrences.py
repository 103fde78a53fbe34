"""A joined graph's recurrent layers: on our operators, or as they are stored, on copies of the batch's states."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from lazyllm_plugins.cpu_operators import DOMAIN, MOST_KEY_SIZE, MOST_TAPS, RECURRENT_COLUMNS
from lazyllm_runtime.backends.batch import ForwardBatch
from lazyllm_runtime.backends.onnxruntime.gates import input_name, output_name
from lazyllm_runtime.backends.onnxruntime.sessions import BoundSession
from lazyllm_runtime.backends.onnxruntime.stored_recurrence import STARTS, STATE, recurrence_node, starts_of
from lazyllm_runtime.backends.state_pool import StatePool, other_copy
from lazyllm_runtime.bundle.manifest import GATED_DELTA, Manifest, Recurrence

_POOL, _SEGMENTS = "state_pool", "state_segments"


class StoredRecurrences:
    carried: tuple[str, ...] = (STATE,)
    """What each layer takes, and gives back under that name and `_out`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    def inputs(self) -> list[ValueInfoProto]:
        return [helper.make_tensor_value_info(STARTS, TensorProto.INT32, [None])] * bool(self._manifest.recurrences)

    def replace_stored(self, layer: GraphProto, index: int) -> None:
        pass

    def bind_idle(self, session: BoundSession) -> None:
        """The gates that a call skips need their inputs and outputs too."""
        for layer, kind in enumerate(self._manifest.recurrences):
            if kind:
                session.bind(_state_names(layer), np.zeros((1, kind.state_size), np.float32))

    @contextmanager
    def bound(self, session: BoundSession, pool: StatePool, layers: range, batch: ForwardBatch) -> Iterator[None]:
        """Around a call."""
        if not self._manifest.recurrences:
            yield
            return
        sources = np.array([segment.state_row for segment in batch.segments])
        columns = {each: pool.columns(range(each, each + 1)) for each in layers if self._manifest.recurrences[each]}
        copies = {layer: np.ascontiguousarray(pool.states[sources, own]) for layer, own in columns.items()}
        session.bind([STARTS], starts_of(batch))
        for layer, copy in copies.items():
            session.bind(_state_names(layer), copy)
        yield
        for layer, copy in copies.items():
            pool.states[other_copy(sources), columns[layer]] = copy


class NativeRecurrences:
    """They read and write the state pool where it lies."""

    carried: tuple[str, ...] = ()

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest

    @staticmethod
    def supports(manifest: Manifest) -> bool:
        return bool(manifest.recurrences) and all(map(_fits, filter(None, manifest.recurrences)))

    def inputs(self) -> list[ValueInfoProto]:
        return [
            helper.make_tensor_value_info(_POOL, TensorProto.FLOAT, [None, None]),
            helper.make_tensor_value_info(_SEGMENTS, TensorProto.INT64, [None, 4]),
        ]

    def replace_stored(self, layer: GraphProto, index: int) -> None:
        kind, stored = self._manifest.recurrences[index], recurrence_node(layer)
        assert kind
        (inputs, taps, *gates, _, _), result, column = stored.input, stored.output[0], self._manifest.state_size(index)
        convolved = f"{result}/convolved" if gates else result
        nodes = _operator("Convolve", [inputs, taps], [column, kind.silu], convolved)
        if gates:
            sizes = kind.key_heads, kind.key_size, kind.value_size, *kind.first_channels
            settings = [column + kind.history_size, kind.rule == GATED_DELTA, *sizes]
            nodes += _operator("Scan", [convolved, *gates], settings, result)
        place = list(layer.node).index(stored)
        del layer.node[place]
        for node in reversed(nodes):
            layer.node.insert(place, node)

    def bind_idle(self, session: BoundSession) -> None:
        pass

    @contextmanager
    def bound(self, session: BoundSession, pool: StatePool, layers: range, batch: ForwardBatch) -> Iterator[None]:
        by_segment = zip(batch.segments, batch.rows, strict=True)
        table = [(rows.start, len(each), each.state_row, other_copy(each.state_row)) for each, rows in by_segment]
        session.bind([_POOL], pool.states)
        session.bind([_SEGMENTS], np.array(table, np.int64))
        yield


Recurrences = NativeRecurrences | StoredRecurrences


def _state_names(layer: int) -> list[str]:
    return [input_name(layer, STATE), output_name(2 * layer, STATE)]


def _fits(kind: Recurrence) -> bool:
    is_whole = kind.channels % RECURRENT_COLUMNS == kind.value_size % RECURRENT_COLUMNS == 0
    return is_whole and kind.taps <= MOST_TAPS and kind.key_size <= MOST_KEY_SIZE


def _operator(name: str, inputs: list[str], settings: list[int], result: str) -> list[NodeProto]:
    constant = helper.make_node("Constant", [], [f"{result}/settings"], value_ints=[*map(int, settings)])
    return [constant, helper.make_node(name, [*inputs, _POOL, _SEGMENTS, *constant.output], [result], domain=DOMAIN)]
