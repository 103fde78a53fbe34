"""ONNX Runtime: a session a graph, with every input and output bound to the executor's buffers."""

from functools import cache

import onnxruntime as ort

from lazyllm_runtime.backends.base import Array, Graph, HostMemory, Memory
from lazyllm_runtime.bundle import Bundle


class OnnxRuntimeBackend:
    chunk_rows = 1024

    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        bundle.verify_files(".onnx", ".safetensors")
        self.memory: Memory = HostMemory()
        self._bundle = bundle
        self._options = _session_options(threads)

    def graph(self, name: str) -> Graph:
        path = self._bundle.path(f"{name}.onnx")
        try:
            session = ort.InferenceSession(path, self._options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise self._bundle.damaged(f"ONNX Runtime cannot load {path.name} ({error})") from error
        return _Session(session, self.memory, self._bundle)


class _Session:
    def __init__(self, session: ort.InferenceSession, memory: Memory, bundle: Bundle) -> None:
        self._session = session
        self._memory = memory
        self._bundle = bundle
        self._binding = session.io_binding()
        self._binders = {value.name: self._binding.bind_input for value in session.get_inputs()}
        self._binders |= {value.name: self._binding.bind_output for value in session.get_outputs()}
        self._bound: dict[str, Array] = {}

    def __call__(self, **arrays: Array) -> None:
        try:
            for name, bind in self._binders.items():
                array = arrays[name]
                if self._bound.get(name) is not array:
                    bind(name, "cpu", 0, array.dtype, array.shape, self._memory.address(array))
                    self._bound[name] = array
            self._session.run_with_iobinding(self._binding)
        except RuntimeError as error:
            raise self._bundle.damaged(f"its graphs do not run as its manifest describes ({error})") from error


def _session_options(threads: int | None) -> ort.SessionOptions:
    _register_shared_arena()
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


@cache
def _register_shared_arena() -> None:
    """One arena for all layers. Only sessions that ask for it use it."""
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
