"""ONNX Runtime: a session a graph, with every input and output bound to the executor's buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnxruntime as ort

from lazyllm_runtime.backends.base import Array, Backend, Graph, Memory
from lazyllm_runtime.bundle import Bundle, weights_role
from lazyllm_runtime.errors import LazyLLMError

WrappedArrays = dict[str, tuple[Array, ort.OrtValue]]
"""The array last given under each name, and an OrtValue on the same memory. The layers share most of them."""


class OnnxRuntimeBackend(Backend):
    chunk_rows = 1024

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        if bundle.manifest.dtype == "bfloat16":
            raise LazyLLMError("ONNX Runtime cannot run a bfloat16 bundle; use --backend torch, or another --dtype")
        bundle.verify_files(".onnx", ".safetensors")
        _register_shared_arena()
        self.memory = Memory()
        self._bundle = bundle
        self._wrapped: WrappedArrays = {}
        self._threads = threads

    def graph(self, name: str) -> Graph:
        return _BoundSession(
            open_session(self._bundle, name, self._threads, "CPUExecutionProvider"), name, self._wrapped
        )


class _BoundSession:
    """On host arrays. Binding is a tenth of a small model's decode step, so nothing is wrapped or bound twice."""

    def __init__(self, session: ort.InferenceSession, name: str, wrapped: WrappedArrays) -> None:
        self._session = session
        self._name = name
        self._wrapped = wrapped
        self._binding = session.io_binding()
        self._binders = {value.name: self._binding.bind_ortvalue_input for value in session.get_inputs()}
        self._binders |= {value.name: self._binding.bind_ortvalue_output for value in session.get_outputs()}
        self._bound: dict[str, Array] = {}

    def __call__(self, **arrays: Array) -> None:
        with explaining_run_errors(self._name):
            for name, bind in self._binders.items():
                array = arrays[name]
                if self._bound.get(name) is not array:
                    if self._wrapped.get(name, (None,))[0] is not array:
                        self._wrapped[name] = array, ort.OrtValue.ortvalue_from_numpy(array)
                    bind(name, self._wrapped[name][1])
                    self._bound[name] = array
            self._session.run_with_iobinding(self._binding)


@contextmanager
def explaining_run_errors(graph: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        _raise_if_out_of_memory(error)
        raise LazyLLMError(f"ONNX Runtime cannot run {graph}, so the bundle may be damaged: {error}") from error


def open_session(bundle: Bundle, name: str, threads: int | None, provider: Any) -> ort.InferenceSession:
    path, options = bundle.path(f"{name}.onnx"), _session_options(threads)
    role = weights_role(name)
    if role in bundle.manifest.files and (weights := bundle.path(role)).resolve().parent != path.resolve().parent:
        # ONNX Runtime follows no link out of the graph's folder, and the Hub's cache spreads files over several.
        content = np.memmap(weights, np.uint8, "r")
        options.add_external_initializers_from_files_in_memory([weights.name], [content], [len(content)])
    try:
        return ort.InferenceSession(path, options, [provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        _raise_if_out_of_memory(error)
        raise LazyLLMError(f"ONNX Runtime {ort.__version__} cannot load {path}: {error}") from error


def _session_options(threads: int | None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 4  # Failures are raised; they need not be printed as well.
    options.enable_mem_pattern = False  # It would keep a plan for every row count ever seen.
    options.add_session_config_entry("session.use_env_allocators", "1")
    # The arena outlives this model, so the weights stay out of it.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    # Each session has its own threads, which must not spin while the next layer runs. A global pool is faster, but once
    # it exists ONNX Runtime refuses every ordinary session in the process, the host application's included.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def _raise_if_out_of_memory(error: Exception) -> None:
    if any(sign in str(error) for sign in ("Failed to allocate memory", "out of memory", "bad_alloc")):
        raise MemoryError("ONNX Runtime could not allocate") from error


@cache
def _register_shared_arena() -> None:
    """One arena for all layers' activations. Only sessions that ask for it use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
