"""Add what was trained to a bundle."""

from dataclasses import replace
from itertools import count
from typing import Any

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import Tensors, addition_bytes, addition_role, weights_digest
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import locked, replace_text, replacing


def as_arrays(trained: Adapters) -> Tensors:
    return {name: tensor.detach().cpu().numpy() for name, tensor in vars(trained).items()}


def store_addition(bundle: Bundle, kind: str, tensors: Tensors, measured: dict[str, Any]) -> None:
    """The file gets a name that is free, so that replacing the manifest is the one step that changes the bundle."""
    with locked(bundle.folder):
        current = Bundle(bundle.folder).manifest
        if weights_digest(current) != weights_digest(bundle.manifest):
            raise LazyLLMError(f"the bundle in {bundle.folder} was replaced during training; run it again")
        paths = (bundle.folder / (addition_role(f"{kind}.{number}" if number else kind)) for number in count())
        path = next(path for path in paths if not path.is_symlink() and not path.exists())
        with replacing(path) as file:
            file.write(addition_bytes(tensors, current))
        files = current.files | {addition_role(kind): describe_file(path)}
        changes: dict[str, Any] = {"files": files, kind: measured}
        replace_text(bundle.folder / MANIFEST_NAME, replace(current, **changes).to_json())
        if (old := current.files.get(addition_role(kind))) and old.name != path.name:
            (bundle.folder / old.name).unlink(missing_ok=True)
