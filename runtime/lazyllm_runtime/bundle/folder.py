"""A bundle on disk: find its files, and check them against its manifest."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from lazyllm_runtime.bundle.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest, StoredFile, manifest_from_json
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.text.files import read_json


def describe_file(path: Path) -> StoredFile:
    crc32 = size = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            crc32 = zlib.crc32(block, crc32)
            size += len(block)
    return StoredFile(path.name, size, crc32)


class Bundle:
    """A bundle folder whose manifest is valid."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = self._read_manifest()
        self._checked: set[str] = set()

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

    def damaged(self, cause: str) -> LazyLLMError:
        return LazyLLMError(
            f"the bundle in {self.folder} is damaged: {cause}; copy it again, or rebuild it with lazyllm-export --force"
        )

    def verify_files(self, *suffixes: str) -> None:
        """Check the files of these kinds. A flipped bit in a weight would otherwise load, run and answer wrongly."""
        roles = [role for role in self.manifest.files if role.endswith(suffixes) and role not in self._checked]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._verify_file, roles))
        self._checked.update(roles)

    def _verify_file(self, role: str) -> None:
        path, stored = self.path(role), self.manifest.files[role]
        try:
            if (size := path.stat().st_size) != stored.size:
                raise self.damaged(f"{stored.name} has {size} bytes, not {stored.size}")
            if describe_file(path) != stored:
                self._on_wrong_checksum(role)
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
