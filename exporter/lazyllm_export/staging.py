"""Make a bundle appear whole or not at all, and never touch a file that is not ours.

Files are written to a hidden folder. A new destination is that folder, renamed. An existing one is switched from the
old bundle to the new.
"""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import filelock

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.manifest import FORMAT_NAME, MANIFEST_NAME, Manifest, StoredFile
from lazyllm_runtime.bundle.switching import leftovers, remove_leftovers, switch
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import locked

logger = logging.getLogger("lazyllm_export")

_EDITABLE_ROLES = ("tokenizer.json", "chat_template.jinja")
_WORK_FOLDER = ".lazyllm-partial"
_MANIFEST_MARK = FORMAT_NAME.encode()


def check_destination(out: Path, force: bool) -> None:
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise LazyLLMError(f"{out} is not a folder, and --out needs one")
    if not force and set(out.iterdir()) - leftovers(out) - {out / _WORK_FOLDER}:
        raise LazyLLMError(f"{out} is not empty; --force replaces a bundle there and keeps every other file")
    _files_of_old_bundle(out)


class Staging:
    def __init__(self, out: Path, folder: Path, force: bool) -> None:
        self._force = force
        self._out = out
        self._folder = folder
        self._paths: dict[str, Path] = {}

    def path(self, role: str) -> Path:
        """Where to write the file `role`, under the name that it will have in the bundle."""
        if role not in self._paths:
            stem, _, suffix = role.rpartition(".")
            names = (f"{stem}.{number}.{suffix}" if number else role for number in count())
            self._paths[role] = self._folder / next(name for name in names if not os.path.lexists(self._out / name))
        return self._paths[role]

    def files(self) -> dict[str, StoredFile]:
        return {role: describe_file(path) for role, path in self._paths.items()}

    def publish(self, manifest: Manifest) -> None:
        (self._folder / MANIFEST_NAME).write_text(manifest.to_json(), encoding="utf-8")
        for path in self._folder.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())  # Or a power cut could leave a manifest without its files.
        if not self._out.exists():
            self._folder.rename(self._out)
            return
        with locked(self._out):
            check_destination(self._out, self._force)
            self._switch(manifest)

    def _switch(self, manifest: Manifest) -> None:
        if taken := [path.name for path in self._paths.values() if os.path.lexists(self._out / path.name)]:
            raise LazyLLMError(f"{self._out / taken[0]} appeared during the export, and is kept; export again")
        old = _files_of_old_bundle(self._out)
        unwanted = {file.name for role, file in old.items() if not _edited(self._out, role, file)} - {MANIFEST_NAME}
        switch(self._out, manifest, self._paths.values(), unwanted)


@contextmanager
def staged(out: Path, force: bool) -> Iterator[Staging]:
    # Inside an existing destination, which may be a mount point: a rename cannot cross file systems.
    beside = out.parent / f".{out.name}{_WORK_FOLDER}"
    if out.exists() and beside.exists():
        with _work_folder(beside, out):
            pass  # Removes what a killed export left before `out` was made.
    with _work_folder(out / _WORK_FOLDER if out.exists() else beside, out) as folder:
        check_destination(out, force)  # Again: another export may have finished during the download.
        if out.exists():
            with locked(out):
                remove_leftovers(out)
        yield Staging(out, folder, force)


@contextmanager
def _work_folder(work: Path, out: Path) -> Iterator[Path]:
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / "lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise LazyLLMError(f"another export is writing to {out}") from None
    try:
        with suppress(FileNotFoundError):
            shutil.rmtree(work / "bundle")  # left by an export that was killed
        (work / "bundle").mkdir()
        yield work / "bundle"
    finally:
        shutil.rmtree(work, ignore_errors=True)
        lock.release()


def _edited(out: Path, role: str, stored: StoredFile) -> bool:
    path = out / stored.name
    if role not in _EDITABLE_ROLES or not path.is_file() or describe_file(path) == stored:
        return False
    logger.warning("%s was edited, so it is kept; the new bundle does not use it", path)
    return True


def _files_of_old_bundle(out: Path) -> dict[str, StoredFile]:
    path = out / MANIFEST_NAME
    if not os.path.lexists(path):
        return {}
    try:
        return Bundle(out).manifest.files
    except LazyLLMError:
        # Ours but unreadable: replace it, and leave its files, which nothing now proves to be ours.
        if path.is_file() and _MANIFEST_MARK in path.read_bytes()[:200]:
            return {}
        raise LazyLLMError(
            f"{path} is not a lazyllm-trt manifest and will not be replaced; move it, or choose another --out"
        ) from None
