"""Add what was trained to a bundle."""

import os
from dataclasses import replace
from itertools import count
from typing import Any

from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import Tensors, addition_bytes, addition_role, weights_digest
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.switching import remove_leftovers, switch
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import locked, replacing


def as_arrays(trained: Adapters) -> Tensors:
    return {name: tensor.detach().cpu().numpy() for name, tensor in vars(trained).items()}


def store_addition(bundle: Bundle, kind: str, tensors: Tensors, measured: dict[str, Any]) -> None:
    """The file gets a name that is free, so that replacing the manifest is the one step that changes the bundle."""
    with locked(bundle.folder):
        current = Bundle(bundle.folder).manifest
        if weights_digest(current) != weights_digest(bundle.manifest):
            raise LazyLLMError(f"the bundle in {bundle.folder} was replaced during training; run it again")
        remove_leftovers(bundle.folder)
        names = (addition_role(f"{kind}.{number}" if number else kind) for number in count())
        name = next(name for name in names if not os.path.lexists(bundle.folder / name))
        old = current.files.get(addition_role(kind))
        with scratch_folder(bundle.folder) as scratch:
            with replacing(path := scratch / name) as file:
                file.write(addition_bytes(tensors, current))
            files = current.files | {addition_role(kind): describe_file(path)}
            changes: dict[str, Any] = {"files": files, kind: measured}
            switch(bundle.folder, replace(current, **changes), [path], [old.name] if old else [])
