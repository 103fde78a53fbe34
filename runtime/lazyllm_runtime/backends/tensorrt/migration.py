"""Earlier releases built one engine a layer, with attention and a whole context's cache inside it.

Such a bundle also has its graphs and weights. So today's engines are built from those as it first loads, and are kept
in the user's cache. The bundle itself is never changed: it may be read-only, or serve that release too.
"""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

from lazyllm_plugins.cache import resumable_folder
from lazyllm_plugins.scratch import locked, scratch_folder
from lazyllm_runtime.backends.onnxruntime.sessions import read_graph
from lazyllm_runtime.backends.tensorrt.building import build_engines
from lazyllm_runtime.backends.tensorrt.support import REBUILD
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.manifest import EngineBuild, Manifest, engine_names, half_names
from lazyllm_runtime.version import __version__

logger = logging.getLogger("lazyllm_runtime")

_SOURCES = ".onnx", ".safetensors"


def needs_new_engines(manifest: Manifest) -> bool:
    return f"{half_names(0)[0]}.engine" not in manifest.files


@contextmanager
def rebuilt_engines(bundle: Bundle, build: EngineBuild) -> Iterator[dict[str, Path]]:
    """By name. Where no cache can be written, they are built for this load alone."""
    manifest = bundle.manifest
    bundle.verify_files(*_SOURCES)
    sources = {role: (file.size, file.crc32) for role, file in manifest.files.items() if role.endswith(_SOURCES)}
    digest = hashlib.sha256(repr((sources, build, __version__)).encode()).hexdigest()
    with ExitStack() as stack:
        try:
            folder = resumable_folder("engines", digest)
            stack.enter_context(locked(folder))  # Replicas that start together build them once.
        except OSError:
            folder = stack.enter_context(scratch_folder())
        paths = {name: folder / f"{name}.engine" for name in engine_names(manifest.shape.layers, bool(manifest.vision))}
        if not _are_whole(paths, record := folder / "engines.json"):
            logger.warning(
                "the engines in %s take one sequence a call, so new ones are being built from its graphs, in %s",
                *(bundle.folder, folder),
            )
            locations = [bundle.weights_location(role) for role in sources if role.endswith(".safetensors")]
            with bundle.readable_weights(locations) as weights:
                read, context = partial(read_graph, bundle), manifest.shape.max_context
                build_engines(paths, read, weights, context, build, logger.info, REBUILD)
            bundle.require_all_unchanged()
            record.write_text(_checksums(paths), encoding="utf-8")
        yield paths


def _are_whole(paths: dict[str, Path], record: Path) -> bool:
    with suppress(OSError):
        return record.read_bytes() == _checksums(paths).encode()
    return False


def _checksums(paths: dict[str, Path]) -> str:
    return json.dumps([asdict(describe_file(path)) for path in paths.values()])
