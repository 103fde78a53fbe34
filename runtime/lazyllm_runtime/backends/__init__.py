"""Choose and open a back end."""

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.onnx_runtime import OnnxRuntimeBackend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError, require_integer


def open_backend(bundle: Bundle, backend: str | None, device: str | None, threads: int | None) -> Backend:
    if backend not in (None, "onnxruntime"):
        raise LazyLLMError(f"the back end {backend!r} is not available; this release has 'onnxruntime'")
    if device not in (None, "cpu"):
        raise LazyLLMError(f"the device {device!r} is not available; this release runs on 'cpu'")
    return OnnxRuntimeBackend(bundle, None if threads is None else require_integer("threads", threads, 1, 256))
