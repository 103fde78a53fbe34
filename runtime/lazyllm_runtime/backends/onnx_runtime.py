"""ONNX Runtime on the CPU, with every input and output bound to the executor's buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError

from lazyllm_runtime.backends.base import Array, Backend, Graph, Memory
from lazyllm_runtime.backends.joined_graphs import CACHES, input_name, join, output_name
from lazyllm_runtime.bundle import Bundle, ModelShape, layer_name, weights_role
from lazyllm_runtime.errors import LazyLLMError

_PROVIDER = "CPUExecutionProvider"


class OnnxRuntimeBackend(Backend):
    """A session for each graph, as it is stored."""

    chunk_rows = 1024

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        if bundle.manifest.dtype == "bfloat16":
            raise LazyLLMError("ONNX Runtime cannot run a bfloat16 bundle; use --backend torch, or another --dtype")
        bundle.verify_files(".onnx", ".safetensors")
        _register_shared_arena()
        self.memory = Memory()
        self._bundle = bundle
        self._threads = threads

    def graph(self, name: str) -> Graph:
        return _BoundSession(open_session(self._bundle, name, self._threads, _PROVIDER), name)


class JoinedBackend(OnnxRuntimeBackend):
    """One session for the layers and the head. The states between two layers are not those of the checkpoint's own."""

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        super().__init__(bundle, 1)  # For the other graphs, which are small.
        count = bundle.manifest.shape.layers
        try:
            model = join(
                [_read_graph(bundle, layer_name(index)) for index in range(count)], _read_graph(bundle, "head")
            )
        except (LookupError, ValueError) as error:
            raise bundle.damaged(f"its graphs are not those of a model ({error!r})") from error
        self.session = _open(bundle, model, "the layers", threads, _PROVIDER)
        self._joined = _JoinedSession(self.session, bundle.manifest.shape)

    def graph(self, name: str) -> Graph:
        return self._joined.head if name == "head" else super().graph(name)

    def stretch(self, layer_count: int) -> Graph:
        return self._joined.layers


class _BoundSession:
    """On host arrays. Nothing is bound twice."""

    def __init__(self, session: ort.InferenceSession, name: str) -> None:
        self._session = session
        self._name = name
        self._binding = session.io_binding()
        self._binders = {value.name: self._binding.bind_ortvalue_input for value in session.get_inputs()}
        self._binders |= {value.name: self._binding.bind_ortvalue_output for value in session.get_outputs()}
        self._bound: dict[str, Array] = {}

    def __call__(self, **arrays: Array) -> None:
        with explaining_run_errors(self._name):
            for name, array in arrays.items():
                if name in self._binders:
                    self.bind([name], array)
            self._session.run_with_iobinding(self._binding)

    def bind(self, names: Sequence[str], array: Array) -> None:
        if self._bound.get(names[0]) is not array:
            self._bound[names[0]] = array
            value = ort.OrtValue.ortvalue_from_numpy(array)
            for name in names:
                self._binders[name](name, value)


class _JoinedSession:
    def __init__(self, session: ort.InferenceSession, shape: ModelShape) -> None:
        self._session = _BoundSession(session, "the layers")
        self._head = range(shape.layers, shape.layers + 1)
        self._runs = np.zeros(shape.layers + 1, np.bool_)
        for layer in range(shape.layers + 1):
            self._session.bind([input_name(layer, "runs")], self._runs[layer : layer + 1])
        self._logits = np.zeros(shape.vocab_size, np.float32)
        self._session.bind(["logits", output_name(shape.layers, "logits")], self._logits)
        self._hidden_names = [output_name(layer, "hidden") for layer in range(shape.layers)]
        self._query_names = ["queries", *(output_name(layer, "queries") for layer in range(shape.layers))]
        self._hidden: Array = None
        self._queries: Array = None

    def layers(
        self,
        layers: range,
        working: Sequence[Array],
        rows: Array,
        every_row: Array,
        caches: Sequence[tuple[Array, Array]],
        queries: Array,
        **shared: Array,
    ) -> None:
        if self._queries is None:
            for layer, pair in enumerate(caches):
                for name, array in zip(CACHES, pair, strict=True):
                    self._session.bind([input_name(layer, name), output_name(layer, name)], array)
        if self._queries is None or len(self._queries) != len(queries):
            self._queries = queries
            self._session.bind(self._query_names, queries)
        # After the last layer of a single row, the head is next, and a call is saved.
        stop = self._head.stop if len(rows) == 1 and layers.stop == self._head.start else layers.stop
        self._run(range(layers.start, stop), working[len(layers) % 2], states=working[0], rows=rows, **shared)

    def head(self, states: Array, rows: Array, logits: Array) -> None:
        """It leaves the row in `states[0]`. The layers' inputs are still bound, and must agree on the count of rows."""
        if not self._runs[self._head.start]:
            self._run(self._head, states, states=states, rows=rows, positions=np.zeros(1, np.float32))
        logits[:] = self._logits

    def _run(self, layers: range, hidden: Array, **inputs: Array) -> None:
        self._runs[:] = False
        self._runs[layers.start : layers.stop] = True
        count = len(inputs["rows"])
        if self._hidden is None or self._hidden.base is not hidden or self._hidden.shape[1] != count:
            self._hidden = hidden[None, :count]
            self._session.bind(self._hidden_names, self._hidden)
        self._session(**inputs)


@contextmanager
def explaining_run_errors(graph: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise LazyLLMError(f"ONNX Runtime cannot run {graph}, so the bundle may be damaged: {error}") from error


def open_session(bundle: Bundle, name: str, threads: int | None, provider: Any) -> ort.InferenceSession:
    return _open(bundle, _read_graph(bundle, name), name, threads, provider)


def _read_graph(bundle: Bundle, name: str) -> onnx.ModelProto:
    """Its weights come from the file that the manifest names, whatever the graph says."""
    path = bundle.path(f"{name}.onnx")
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        raise bundle.damaged(f"{path.name} is not an ONNX graph") from None
    entries = [entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"]
    if entries:
        location = bundle.path(weights_role(name)).resolve().relative_to(bundle.weights_folder)
        for entry in entries:
            entry.value = str(location)
    return model


def _open(
    bundle: Bundle, model: onnx.ModelProto, name: str, threads: int | None, provider: Any
) -> ort.InferenceSession:
    options = session_options(threads)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(bundle.weights_folder))
    try:
        return ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        _raise_if_out_of_memory(error)
        raise LazyLLMError(f"ONNX Runtime {ort.__version__} cannot load {name} of {bundle.folder}: {error}") from error


def session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Failures are raised; they need not be printed as well.
    options.enable_mem_pattern = False  # It would keep a plan for every row count ever seen.
    options.add_session_config_entry("session.use_env_allocators", "1")
    # The arena outlives this model, so the weights stay out of it.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # Each session has its own threads, which must not spin while another runs. There is a global pool, but once it
    # exists ONNX Runtime refuses every ordinary session in the process, the host application's included.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    return options


def _raise_if_out_of_memory(error: Exception) -> None:
    if any(sign in str(error) for sign in ("Failed to allocate memory", "out of memory", "bad_alloc")):
        raise MemoryError("ONNX Runtime could not allocate") from error


@cache
def _register_shared_arena() -> None:
    """One arena for all layers' activations. Only sessions that ask for it use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
