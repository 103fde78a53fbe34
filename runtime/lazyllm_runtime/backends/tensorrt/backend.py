"""TensorRT and TensorRT-RTX: two engines a layer, all on one stream and one scratch buffer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lazyllm_plugins.tensorrt_plugins import dtype_names, register_plugins
from lazyllm_runtime.backends.base import GPU_TUNING, Graph
from lazyllm_runtime.backends.batch import States
from lazyllm_runtime.backends.memory import Array, dtype_name
from lazyllm_runtime.backends.paged.backend import Call
from lazyllm_runtime.backends.paged.halves import HalvesBackend
from lazyllm_runtime.backends.tensorrt.building import DECODE_PROFILE
from lazyllm_runtime.backends.tensorrt.migration import needs_new_engines, rebuilt_engines
from lazyllm_runtime.backends.tensorrt.support import (
    REBUILD,
    build_here,
    import_tensorrt,
    require_same_gpu,
    require_same_version,
)
from lazyllm_runtime.backends.torch.attention import FusedPrefill
from lazyllm_runtime.backends.torch.kernels import decode_attention, load_kernels
from lazyllm_runtime.backends.torch.memory import TorchMemory, require_device
from lazyllm_runtime.backends.torch.replays import Replays
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import engine_names
from lazyllm_runtime.errors import LazyLLMError

_ALIGNMENT = 256


class TensorRtBackend(HalvesBackend):
    memory: TorchMemory

    def __init__(self, bundle: Bundle, device_name: str) -> None:
        manifest, build = bundle.manifest, bundle.manifest.engines
        if build is None:
            raise LazyLLMError(f"the bundle in {bundle.folder} has no TensorRT engines; {REBUILD}")
        self._trt = trt = import_tensorrt(build.package)
        device = require_device(device_name)
        if needs_new_engines(manifest):
            build = build_here(trt, build.package, device, build.chunk_rows)
        require_same_version(trt, build)
        require_same_gpu(trt, build, device)

        self.memory = memory = TorchMemory(device)
        self._is_rtx = build.package == "tensorrt_rtx"
        # TensorRT-RTX swaps in kernels as it specialises them, so it must decide itself when to capture.
        self.replays = None if self._is_rtx else Replays()
        load_kernels(memory, "float32")  # For top_k: now, so that a failure is not inside a plugin's enqueue.
        decode = decode_attention(manifest, memory, load_kernels(memory, manifest.dtype))
        register_plugins(trt)
        self._log = _error_log(trt)
        with memory.active():
            self._runtime = trt.Runtime(self._log)
            if needs_new_engines(manifest):
                with rebuilt_engines(bundle, build) as paths:
                    self._load_engines(bundle, lambda name: paths[name].read_bytes())
            else:
                bundle.verify_files(".engine")
                self._load_engines(bundle, lambda name: _stored_plan(bundle, name))
            # The engines never run at the same time.
            scratch_bytes = max(engine.device_memory_size_v2 for engine in self._engines.values())
            self._scratch = memory.zeros((max(scratch_bytes, _ALIGNMENT),), "uint8")
        self._kernel_cache: Any = None
        self._padded: dict[tuple[str, int], Graph] = {}
        tuning = replace(GPU_TUNING, chunk_rows=build.chunk_rows)
        super().__init__(manifest, memory, tuning, decode, FusedPrefill(memory, tuning.mask_size))

    def gather(self, states: States, into: Array) -> None:
        super().gather(states, aligned := self._aligned(into))
        if aligned is not into:
            into.copy_(aligned)

    def scatter(self, hidden: Array, states: States) -> None:
        super().scatter(self._aligned(hidden), states)

    def _aligned(self, rows: Array) -> Array:
        """A sequence's rows may start anywhere in a batch. Every allocation starts at an aligned address."""
        return rows.clone() if rows.storage_offset() * rows.element_size() % _ALIGNMENT else rows

    def _load_engines(self, bundle: Bundle, plan: Callable[[str], bytes]) -> None:
        self._engines = {}
        for name in engine_names(bundle.manifest.shape.layers, bool(bundle.manifest.vision)):
            self._engines[name] = self._runtime.deserialize_cuda_engine(plan(name))
            self._log.require(self._engines[name] is not None, f"load {name}.engine")

    def _open(self, name: str) -> Graph:
        return self._new_context(name, for_decode=False)

    def _graph_for(self, call: Call, name: str) -> Graph:
        """A context may not change while a CUDA graph of it is in use, so each padded size has its own."""
        if not call.is_padded:
            return self._graphs[name]
        if (name, call.rows) not in self._padded:
            self._padded[name, call.rows] = self._new_context(name, for_decode=True)
        return self._padded[name, call.rows]

    def _new_context(self, name: str, for_decode: bool) -> Graph:
        engine, trt = self._engines[name], self._trt
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._is_rtx:
            # Every layer needs the same kernels, so they are compiled once.
            self._kernel_cache = self._kernel_cache or config.create_runtime_cache()
            config.set_runtime_cache(self._kernel_cache)
            if for_decode:
                config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        context = engine.create_execution_context(config)
        self._log.require(context is not None, "create an execution context")
        if for_decode and engine.num_optimization_profiles > DECODE_PROFILE:
            chosen = context.set_optimization_profile_async(DECODE_PROFILE, self.memory.stream_handle)
            self._log.require(chosen, "set a profile")
        context.set_device_memory(self.memory.address(self._scratch), len(self._scratch))
        lent = config, self._kernel_cache, self._scratch
        return _Context(name, engine, context, trt, self.memory, self._log, lent).run


def _stored_plan(bundle: Bundle, name: str) -> bytes:
    plan = bundle.path(role := f"{name}.engine").read_bytes()
    bundle.require_unchanged(role)
    return plan


class _Context:
    def __init__(
        self, name: str, engine: Any, context: Any, trt: Any, memory: TorchMemory, log: Any, lent: object
    ) -> None:
        """`lent` is what the context uses without owning it."""
        self._name, self._context, self._memory, self._log = name, context, memory, log
        self._lent = lent  # Set after the context, so that it is released after it.
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: dtype_names(trt)[engine.get_tensor_dtype(name)] for name in names}
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]
        self._bound: object = None

    def run(self, **arrays: Array) -> None:
        if (
            wanted := [(self._memory.address(arrays[name]), arrays[name].shape) for name in self._dtypes]
        ) != self._bound:
            self._bound = None  # A failure may come halfway.
            self._bind(arrays)
            self._bound = wanted
        self._log.require(self._context.execute_async_v3(self._memory.stream_handle), f"run {self._name}")

    def _bind(self, arrays: dict[str, Array]) -> None:
        context, require = self._context, self._log.require
        for name in self._inputs:
            require(context.set_input_shape(name, tuple(arrays[name].shape)), f"give {self._name} its {name}")
        for name in self._outputs:  # TensorRT sees only an address, and would write past a smaller buffer.
            require(tuple(context.get_tensor_shape(name)) == tuple(arrays[name].shape), f"fit {self._name}'s {name}")
        for name, dtype in self._dtypes.items():
            bound = dtype_name(arrays[name]) == dtype and context.set_tensor_address(
                name, self._memory.address(arrays[name])
            )
            require(bound, f"bind {self._name}'s {name} as {dtype}")


def _error_log(trt: Any) -> Any:
    class ErrorLog(trt.ILogger):  # type: ignore[misc]
        """TensorRT reports a failure by its return value, and the cause to its logger."""

        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self._errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if severity in (trt.ILogger.ERROR, trt.ILogger.INTERNAL_ERROR):
                self._errors = [*self._errors[-2:], message]

        def require(self, succeeded: bool, action: str) -> None:
            if succeeded:
                return
            cause, self._errors = " ".join(self._errors) or "it gave no reason", []
            if "outofmemory" in cause.lower().replace(" ", ""):
                raise MemoryError(f"TensorRT could not {action}")
            raise LazyLLMError(f"TensorRT could not {action}: {cause}; {REBUILD}")

    return ErrorLog()
