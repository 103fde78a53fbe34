"""Whether this machine can run a bundle's engines. It is checked first, because TensorRT aborts on some faults."""

import importlib
from typing import Any

import torch

from lazyllm_runtime.bundle.manifest import EngineBuild
from lazyllm_runtime.errors import LazyLLMError, needing_extra

REBUILD = "rebuild it here with lazyllm-export --target tensorrt --force"


def import_tensorrt(package: str) -> Any:
    with needing_extra(package.replace("_", "-")):
        return importlib.import_module(package)


def describe_gpu(device: torch.device) -> str:
    return f"{torch.cuda.get_device_name(device)} (sm_{_architecture(device)})"


def rtx_runs_on(trt: Any, device: torch.device) -> bool:
    """A default TensorRT-RTX build covers the architectures that the package names, from Ampere on."""
    architecture = _architecture(device)
    return architecture >= 80 and hasattr(trt.ComputeCapability, f"SM{architecture}")


def build_here(trt: Any, package: str, device: torch.device, chunk_rows: int) -> EngineBuild:
    return EngineBuild(package, trt.__version__, describe_gpu(device) if package == "tensorrt" else None, chunk_rows)


def require_same_version(trt: Any, build: EngineBuild) -> None:
    if trt.__version__ != build.version:
        raise LazyLLMError(
            f"this bundle's engines were built by {build.package} {build.version}, but {trt.__version__} is installed; "
            f"install that version, or {REBUILD}"
        )


def require_same_gpu(trt: Any, build: EngineBuild, device: torch.device) -> None:
    found = describe_gpu(device)
    if build.gpu is None and not rtx_runs_on(trt, device):
        raise LazyLLMError(f"{build.package} does not run on {found}; install the 'tensorrt' extra, and {REBUILD}")
    if build.gpu not in (None, found):
        raise LazyLLMError(f"this bundle's engines were built for {build.gpu}, but this GPU is {found}; {REBUILD}")


def _architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor
