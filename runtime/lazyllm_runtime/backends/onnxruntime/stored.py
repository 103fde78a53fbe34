"""ONNX Runtime on the CPU with a session for each graph, for lazyllm-diff."""

from lazyllm_runtime.backends.base import Graph, Tuning
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.onnxruntime.sessions import open_on_cpu, prepare_cpu
from lazyllm_runtime.backends.stored_graphs import StoredGraphsBackend
from lazyllm_runtime.bundle import Bundle


class OnnxRuntimeBackend(StoredGraphsBackend):
    def __init__(self, bundle: Bundle, threads: int | None) -> None:
        prepare_cpu(bundle)
        self._bundle, self._threads = bundle, threads
        super().__init__(bundle.manifest, Memory(), Tuning())

    def _open(self, name: str) -> Graph:
        return open_on_cpu(self._bundle, name, self._threads)
