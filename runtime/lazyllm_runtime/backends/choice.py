"""Choose and open a back end. Those that need torch are imported only when asked for."""

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError, needing_extra, require_integer

_BACKENDS = ("onnxruntime", "tensorrt", "torch")
MAX_THREADS = 256


def choose_backend(manifest: Manifest, backend: str | None, device: str | None) -> tuple[str, str]:
    """Fills in the defaults."""
    if backend is None:
        backend = "onnxruntime" if device == "cpu" else manifest.target
        if (manifest.target, manifest.dtype) == ("torch", "bfloat16"):
            backend = "torch"
    if backend not in _BACKENDS:
        raise LazyLLMError(f"backend must be one of {', '.join(_BACKENDS)}, not {backend!r}")
    on_gpu = backend == "tensorrt" or backend == manifest.target == "torch"
    return backend, ("cuda" if on_gpu else "cpu") if device is None else str(device)


def open_backend(
    bundle: Bundle, backend: str | None, device: str | None, threads: int | None, as_stored: bool = False
) -> Backend:
    """With `as_stored`, what each layer outputs is what the checkpoint's layer does, at some cost in speed."""
    opened = _open(bundle, backend, device, threads, as_stored)
    bundle.require_all_unchanged()
    return opened


def _open(bundle: Bundle, backend: str | None, device: str | None, threads: int | None, as_stored: bool) -> Backend:
    if threads is not None:
        threads = require_integer("threads", threads, 1, MAX_THREADS)
    backend, device = choose_backend(bundle.manifest, backend, device)
    if backend == "torch":
        with needing_extra("torch"):
            from lazyllm_runtime.backends.torch.backend import TorchBackend
            from lazyllm_runtime.backends.torch.memory import require_device
        return TorchBackend(bundle, require_device(device), threads)
    if backend == "onnxruntime" and device == "cpu":
        from lazyllm_runtime.backends.onnxruntime.joined import JoinedBackend
        from lazyllm_runtime.backends.onnxruntime.paged import EngineGraphsBackend
        from lazyllm_runtime.backends.onnxruntime.stored import OnnxRuntimeBackend

        if bundle.manifest.target == "tensorrt":
            return EngineGraphsBackend(bundle, threads)
        return (OnnxRuntimeBackend if as_stored else JoinedBackend)(bundle, threads)
    if device.partition(":")[0] != "cuda":
        raise LazyLLMError(f"the {backend} back end does not run on the device {device!r}; name a GPU as 'cuda:N'")
    with needing_extra("cuda"):
        if backend == "onnxruntime":
            from lazyllm_runtime.backends.onnxruntime.cuda import OnnxRuntimeCudaBackend as CudaBackend
        else:
            from lazyllm_runtime.backends.tensorrt.backend import TensorRtBackend as CudaBackend  # type: ignore[assignment]
    return CudaBackend(bundle, device)
