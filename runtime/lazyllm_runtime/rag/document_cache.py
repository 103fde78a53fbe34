"""Documents' keys and values, stored as safetensors. See docs/architecture.md."""

import hashlib
import json
import logging
import math
import os
import reprlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.bundle.tensor_files import lay_out
from lazyllm_runtime.cache.prefixes import CachedPrefix
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.rag.documents import DOCUMENT_END, Documents, Layout
from lazyllm_runtime.rag.superposition import DEFAULT_PREAMBLE
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_runtime.writing import replacing

logger = logging.getLogger("lazyllm_runtime")

FORMAT_NAME = "lazyllm-trt document cache"
FORMAT_VERSION = 1
_REMEDY = "make it again with cache_documents, or with lazyllm-answer --write-cache"


class NotStoredError(LazyLLMError):
    """The cache is sound, but was made from other text."""


def stored_preamble(path: Path) -> str:
    with _reading(path):
        path.open("rb").close()  # safetensors names the wrong cause for a folder.
        return str((safe_open(path, "numpy").metadata() or {}).get("preamble", DEFAULT_PREAMBLE))


def write_cache(
    path: Path,
    manifest: Manifest,
    encoder: PromptEncoder,
    preamble: str,
    texts: Sequence[str],
    documents: Documents,
) -> None:
    """One document is in memory at a time."""
    _require_replaceable(path)
    indices = {_text_digest(text): index for index, text in enumerate(texts)}
    lengths = {"opening": len(documents.layout.opening)} | {name: documents.lengths[i] for name, i in indices.items()}
    dtype = _stored_dtype(manifest)
    shapes = {name: (_prefix_shape(manifest, length), dtype.name) for name, length in lengths.items()}
    shapes["records"] = (len(lengths), 2), "float64"
    layout = {"opening": documents.layout.opening, "extent": documents.layout.extent, "order": list(lengths)}
    metadata = {
        "format": FORMAT_NAME,
        "format_version": str(FORMAT_VERSION),
        "source": manifest.source,
        "model": _model_digest(manifest, encoder),
        "preamble": preamble,
        "layout": (layout_text := json.dumps(layout)),
        "layout_crc32": str(zlib.crc32(layout_text.encode())),
    }

    def compute(name: str) -> tuple[NDArray[Any], float]:
        prefix, score = documents.document(indices[name], True) if name in indices else (documents.opening(), 0)
        return prefix.keys_and_values, score

    with replacing(path) as file:
        file.write(lay_out(shapes, metadata)[0])
        records = []
        for caches, score in map(compute, lengths):
            file.write(caches.data)
            records.append((score, _checksum(caches, score)))
        file.write(np.array(records, np.float64).data)


class StoredDocuments:
    """Any of a cache's documents, in any order. Each is read when it is needed."""

    computed = 0

    def __init__(
        self,
        path: Path,
        manifest: Manifest,
        encoder: PromptEncoder,
        preamble: str,
        opening: list[int],
        texts: Sequence[str],
    ) -> None:
        self._path, self._manifest = path, manifest
        with _reading(self._path):
            path.open("rb").close()  # safetensors names the wrong cause for a folder.
            self._file = safe_open(path, "numpy")
            stored = self._file.metadata() or {}
            self._check_origin(stored, encoder, preamble)
            if int(stored["layout_crc32"]) != zlib.crc32(stored["layout"].encode()):
                raise ValueError("its layout does not match its checksum")
            layout = json.loads(stored["layout"])
            self.layout = Layout([int(token) for token in layout["opening"]], float(layout["extent"]))
            if not 0 < self.layout.extent < math.inf:
                raise ValueError(f"its extent is {self.layout.extent}")
            other_reading = encoder.spells_control_token(preamble)
            if opening != self.layout.opening and not (encoder.writes_the_date or other_reading):
                raise LazyLLMError(f"the document cache {path} was made with another chat template; {_REMEDY}")
            self._records = dict(zip(layout["order"], self._file.get_tensor("records").tolist(), strict=True))
            self._names = [_text_digest(text) for text in texts]
            for index, name in enumerate(self._names):
                if name not in self._records:
                    raise NotStoredError(
                        f"the document cache {path} was made from other text: it does not hold document {index}, "
                        f"{reprlib.repr(texts[index])}; {_REMEDY}"
                    )
            self.lengths = [self._file.get_slice(name).get_shape()[3] for name in self._names]
        spelling = (pair for pair in zip(texts, self.lengths, strict=True) if encoder.spells_control_token(pair[0]))
        if (other_reading and opening != self.layout.opening) or any(
            len(encoder.piece(text + DOCUMENT_END)) != length for text, length in spelling
        ):
            logger.warning("%s reads special tokens in its text otherwise than this LLM does; %s", path, _REMEDY)

    def opening(self) -> CachedPrefix:
        return self._read("opening", len(self.layout.opening))[0]

    def document(self, index: int, scored: bool) -> tuple[CachedPrefix, float]:
        return self._read(self._names[index], self.lengths[index])

    def _read(self, name: str, length: int) -> tuple[CachedPrefix, float]:
        with _reading(self._path):
            caches, (score, checksum) = self._file.get_tensor(name), self._records[name]
            expected = _prefix_shape(self._manifest, max(1, length)), _stored_dtype(self._manifest), checksum
            if (caches.shape, caches.dtype, _checksum(caches, score)) != expected:
                raise ValueError("a tensor does not match its shape or checksum")
        return CachedPrefix(caches), score

    def _check_origin(self, stored: dict[str, str], encoder: PromptEncoder, preamble: str) -> None:
        name = f"the document cache {self._path}"
        if stored.get("format") != FORMAT_NAME:
            raise LazyLLMError(f"{self._path} is not a {FORMAT_NAME}")
        if (version := int(stored["format_version"])) != FORMAT_VERSION:
            raise LazyLLMError(
                f"{name} has format_version {version}, and this release reads {FORMAT_VERSION}; "
                f"upgrade lazyllm-trt, or {_REMEDY}"
            )
        if stored["model"] != _model_digest(self._manifest, encoder):
            raise LazyLLMError(
                f"{name} was made by another model ({reprlib.repr(stored['source'])}), or by this one with other "
                f"weights, precision or tokenizer.json; {_REMEDY}"
            )
        if stored["preamble"] != preamble:
            raise NotStoredError(
                f"{name} was made with another preamble, {stored['preamble'][:200]!r}; give that one, or {_REMEDY}"
            )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LazyLLMError(f"cannot read the document cache {path}: {error.strerror or error}") from None
    except (SafetensorError, LookupError, ValueError, TypeError, RecursionError) as error:
        raise LazyLLMError(f"{path} is damaged, or is not a document cache ({error}); {_REMEDY}") from None


def _require_replaceable(path: Path) -> None:
    """An earlier cache is, and so is an empty file, as from mktemp."""
    if os.path.lexists(path):
        try:
            with path.open("rb") as file:
                ours = FORMAT_NAME.encode() in file.read(100) or (path.is_file() and not file.tell())
        except OSError:
            ours = False
        if not ours:
            raise LazyLLMError(f"{path} is not a {FORMAT_NAME} and will not be replaced; move it, or name another file")


def _model_digest(manifest: Manifest, encoder: PromptEncoder) -> str:
    """Of what decides keys and values. Calibrating or moving a bundle leaves it the same."""
    roles = sorted(role for role in manifest.files if role.endswith((".safetensors", "config.json", "tokenizer.json")))
    found = manifest.files | {"tokenizer.json": encoder.tokenizer_file}  # That one may have been edited.
    files = [(role, file.size, file.crc32) for role in roles if (file := found[role])]
    return _text_digest(json.dumps([manifest.dtype, files]))


def _text_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _checksum(caches: NDArray[Any], score: float) -> int:
    return zlib.crc32(caches.data, zlib.crc32(np.float64(score).tobytes()))


def _prefix_shape(manifest: Manifest, tokens: int) -> tuple[int, ...]:
    return manifest.shape.layers, 2, manifest.shape.kv_heads, tokens, manifest.shape.head_size


def _stored_dtype(manifest: Manifest) -> np.dtype[Any]:
    """bfloat16 comes to the host as float32."""
    return np.dtype(np.float16 if manifest.dtype == "float16" else np.float32)
