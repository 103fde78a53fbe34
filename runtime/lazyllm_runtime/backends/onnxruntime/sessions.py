"""Open a bundle's graphs as ONNX Runtime sessions, and run them on arrays in place."""

import ctypes
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError

from lazyllm_runtime.backends.base import Graph
from lazyllm_runtime.backends.memory import Array
from lazyllm_runtime.backends.onnxruntime.halves import part_of
from lazyllm_runtime.backends.onnxruntime.native_matmuls import NativeMatmuls
from lazyllm_runtime.backends.onnxruntime.nodes import allow_any_capacity
from lazyllm_runtime.backends.onnxruntime.private_weights import (
    EmbeddingTable,
    experts_weights,
    read_tensor,
    unpacked_weights,
)
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import stored_name, weights_role
from lazyllm_runtime.errors import LazyLLMError

CPU_PROVIDER = "CPUExecutionProvider"


def require_runnable(bundle: Bundle) -> None:
    if bundle.manifest.dtype == "bfloat16":
        raise LazyLLMError("ONNX Runtime cannot run a bfloat16 bundle; use --backend torch, or another --dtype")
    bundle.verify_files(".onnx", ".safetensors")


def prepare_cpu(bundle: Bundle) -> None:
    require_runnable(bundle)
    _register_shared_arena()


class BoundSession:
    """Of `open_model`, on host arrays. Nothing is bound twice."""

    def __init__(self, session: ort.InferenceSession, name: str) -> None:
        self._session = session
        self._name = name
        self._binding = session.io_binding()
        self._binders = {value.name: self._binding.bind_ortvalue_input for value in session.get_inputs()}
        self._binders |= {value.name: self._binding.bind_ortvalue_output for value in session.get_outputs()}
        self._bound: dict[str, Array] = {}
        for weights_name, array in session.packed_weights.items():
            self.bind([weights_name], array)

    def __call__(self, **arrays: Array) -> None:
        with explaining_run_errors(self._name):
            for name, array in arrays.items():
                self.bind([name], array)
            self._session.run_with_iobinding(self._binding)

    def bind(self, names: Sequence[str], array: Array) -> None:
        if self._bound.get(names[0]) is not array:
            self._bound[names[0]] = None  # A failure may come before the last name is bound.
            value = ort.OrtValue.ortvalue_from_numpy(array)
            for name in names:
                if name in self._binders:
                    self._binders[name](name, value)
            self._bound[names[0]] = array


@contextmanager
def explaining_run_errors(graph: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise LazyLLMError(f"ONNX Runtime cannot run {graph}, so the bundle may be damaged: {error}") from error


def open_session(bundle: Bundle, name: str, threads: int | None, provider: Any) -> ort.InferenceSession:
    return open_model(bundle, read_graph(bundle, name), name, threads, provider)


def open_on_cpu(bundle: Bundle, name: str, threads: int | None) -> Graph:
    """It may be long after the bundle was loaded."""
    roles = [f"{stored_name(name)}.onnx", weights_role(stored_name(name))]
    for role in roles:
        bundle.require_unchanged(role)
    model = read_graph(bundle, name)
    table = EmbeddingTable.taken_from(bundle, model.graph) if name == "embedding" else None
    graph = BoundSession(open_model(bundle, model, name, threads, CPU_PROVIDER), name)
    for role in roles:
        bundle.require_unchanged(role)
    return table.feeding(graph) if table else graph


def read_graph(bundle: Bundle, name: str) -> onnx.ModelProto:
    """Its weights come from the file that the manifest names, whatever the graph says."""
    if (whole := stored_name(name)) != name:
        try:
            return part_of(read_graph(bundle, whole), name)
        except (LookupError, ValueError) as error:
            raise bundle.damaged(f"{whole} is not the graph of a layer ({error!r})") from error
    path = bundle.path(f"{name}.onnx")
    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        raise bundle.damaged(f"{path.name} is not an ONNX graph") from None
    if allow_any_capacity(model.graph) - {context := bundle.manifest.shape.max_context}:
        raise bundle.damaged(f"{path.name} was not exported for a max_context of {context}")
    entries = _locations(model)
    location = bundle.weights_location(weights_role(name)) if entries else ""
    for entry in entries:
        entry.value = location
    return model


def open_model(
    bundle: Bundle,
    model: onnx.ModelProto,
    name: str,
    threads: int | None,
    provider: Any,
    trace_prefix: Path | None = None,
    operators: Sequence[Path | None] = (),
) -> ort.InferenceSession:
    options = session_options(threads)
    for each in filter(None, operators):
        options.register_custom_ops_library(str(each))
    library = operators[0] if operators and all(operators) else None
    if trace_prefix:
        options.enable_profiling, options.profile_file_prefix = True, str(trace_prefix)
    with bundle.readable_weights({entry.value for entry in _locations(model)}) as folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        try:
            packed = (
                NativeMatmuls(model.graph, library).packed(partial(read_tensor, folder), threads) if library else {}
            )
            copied = unpacked_weights(folder, model.graph) if provider == CPU_PROVIDER else {}
            lent = {name: copied.pop(name) for name in experts_weights(model.graph) & copied.keys()}
            options.add_external_initializers(list(copied), list(copied.values()))
            for name, value in lent.items():  # They are most of a model, so they must not be held twice.
                options.add_initializer(name, value)
            session = ort.InferenceSession(model.SerializeToString(), options, [provider], enable_fallback=False)
            session.lent_weights, session.packed_weights = lent, packed
            return session
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            _raise_if_out_of_memory(error)
            raise LazyLLMError(
                f"ONNX Runtime {ort.__version__} cannot load {name} of {bundle.folder}: {error}"
            ) from error


def _locations(model: onnx.ModelProto) -> list[onnx.StringStringEntryProto]:
    return [entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"]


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


def release_free_heap() -> None:
    """Loading frees tens of megabytes of graphs, which glibc would keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _raise_if_out_of_memory(error: Exception) -> None:
    if any(sign in str(error) for sign in ("Failed to allocate memory", "out of memory", "bad_alloc")):
        raise MemoryError("ONNX Runtime could not allocate") from error


@cache
def _register_shared_arena() -> None:
    """One arena for all layers' activations. Only sessions that ask for it use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
