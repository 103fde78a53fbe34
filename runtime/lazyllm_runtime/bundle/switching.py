"""Change a bundle's files in one step: new ones move in under free names, and then the manifest is replaced.

A journal lists the files that come and go. So after a kill, the next writer can tell them from the user's own.
Hold the folder's lock around `switch` and `remove_leftovers`.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from lazyllm_plugins.scratch import is_temporary, remove_abandoned
from lazyllm_runtime.bundle.folder import Bundle
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME, Manifest
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import replace_text

_JOURNAL = ".lazyllm-switch.json"


def switch(folder: Path, manifest: Manifest, new: Collection[Path], old: Collection[str]) -> None:
    """`new` are files on the same file system, which keep their names. `old` names those that then go."""
    remove_leftovers(folder)
    journal = {
        "manifest": _stamp(folder / MANIFEST_NAME),
        "new": {path.name: _stamp(path) for path in new},
        "old": {name: _stamp(folder / name) for name in old},
    }
    replace_text(folder / _JOURNAL, json.dumps(journal))
    try:
        for path in new:
            path.rename(folder / path.name)
        replace_text(folder / MANIFEST_NAME, manifest.to_json())
    finally:
        remove_leftovers(folder)


def remove_leftovers(folder: Path) -> None:
    remove_abandoned(folder)
    for path in _unlisted(folder):
        path.unlink()
    (folder / _JOURNAL).unlink(missing_ok=True)


def leftovers(folder: Path) -> set[Path]:
    """What a killed writer may have left."""
    return {*_unlisted(folder), folder / _JOURNAL, *filter(is_temporary, folder.iterdir())}


def _unlisted(folder: Path) -> list[Path]:
    """The journal's files that the manifest does not list, unless somebody has changed them since."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, LazyLLMError):  # Then nothing is proved.
        journal = json.loads((folder / _JOURNAL).read_bytes())
        stamps, listed = journal["new"], set()
        if journal["manifest"] != _stamp(folder / MANIFEST_NAME):
            stamps = journal["old"] | journal["new"]
            listed = {stored.name for stored in Bundle(folder).manifest.files.values()}
        paths = (path for path in folder.iterdir() if path.name not in listed)
        return [path for path in paths if stamps.get(path.name) == _stamp(path) and not path.is_dir()]
    return []


def _stamp(path: Path) -> list[int]:
    """It survives a rename, and no write."""
    try:
        status = path.lstat()
    except OSError:
        return []
    return [status.st_ino, status.st_size, status.st_mtime_ns]
