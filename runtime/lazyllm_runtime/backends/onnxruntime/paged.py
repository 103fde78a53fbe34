"""A TensorRT bundle on the CPU: ONNX Runtime runs the graphs that its engines were built from."""

from lazyllm_runtime.backends.base import Graph, Tuning
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.onnxruntime.sessions import open_on_cpu, prepare_cpu
from lazyllm_runtime.backends.paged.halves import HalvesBackend
from lazyllm_runtime.backends.paged.prefill import PrefillAttention
from lazyllm_runtime.backends.paged.tiles import TiledAttention
from lazyllm_runtime.bundle import Bundle


class EngineGraphsBackend(HalvesBackend):
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        prepare_cpu(bundle)
        self._bundle, self._threads, memory, tuning = bundle, threads, Memory(), Tuning()
        prefill = PrefillAttention(memory, tuning.mask_size)
        super().__init__(bundle.manifest, memory, tuning, TiledAttention(memory), prefill)

    def _open(self, name: str) -> Graph:
        return open_on_cpu(self._bundle, name, self._threads)
