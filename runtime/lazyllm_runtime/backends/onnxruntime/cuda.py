"""ONNX Runtime's CUDA provider for the halves of each layer, and our kernels for the rest, on one stream."""

from functools import cache, partial

import numpy as np
import onnxruntime as ort

from lazyllm_runtime.backends.base import GPU_TUNING, Graph
from lazyllm_runtime.backends.memory import Array, dtype_name
from lazyllm_runtime.backends.onnxruntime.sessions import explaining_run_errors, open_session, require_runnable
from lazyllm_runtime.backends.paged.halves import HalvesBackend
from lazyllm_runtime.backends.torch.attention import FusedPrefill
from lazyllm_runtime.backends.torch.kernels import decode_attention, kernels_if_any
from lazyllm_runtime.backends.torch.memory import TorchMemory, require_device
from lazyllm_runtime.backends.torch.selection import selection_graphs
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError

_PROVIDER = "CUDAExecutionProvider"
_INSTALL = 'pip install "onnxruntime-gpu[cuda,cudnn]", or use --backend torch'


class OnnxRuntimeCudaBackend(HalvesBackend):
    memory: TorchMemory

    def __init__(self, bundle: Bundle, device_name: str) -> None:
        if _PROVIDER not in ort.get_available_providers():
            raise LazyLLMError(
                "this ONNX Runtime has no CUDA provider; the two packages overwrite each other, so run "
                f"pip uninstall onnxruntime onnxruntime-gpu, then {_INSTALL}"
            )
        require_runnable(bundle)
        self.memory = memory = TorchMemory(require_device(device_name))
        self._bundle, launcher = bundle, kernels_if_any(memory, bundle.manifest.dtype)
        self._selection = selection_graphs(memory, launcher)
        self._run_options = ort.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        decode, prefill = (
            decode_attention(bundle.manifest, memory, launcher),
            FusedPrefill(memory, GPU_TUNING.mask_size),
        )
        super().__init__(bundle.manifest, memory, GPU_TUNING, decode, prefill)

    def _open(self, name: str) -> Graph:
        if name in self._selection:
            return self._selection[name]
        index = self.memory.device.index
        _register_shared_arena(index)
        settings = {"device_id": str(index), "user_compute_stream": str(self.memory.stream_handle)}
        settings["use_tf32"] = "0"  # Rotary angles are a float32 MatMul, and TF32 counts positions only up to 2,048.
        session = open_session(self._bundle, name, 1, (_PROVIDER, settings))
        if _PROVIDER not in session.get_providers():
            raise LazyLLMError(
                "ONNX Runtime could not start its CUDA provider and would run on the CPU; install the CUDA and cuDNN "
                f"libraries it needs with {_INSTALL}"
            )
        return partial(self._run_session, name, session, session.io_binding())

    def _run_session(self, graph: str, session: ort.InferenceSession, binding: ort.IOBinding, **arrays: Array) -> None:
        device = self.memory.device
        with explaining_run_errors(graph):
            # Always bound anew: an input that must change device is copied when it is bound, not when it is run.
            for values, bind in (
                (session.get_inputs(), binding.bind_input),
                (session.get_outputs(), binding.bind_output),
            ):
                for value in values:
                    array = arrays[value.name]
                    layout = np.dtype(dtype_name(array)), tuple(array.shape), self.memory.address(array)
                    bind(value.name, device.type, device.index or 0, *layout)
            session.run_with_iobinding(binding, self._run_options)


@cache
def _register_shared_arena(device_index: int) -> None:
    """One arena for all layers' activations."""
    ort.preload_dlls()
    memory = ort.OrtMemoryInfo("Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, device_index, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator_v2(_PROVIDER, memory, {"device_id": str(device_index)}, ort.OrtArenaCfg({}))
    except Exception as error:  # ONNX Runtime's errors share no narrower base.
        raise LazyLLMError(
            f"ONNX Runtime could not start its CUDA provider ({error}); install the libraries it needs with {_INSTALL}"
        ) from error
