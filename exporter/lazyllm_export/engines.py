"""Choose a TensorRT package, and build a bundle's graphs into engines."""

from collections.abc import Callable
from importlib.util import find_spec

import onnx
import torch

from lazyllm_export.staging import Staging
from lazyllm_runtime.backends.tensorrt import building
from lazyllm_runtime.backends.tensorrt.support import build_here, import_tensorrt, rtx_runs_on
from lazyllm_runtime.bundle.manifest import EngineBuild, ModelShape
from lazyllm_runtime.errors import LazyLLMError

_CHUNK_ROWS = 2048


def runnable_package() -> str | None:
    """The installed TensorRT that this machine's GPU can run, if any."""
    if not torch.cuda.is_available():
        return None
    if find_spec("tensorrt"):
        return "tensorrt"
    if find_spec("tensorrt_rtx") and rtx_runs_on(import_tensorrt("tensorrt_rtx"), torch.device("cuda")):
        return "tensorrt_rtx"
    return None


def plan_build(max_context: int) -> EngineBuild:
    package = runnable_package() or "tensorrt_rtx"  # Only that one builds without a GPU.
    if not find_spec(package):
        raise LazyLLMError(
            "--target tensorrt needs an NVIDIA GPU with the 'tensorrt' extra, or the 'tensorrt-rtx' extra, which "
            'builds without a GPU: run pip install ".[tensorrt-rtx]" in a checkout of lazyllm-trt'
        )
    return build_here(import_tensorrt(package), package, torch.device("cuda"), min(_CHUNK_ROWS, max_context))


def build_engines(
    staging: Staging,
    names: list[str],
    shape: ModelShape,
    build: EngineBuild,
    report: Callable[[str], None],
    quantize: str | None,
) -> None:
    def read(name: str) -> onnx.ModelProto:
        return onnx.load_from_string(staging.path(f"{name}.onnx").read_bytes())

    advice = "try --target torch or onnxruntime"
    if quantize:
        advice = f"it may not support --quantize {quantize}; export without it, or {advice}"
    paths, folder = {name: staging.path(f"{name}.engine") for name in names}, staging.path("head.onnx").parent
    building.build_engines(paths, read, folder, shape.max_context, build, report, advice)
