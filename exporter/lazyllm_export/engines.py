"""Choose a TensorRT package, and build a bundle's graphs into engines."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

import torch

from lazyllm_export.engine_worker import NOT_FUSED
from lazyllm_export.staging import Staging
from lazyllm_plugins.operations import MAX_WINDOW
from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.backends.base import working_rows
from lazyllm_runtime.backends.tensorrt.support import describe_gpu, import_tensorrt, rtx_runs_on
from lazyllm_runtime.bundle.manifest import HEAD_ROWS, EngineBuild, ModelShape
from lazyllm_runtime.errors import LazyLLMError

logger = logging.getLogger("lazyllm_export")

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
    gpu = describe_gpu(torch.device("cuda")) if package == "tensorrt" else None
    return EngineBuild(package, import_tensorrt(package).__version__, gpu, min(_CHUNK_ROWS, max_context))


def profiles(name: str, shape: ModelShape, build: EngineBuild) -> list[dict[str, list[int]]]:
    """The least, typical and largest size of each dynamic dimension."""
    context, chunk_rows = shape.max_context, build.chunk_rows
    typical = min(context, 4096)
    sizes = {
        "tokens": [working_rows(chunk_rows)] * 3,
        "count": [1, chunk_rows, chunk_rows],
        "filled": [1, typical, context],
        "window": [1, 1, min(MAX_WINDOW, chunk_rows)],
        "predictions": [1, 1, HEAD_ROWS],
        "candidates": [1, typical, context],
        "kept": [1, max(1, typical // 2), context],
        "switch": [1, 1, 2],
        **{dimension: [0, chunk_rows, chunk_rows] for dimension in ("in_flight", "leaving", "returning")},
    }
    # TensorRT tunes a profile for its typical shape, so decoding gets its own. TensorRT-RTX tunes for each shape as it
    # meets it, and would store most of the weights again for a second profile.
    if name.startswith("layer_") and build.package == "tensorrt":
        # A constant count of 1 would store most weights twice too, and lose the fused attention.
        return [sizes, sizes | {"count": [1, 1, min(2, chunk_rows)], "switch": [2, 2, 2]}]
    return [sizes]


def build_engines(
    staging: Staging,
    names: list[str],
    shape: ModelShape,
    build: EngineBuild,
    report: Callable[[str], None],
    quantize: str | None,
) -> None:
    job = {
        "package": build.package,
        "timing_cache": re.sub(r"[^\w.]+", "-", f"{build.package} {build.version} {build.gpu or 'any'}.timings"),
        "engines": [
            {
                "name": name,
                "graph": str(staging.path(f"{name}.onnx")),
                "path": str(staging.path(f"{name}.engine")),
                "profiles": profiles(name, shape, build),
            }
            for name in names
        ],
    }
    command = [sys.executable, "-P", "-Wignore", str(Path(__file__).with_name("engine_worker.py"))]
    current = "its first engine"
    messages: list[str] = []
    unfused = []
    with scratch_folder() as scratch:
        (job_path := scratch / "job.json").write_text(json.dumps(job), encoding="utf-8")
        environment = _environment(build.package, scratch)
        command.append(str(job_path))
        with Popen(command, stdout=PIPE, stderr=STDOUT, env=environment, text=True, errors="replace") as worker:
            try:
                for line in map(str.strip, worker.stdout or ()):
                    if line in names:
                        current, messages = line, []
                        report(f"Engine {current}")
                    elif line == NOT_FUSED:
                        unfused.append(current)
                    else:
                        messages.append(line)
            except BaseException:
                worker.kill()
                raise
    if worker.returncode:
        cause = " ".join(messages)[-600:] or f"it ended with status {worker.returncode}"
        advice = "try a smaller --max-context, or --target onnxruntime"
        if quantize:
            advice = f"it may not support --quantize {quantize}; export without it, or {advice}"
        raise LazyLLMError(f"{build.package} {build.version} could not build {current}: {cause}; {advice}")
    if unfused:
        logger.warning(
            "%s in %d of the layers, so they are slower and take scratch memory of heads x rows x context; %s %s fuses "
            "it only in float16 and bfloat16, and for some shapes",
            *(NOT_FUSED, len(unfused), build.package, build.version),
        )


def _environment(package: str, links: Path) -> dict[str, str]:
    """For a plugin node the parser opens the library by its unversioned name, which the wheels lack, and aborts."""
    libraries = find_spec(f"{package}_libs")
    if libraries and libraries.origin:
        for library in Path(libraries.origin).parent.glob("*.so.*"):
            link = links / f"{library.name.partition('.so.')[0]}.so"
            if not link.exists():
                link.symlink_to(library)
    search_path = os.pathsep.join(filter(None, [str(links), os.environ.get("LD_LIBRARY_PATH")]))
    return os.environ | {"LD_LIBRARY_PATH": search_path}
