"""A bundle on disk: find its files, and check them against its manifest."""

import os
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from safetensors import SafetensorError

from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.bundle.manifest import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    PALETTE_BITS,
    Manifest,
    StoredFile,
    manifest_from_json,
)
from lazyllm_runtime.bundle.palettes import expand, expanded_name
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import read_json

Stamp = tuple[int, ...]
"""What any write to a file changes."""


def describe_file(path: Path) -> StoredFile:
    return StoredFile(path.name, *_size_and_checksum(path))


def _size_and_checksum(source: Path | int) -> tuple[int, int]:
    crc32 = size = 0
    with open(source, "rb", closefd=isinstance(source, Path)) as file:
        # A descriptor's position may be shared with a forked process.
        while block := file.read(2**18) if isinstance(source, Path) else os.pread(source, 2**18, size):
            crc32 = zlib.crc32(block, crc32)
            size += len(block)
    return size, crc32


def _stamp(source: Path | int) -> Stamp:
    status = os.stat(source)  # noqa: PTH116 - it may be a descriptor
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


class Bundle:
    """A bundle folder whose manifest is valid."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = self._read_manifest()
        self._checked: dict[str, Stamp] = {}

    def path(self, role: str) -> Path:
        if role not in self.manifest.files:
            raise self.damaged(f"{MANIFEST_NAME} does not list {role}")
        path = self.folder / self.manifest.files[role].name
        if not os.path.isfile(path):  # noqa: PTH113 - unlike Path.is_file, it is False for an overlong name
            raise self.damaged(f"{path.name} is missing")
        return path

    @cached_property
    def weights_folder(self) -> Path:
        """It holds all weight files, links followed. ONNX Runtime follows none, and the Hub's cache is all links."""
        roles = [role for role in self.manifest.files if role.endswith(".safetensors")]
        return Path(os.path.commonpath([self.path(role).resolve().parent for role in roles] or [self.folder]))

    @property
    def has_palettes(self) -> bool:
        return self.manifest.precision in PALETTE_BITS

    def weights_location(self, role: str) -> str:
        """Within the folder that `readable_weights` gives."""
        return (
            expanded_name(role)
            if self.has_palettes
            else str(self.path(role).resolve().relative_to(self.weights_folder))
        )

    @contextmanager
    def readable_weights(self, locations: Collection[str]) -> Iterator[Path]:
        """A folder that has these files as the graphs read them. Palettes are expanded into a temporary one."""
        if not self.has_palettes:
            yield self.weights_folder
            return
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(scratch_folder())
            except OSError as error:
                raise LazyLLMError(f"cannot expand the palettes: {error}; set TMPDIR to a disk with room") from None
            for role in self.manifest.files:
                if role.endswith(".safetensors") and expanded_name(role) in locations:
                    self._expand(role, folder / expanded_name(role))
            yield folder

    def _expand(self, role: str, destination: Path) -> None:
        path = self.path(role)
        try:
            expand(path.read_bytes(), destination)
        except (SafetensorError, ValueError) as error:
            raise self.damaged(f"in {path.name}, {error}") from None
        except OSError as error:
            raise LazyLLMError(
                f"cannot expand {path} in {destination.parent}: {error.strerror}; set TMPDIR to a disk with room"
            ) from None

    def damaged(self, cause: str) -> LazyLLMError:
        return LazyLLMError(
            f"the bundle in {self.folder} is damaged: {cause}; copy it again, or rebuild it with lazyllm-export --force"
        )

    def verify_files(self, *suffixes: str) -> None:
        """Check the files of these kinds. A flipped bit in a weight would otherwise load, run and answer wrongly."""
        roles = [role for role in self.manifest.files if role.endswith(suffixes) and role not in self._checked]
        with ThreadPoolExecutor(4) as pool:
            self._checked |= zip(roles, pool.map(self._verify_file, roles), strict=True)

    def verified_bytes(self, role: str) -> bytes:
        path, stored = self.path(role), self.manifest.files[role]
        try:
            with path.open("rb") as file:
                content = file.read(min(stored.size, path.stat().st_size) + 1)
        except OSError as error:
            raise LazyLLMError(f"cannot read {path}: {error.strerror}") from None
        if (len(content), zlib.crc32(content)) != (stored.size, stored.crc32):
            raise self.damaged(f"{stored.name} does not match its checksum")
        return content

    def require_unchanged(self, role: str, descriptor: int | None = None) -> None:
        """Around any read of a verified file, by its path or from a descriptor that was opened earlier."""
        if role not in self._checked:
            return
        stored = self.manifest.files[role]
        source = self.folder / stored.name if descriptor is None else descriptor
        with suppress(OSError):
            if (stamp := _stamp(source)) == self._checked[role]:
                return
            if _size_and_checksum(source) == (stored.size, stored.crc32):  # It was only touched, or copied again.
                self._checked[role] = stamp
                return
        raise LazyLLMError(
            f"{stored.name} in {self.folder} has changed since the bundle was loaded; load it again, and in future "
            "put a new bundle in a folder of its own"
        )

    def require_all_unchanged(self) -> None:
        for role in self._checked:
            self.require_unchanged(role)

    def _verify_file(self, role: str) -> Stamp:
        path, stored = self.path(role), self.manifest.files[role]
        try:
            stamp = size, *_ = _stamp(path)
            if size != stored.size:
                raise self.damaged(f"{stored.name} has {size} bytes, not {stored.size}")
            if describe_file(path) != stored:
                self._on_wrong_checksum(role)
            return stamp
        except OSError as error:
            raise LazyLLMError(f"cannot read {path}: {error.strerror}") from None

    def _on_wrong_checksum(self, role: str) -> None:
        raise self.damaged(f"{self.manifest.files[role].name} does not match its checksum")

    def _read_manifest(self) -> Manifest:
        path = self.folder / MANIFEST_NAME
        try:
            content = read_json(path, MANIFEST_NAME)
        except LazyLLMError as error:
            raise LazyLLMError(
                f"no usable bundle in {self.folder}: {error}; make one with lazyllm-export --model MODEL --out DIR"
            ) from None
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise LazyLLMError(
                f"the bundle in {self.folder} has format_version {version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade lazyllm-trt, or rebuild it with lazyllm-export --force"
            )
        try:
            return manifest_from_json(content)
        except ValueError as error:
            raise self.damaged(str(error)) from None
