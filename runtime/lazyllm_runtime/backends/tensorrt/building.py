"""Build engines from a bundle's graphs: for the export, and for bundles whose own engines hold attention."""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen

from onnx import ModelProto

from lazyllm_plugins.paging import PAGE_SLOTS
from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.backends.base import working_rows
from lazyllm_runtime.backends.memory import round_up
from lazyllm_runtime.backends.onnxruntime.halves import part_of
from lazyllm_runtime.backends.onnxruntime.nodes import allow_any_capacity
from lazyllm_runtime.backends.paged.backend import ROW_BUCKETS
from lazyllm_runtime.bundle.manifest import HEAD_ROWS, EngineBuild, stored_name
from lazyllm_runtime.errors import LazyLLMError

DECODE_PROFILE = 1
_TYPICAL_DECODE_ROWS = 16


def profiles(name: str, max_context: int, build: EngineBuild) -> list[dict[str, list[int]]]:
    """The least, typical and largest size of each dynamic dimension. A layer's have nothing to do with the context."""
    typical, chunk_rows = min(max_context, 4096), build.chunk_rows
    sizes = {
        "tokens": [working_rows(chunk_rows)] * 3,
        "count": [1, chunk_rows, chunk_rows],
        "predictions": [1, 1, HEAD_ROWS],
        "filled": [1, typical, max_context],
        "candidates": [1, typical, max_context],
        "kept": [1, max(1, typical // 2), max_context],
        "capacity": [1, typical, round_up(max_context, PAGE_SLOTS)],
        **{dimension: [0, chunk_rows, chunk_rows] for dimension in ("in_flight", "leaving", "returning")},
    }
    # TensorRT tunes a profile for its typical shape, so decoding gets its own. TensorRT-RTX tunes for each shape as it
    # meets it.
    if stored_name(name) != name and build.package == "tensorrt":
        return [
            sizes,
            sizes | {"count": [min(rows, chunk_rows) for rows in (1, _TYPICAL_DECODE_ROWS, ROW_BUCKETS[-1])]},
        ]
    return [sizes]


def engine_graph(name: str, read: Callable[[str], ModelProto]) -> ModelProto:
    """`read` gives a stored graph by its name."""
    graph = part_of(read(stored_name(name)), name)
    allow_any_capacity(graph.graph)  # An Aux Cache is as long as its prompt.
    return graph


def build_engines(
    paths: Mapping[str, Path],
    read: Callable[[str], ModelProto],
    weights_folder: Path,
    max_context: int,
    build: EngineBuild,
    report: Callable[[str], None],
    advice: str,
) -> None:
    """`paths` has where each engine goes, by its name. `advice` ends the message of a failure."""
    current, messages = "its first engine", list[str]()
    with scratch_folder() as scratch:
        engines = []
        for name, path in paths.items():
            (graph := scratch / f"{name}.onnx").write_bytes(engine_graph(name, read).SerializeToString())
            sizes = profiles(name, max_context, build)
            engines.append({"name": name, "graph": str(graph), "path": str(path), "profiles": sizes})
        timings = re.sub(r"[^\w.]+", "-", f"{build.package} {build.version} {build.gpu or 'any'}.timings")
        job = {"package": build.package, "timing_cache": timings, "weights": str(weights_folder), "engines": engines}
        (job_path := scratch / "job.json").write_text(json.dumps(job), encoding="utf-8")
        command = [sys.executable, "-P", "-Wignore", str(Path(__file__).with_name("build_worker.py")), str(job_path)]
        environment = _environment(build.package, scratch)
        with Popen(command, stdout=PIPE, stderr=STDOUT, env=environment, text=True, errors="replace") as worker:
            try:
                for line in map(str.strip, worker.stdout or ()):
                    if line in paths:
                        current, messages = line, []
                        report(f"Engine {current}")
                    else:
                        messages.append(line)
            except BaseException:
                worker.kill()
                raise
    if worker.returncode:
        cause = " ".join(messages)[-600:] or f"it ended with status {worker.returncode}"
        raise LazyLLMError(f"{build.package} {build.version} could not build {current}: {cause}; {advice}")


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
