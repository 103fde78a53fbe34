"""The files of what `lazyllm-train` adds to a bundle. See docs/architecture.md."""

import hashlib
import json
import reprlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from lazyllm_runtime.bundle.folder import Bundle
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.errors import LazyLLMError

STREAMS, REGISTERS = "streams", "registers"

Tensors = dict[str, NDArray[np.float32]]


def addition_role(kind: str) -> str:
    """Its suffix keeps it out of the model's own weights, whose digest a document cache holds."""
    return f"{kind}.weights"


def weights_digest(manifest: Manifest) -> str:
    files = sorted(
        (role, each.size, each.crc32) for role, each in manifest.files.items() if role.endswith(".safetensors")
    )
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]


def addition_bytes(tensors: Mapping[str, NDArray[np.float32]], manifest: Manifest) -> bytes:
    return save(dict(tensors), {"source": manifest.source, "model": weights_digest(manifest)})


def read_addition(bundle: Bundle, kind: str) -> Tensors:
    path = bundle.path(role := addition_role(kind))
    try:
        file = safe_open(path, "numpy")
        origin, tensors = file.metadata() or {}, {name: file.get_tensor(name) for name in ("vectors", "down", "up")}
    except (SafetensorError, OSError, TypeError) as error:
        raise bundle.damaged(f"{path.name} does not load ({error})") from None
    if origin.get("model") != weights_digest(bundle.manifest):
        raise LazyLLMError(
            f"the {kind} in {path} were trained for another model ({reprlib.repr(origin.get('source'))}), or for this "
            f"one in another precision; run: lazyllm-train {kind} {bundle.folder}"
        )
    bundle.verify_files(role)
    return tensors
