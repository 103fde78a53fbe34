"""Read a bundle's reranker, and add, replace or remove it. See docs/architecture.md."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lazyllm_runtime.bundle.folder import Bundle
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME, RERANKER_ROLES, Manifest, StoredFile, StoredReranker
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import locked, replace_text, replacing

_SUFFIXES = dict(zip(RERANKER_ROLES, (".onnx", ".json"), strict=True))


@dataclass(frozen=True)
class RerankerFiles:
    record: StoredReranker
    graph: bytes
    tokenizer: bytes

    @property
    def by_role(self) -> dict[str, bytes]:
        return dict(zip(RERANKER_ROLES, (self.graph, self.tokenizer), strict=True))


class BundleWithReranker(Bundle):
    """A bundle as it will be with this reranker, or with none, so that it can be tried before anything is written."""

    def __init__(self, bundle: Bundle, reranker: RerankerFiles | None, is_default: bool = False) -> None:
        super().__init__(bundle.folder)
        self.reranker, self.is_default = reranker, is_default
        self.manifest = replace(bundle.manifest, reranker=reranker.record if reranker else None)

    def verified_bytes(self, role: str) -> bytes:
        return self.reranker.by_role[role] if self.reranker and role in RERANKER_ROLES else super().verified_bytes(role)


def read_reranker(bundle: Bundle) -> RerankerFiles | None:
    """Into memory, so that nothing which later happens to the folder can reach it."""
    record = bundle.manifest.reranker
    return RerankerFiles(record, *map(bundle.verified_bytes, RERANKER_ROLES)) if record else None


def store_reranker(folder: Path, reranker: RerankerFiles | None) -> None:
    """None removes it."""
    with locked(folder):
        write_with_reranker(folder, Bundle(folder).manifest, reranker)


def write_with_reranker(folder: Path, manifest: Manifest, reranker: RerankerFiles | None) -> None:
    """The caller holds the folder's lock. Files are named by their checksum, so only the manifest's rename counts."""
    files = manifest.files_without_reranker
    try:
        for role, content in reranker.by_role.items() if reranker else ():
            files[role] = _write(folder, content, _SUFFIXES[role])
        record = reranker.record if reranker else None
        changed = replace(manifest, files=files, reranker=record, reranker_declined=not reranker)
        replace_text(folder / MANIFEST_NAME, changed.to_json())
    finally:
        _remove_unlisted(folder)


def _write(folder: Path, content: bytes, suffix: str) -> StoredFile:
    crc32 = zlib.crc32(content)
    with replacing(path := folder / f"reranker-{crc32:08x}{suffix}") as file:
        file.write(content)
    return StoredFile(path.name, len(content), crc32)


def _remove_unlisted(folder: Path) -> None:
    """The reranker that was replaced, and what a writer that failed or was killed has left."""
    with suppress(OSError, LazyLLMError):
        listed = {file.name for file in Bundle(folder).manifest.files.values()}
        for path in folder.glob(f"reranker-{'[0-9a-f]' * 8}.*"):
            if path.suffix in _SUFFIXES.values() and path.name not in listed:
                path.unlink()
