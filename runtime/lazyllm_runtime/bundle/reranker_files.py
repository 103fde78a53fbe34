"""Read a bundle's reranker, and add, replace or remove it. See docs/formats.md."""

import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lazyllm_runtime.bundle.folder import Bundle
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME, RERANKER_ROLES, StoredFile, StoredReranker
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.writing import locked, replace_text, replacing

_SUFFIXES = ".onnx", ".json"


@dataclass(frozen=True)
class RerankerFiles:
    record: StoredReranker
    graph: bytes
    tokenizer: bytes


def read_reranker(bundle: Bundle) -> RerankerFiles | None:
    """Into memory, so that nothing which later happens to the folder can reach it."""
    record = bundle.manifest.reranker
    return record and RerankerFiles(record, *map(bundle.verified_bytes, RERANKER_ROLES))


def store_reranker(folder: Path, reranker: RerankerFiles | None) -> None:
    """None removes it. Files are named by their checksum, so replacing the manifest is the one step that counts."""
    with locked(folder):
        current = Bundle(folder).manifest
        files = {role: file for role, file in current.files.items() if role not in RERANKER_ROLES}
        try:
            if reranker:
                contents = zip(RERANKER_ROLES, (reranker.graph, reranker.tokenizer), _SUFFIXES, strict=True)
                files |= {role: _write(folder, content, suffix) for role, content, suffix in contents}
            changed = replace(
                current, files=files, reranker=reranker and reranker.record, reranker_declined=not reranker
            )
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
            if path.suffix in _SUFFIXES and path.name not in listed:
                path.unlink()
