"""The default back end on the CPU: one ONNX Runtime session for the layers and the head."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnxruntime as ort

from lazyllm_runtime.backends.base import Array, Graph
from lazyllm_runtime.backends.joined_graphs import CACHES, gate_name, input_name, join, output_name
from lazyllm_runtime.backends.onnx_runtime import CPU_PROVIDER, BoundSession, OnnxRuntimeBackend, open_model, read_graph
from lazyllm_runtime.bundle import Bundle, Manifest, layer_name

_ROWS_A_CALL = 1024
"""Rows x layers. A call cannot be cancelled, and starting one costs as much as a row."""


class JoinedBackend(OnnxRuntimeBackend):
    """The states between two layers are not those of the checkpoint's own: see joined_graphs.py."""

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        super().__init__(bundle, 1)  # For the other graphs, which are small.
        count = bundle.manifest.shape.layers
        try:
            model = join([read_graph(bundle, layer_name(index)) for index in range(count)], read_graph(bundle, "head"))
        except (LookupError, ValueError) as error:
            raise bundle.damaged(f"its graphs are not those of a model ({error!r})") from error
        self.session = open_model(bundle, model, "the layers", threads, CPU_PROVIDER)
        self._joined = _JoinedSession(self.session, bundle.manifest)
        self._as_stored = OnnxRuntimeBackend(bundle, threads)

    def graph(self, name: str) -> Graph:
        return self._joined.head if name == "head" else super().graph(name)

    def stretch(self, layer_count: int) -> Graph:
        return self._joined.layers

    def queries(self) -> Graph:
        ask = self._as_stored.queries()

        def run(layer: int, working: Sequence[Array], rows: Array, every_row: Array, **shared: Array) -> None:
            self._joined.finish_layer(layer - 1, working, rows, shared["positions"])
            ask(layer, working[1:], every_row, every_row, **shared)

        return run


class _JoinedSession:
    def __init__(self, session: ort.InferenceSession, manifest: Manifest) -> None:
        self._session = BoundSession(session, "the layers")
        self._vocab_size, self._head_gate = manifest.shape.vocab_size, 2 * manifest.shape.layers
        self._runs = np.zeros(self._head_gate + 1, np.bool_)
        for gate in range(len(self._runs)):
            self._session.bind([gate_name(gate)], self._runs[gate : gate + 1])
        self._hidden_names = [output_name(gate, "hidden") for gate in range(self._head_gate)]
        self._query_names = ["queries", *(output_name(gate, "queries") for gate in range(0, self._head_gate, 2))]
        self._logit_names = ["logits", output_name(self._head_gate, "logits")]
        self._cache_names = [
            [[input_name(layer, name), output_name(2 * layer, name)] for name in CACHES]
            for layer in range(manifest.shape.layers)
        ]
        self._early_logits = np.zeros(self._vocab_size, np.float32)
        self._head_ran_early = False
        self._caches: Mapping[int, tuple[Array, Array]] = {}
        self._hidden: Array = None
        self._queries: Array = None

    def layers(
        self,
        layers: range,
        working: Sequence[Array],
        rows: Array,
        every_row: Array,
        caches: Mapping[int, tuple[Array, Array]],
        between_layers: Callable[[], None],
        asked: bool,
        queries: Array,
        **shared: Array,
    ) -> None:
        if caches is not self._caches:
            self._caches = {}
            for layer, pair in caches.items():
                for names, array in zip(self._cache_names[layer], pair, strict=True):
                    self._session.bind(names, array)
            self._caches = caches
        if self._queries is None or len(self._queries) != len(queries):
            self._session.bind(self._query_names, queries)
            self._queries = queries
        self._session.bind(self._logit_names, self._early_logits)
        # After the last layer of a single row, the head is next, and a call is saved.
        self._head_ran_early = len(rows) == 1 and 2 * layers.stop == self._head_gate
        hidden, size = working[len(layers) % 2], max(1, _ROWS_A_CALL // len(rows))
        states, rows = (working[1], every_row) if asked else (working[0], rows)
        for start in layers[::size]:
            between_layers()
            stop = min(start + size, layers.stop)
            last_gate = self._head_gate if self._head_ran_early and stop == layers.stop else 2 * stop - 2
            self._run(2 * start if asked else 2 * start - 1, last_gate, hidden, states=states, rows=rows, **shared)
            states, rows = hidden, every_row

    def finish_layer(self, layer: int, working: Sequence[Array], rows: Array, positions: Array) -> None:
        """From `working[0][rows]` to `working[1]`."""
        self._run(2 * layer + 1, 2 * layer + 1, working[1], states=working[0], rows=rows, positions=positions)

    def head(self, states: Array, rows: Array, logits: Array) -> None:
        """It overwrites the first rows of `states`. The layers' inputs are still bound, and must agree on the count."""
        if self._head_ran_early:
            logits[:] = self._early_logits
            return
        self._session.bind(self._logit_names, logits)
        positions = np.zeros(len(rows), np.float32)
        self._run(self._head_gate - 1, self._head_gate, states, states=states, rows=rows, positions=positions)

    def _run(self, first_gate: int, last_gate: int, hidden: Array, **inputs: Array) -> None:
        self._runs[:] = False
        self._runs[max(0, first_gate) : last_gate + 1] = True
        count = len(inputs["rows"])
        if self._hidden is None or self._hidden.base is not hidden or self._hidden.shape[1] != count:
            self._hidden, view = None, hidden[None, :count]
            self._session.bind(self._hidden_names, view)
            self._hidden = view
        self._session(**inputs)
