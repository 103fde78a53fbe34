"""TensorRT and TensorRT-RTX: an engine a graph, all on one stream and one scratch buffer."""

from dataclasses import replace
from typing import Any

from lazyllm_plugins.tensorrt_plugins import dtype_names, register_plugins
from lazyllm_runtime.backends.base import GPU_TUNING, Graph
from lazyllm_runtime.backends.memory import Array, dtype_name
from lazyllm_runtime.backends.stored_graphs import StoredGraphsBackend
from lazyllm_runtime.backends.tensorrt.support import REBUILD, import_tensorrt, require_same_gpu, require_same_version
from lazyllm_runtime.backends.torch.memory import TorchMemory, require_device
from lazyllm_runtime.backends.torch.replays import Replays
from lazyllm_runtime.backends.torch.selection import load_kernels
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError

_SINGLE_ROW_PROFILE = 1


class TensorRtBackend(StoredGraphsBackend):
    memory: TorchMemory

    def __init__(self, bundle: Bundle, device_name: str) -> None:
        build = bundle.manifest.engines
        if build is None:
            raise LazyLLMError(f"the bundle in {bundle.folder} has no TensorRT engines; {REBUILD}")
        self._trt = trt = import_tensorrt(build.package)
        require_same_version(trt, build)
        device = require_device(device_name)
        require_same_gpu(trt, build, device)
        bundle.verify_files(".engine")

        self.memory = TorchMemory(device)
        self._is_rtx = build.package == "tensorrt_rtx"
        # TensorRT-RTX swaps in kernels as it specialises them, so it must decide itself when to capture.
        self.replays = None if self._is_rtx else Replays(one_a_layer=True)
        for dtype in {"float32", bundle.manifest.dtype}:  # Now, so that a failure is not inside a plugin's enqueue.
            load_kernels(self.memory, dtype)
        register_plugins(trt)
        self._log = _error_log(trt)
        with self.memory.active():
            self._runtime = trt.Runtime(self._log)
            self._engines = {
                role.removesuffix(".engine"): self._deserialize(bundle, role)
                for role in bundle.manifest.files
                if role.endswith(".engine") and not role.startswith("queries_")
            }
            # The engines never run at the same time.
            scratch_bytes = max((engine.device_memory_size_v2 for engine in self._engines.values()), default=0)
            self._scratch = self.memory.zeros((max(scratch_bytes, 256),), "uint8")
        self._bundle = bundle
        self._kernel_cache: Any = None
        # What the contexts use without owning it.
        self._lent: list[Any] = [self._scratch]
        # An engine's caches have a fixed length, so each sequence takes a whole context.
        tuning = replace(GPU_TUNING, chunk_rows=build.chunk_rows, slot_block=bundle.manifest.shape.max_context)
        super().__init__(bundle.manifest, self.memory, tuning)

    def _open(self, name: str) -> Graph:
        if name.startswith("queries_"):  # It repeats a weight of its layer, so it takes no memory until it is needed.
            if f"{name}.engine" not in self._bundle.manifest.files:
                raise LazyLLMError(f"this bundle's engines were built without CritiPrefill; {REBUILD}")
            self._engines[name] = self._deserialize(self._bundle, f"{name}.engine")
            if (scratch_bytes := self._engines[name].device_memory_size_v2) > len(self._scratch):
                self._scratch = self.memory.zeros((scratch_bytes,), "uint8")
                self._lent.append(self._scratch)
        if name not in self._engines:
            raise self._bundle.damaged(f"it has no engine for {name}")
        engine = self._engines[name]
        contexts = [self._context(name, profile) for profile in range(engine.num_optimization_profiles)]
        return _Engine(name, engine, contexts, self._trt, self.memory, self._log, self._lent).run

    def _deserialize(self, bundle: Bundle, role: str) -> Any:
        plan = bundle.path(role).read_bytes()
        bundle.require_unchanged(role)
        engine = self._runtime.deserialize_cuda_engine(plan)
        self._log.require(engine is not None, f"load {role}")
        return engine

    def _context(self, name: str, profile: int) -> Any:
        engine = self._engines[name]
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self._trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        if self._is_rtx:
            # Every layer needs the same kernels, so they are compiled once.
            self._kernel_cache = self._kernel_cache or config.create_runtime_cache()
            config.set_runtime_cache(self._kernel_cache)
            if name.startswith("layer_"):
                config.cuda_graph_strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        context = engine.create_execution_context(config)
        self._log.require(context is not None, "create an execution context")
        if profile:
            self._log.require(
                context.set_optimization_profile_async(profile, self.memory.stream_handle), "set a profile"
            )
        context.set_device_memory(self.memory.address(self._scratch), len(self._scratch))
        self._lent += [config, self._kernel_cache]
        return context


class _Engine:
    def __init__(
        self, name: str, engine: Any, contexts: list[Any], trt: Any, memory: TorchMemory, log: Any, lent: list[Any]
    ) -> None:
        self._name = name
        self._contexts = contexts
        self._lent = lent  # Set after the contexts, so that it is released after them.
        self._memory = memory
        self._log = log
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self._dtypes = {name: dtype_names(trt)[engine.get_tensor_dtype(name)] for name in names}
        self._inputs = [name for name in names if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self._outputs = [name for name in names if name not in self._inputs]

    def run(self, **arrays: Array) -> None:
        single_row = len(self._contexts) > _SINGLE_ROW_PROFILE and len(arrays["rows"]) == 1
        context, require = self._contexts[_SINGLE_ROW_PROFILE if single_row else 0], self._log.require
        for name in self._inputs:
            require(context.set_input_shape(name, tuple(arrays[name].shape)), f"give {self._name} its {name}")
        for name in self._outputs:  # TensorRT sees only an address, and would write past a smaller buffer.
            require(tuple(context.get_tensor_shape(name)) == tuple(arrays[name].shape), f"fit {self._name}'s {name}")
        for name, dtype in self._dtypes.items():
            bound = dtype_name(arrays[name]) == dtype and context.set_tensor_address(
                name, self._memory.address(arrays[name])
            )
            require(bound, f"bind {self._name}'s {name} as {dtype}")
        require(context.execute_async_v3(self._memory.stream_handle), f"run {self._name}")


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
