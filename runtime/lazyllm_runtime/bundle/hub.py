"""Find a bundle's folder, here or on the Hugging Face Hub."""

import os
import re
import shlex
from pathlib import Path

from lazyllm_runtime.aliases import ALIASES
from lazyllm_runtime.bundle.folder import Bundle
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME
from lazyllm_runtime.errors import LazyLLMError, require_path

_HUB_ID = re.compile(r"(\w[\w.-]{0,95})/\w[\w.-]{0,95}", re.ASCII)
_CHECKPOINT_FILES = ["config.json", "adapter_config.json"]


def find_bundle(path: str | os.PathLike[str], manifest_only: bool = False) -> Path:
    """`owner/name` is looked up on the Hub only if nothing here is named `owner`, so a mistyped path stays private."""
    name = require_path("the bundle folder", path)
    on_hub = (found := _HUB_ID.fullmatch(name)) is not None and not os.path.lexists(found[1])
    folder = _download(name, None, [MANIFEST_NAME, *_CHECKPOINT_FILES]) if on_hub else Path(name)
    refuse_checkpoint(name, folder)
    if on_hub and not os.path.lexists(folder / MANIFEST_NAME):
        raise LazyLLMError(f"no usable bundle in {name} on the Hub: it has no {MANIFEST_NAME}")
    if on_hub and not manifest_only:  # The cache names a snapshot by its commit.
        _download(name, folder.name, [file.name for file in Bundle(folder).manifest.files.values()])
    return folder


def refuse_checkpoint(name: str, folder: Path) -> None:
    if os.path.lexists(folder / MANIFEST_NAME):
        return
    has_config = any(os.path.lexists(folder / each) for each in _CHECKPOINT_FILES)
    if name.lower() in ALIASES or (has_config and not any(folder.glob("layer_*.onnx"))):
        command = f"lazyllm-export --model {shlex.quote(name)} --out engines/"
        raise LazyLLMError(f"{name} is a checkpoint, not a bundle; make one with: {command}")


def _download(hub_id: str, commit: str | None, names: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # A folder needs none of its import time.

    try:
        return Path(snapshot_download(hub_id, revision=commit, allow_patterns=names))
    except Exception as error:  # The Hub's client lets its HTTP library's errors through.
        cause = str(error).strip().partition("\n")[0]
        raise LazyLLMError(
            f"no usable bundle in {hub_id}: it is not a folder, and the Hub did not give it ({cause}); check the "
            f"spelling and `hf auth login`, or for a checkpoint run: lazyllm-export --model {hub_id} --out engines/"
        ) from None
