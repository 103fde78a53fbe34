"""A folder of prefixes, which any number of processes and models may share.

A file holds the rows of some consecutive tokens. Its name is a hash of the model, of every token before those, and of
the first of them. So the files are a radix tree that needs no index: where a prompt leaves one file, its next token
names the file that goes on.
"""

import hashlib
import logging
import os
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from time import time_ns

import numpy as np
from numpy.typing import NDArray

from lazyllm_plugins.scratch import remove_abandoned, replacement
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.cache.prefix_cache import shared_length
from lazyllm_runtime.errors import LazyLLMError

logger = logging.getLogger("lazyllm_runtime")

Bytes = NDArray[np.uint8]

SUFFIX = ".lazyllm-prefix"
_MARK = b"lazyllm prefix 1"
_HEADER = struct.Struct("<16s64sIQI")
"""The mark, the file's own name, its tokens, the bytes of its rows, and the CRC-32 of the ids and rows that follow."""
_MOST_UNWRITTEN_BYTES, _MOST_UNWRITTEN_BLOCKS = 2**29, 256
_SLACK = 64
"""Listing a large folder is slow. So one part in this many is freed at once, and written before the next look."""


@dataclass(frozen=True)
class Block:
    token_ids: Indices
    rows: Bytes

    @property
    def file_bytes(self) -> int:
        return _HEADER.size + self.token_ids.nbytes + len(self.rows)


@dataclass(frozen=True)
class Link:
    """A file that a prompt passes through."""

    name: str
    tokens: range
    """Of the prompt. The file starts with them, and may hold others after."""
    stored_tokens: int


def file_bytes(tokens: int, row_bytes: int) -> int:
    return _HEADER.size + tokens * (8 + row_bytes)


def tokens_within(size: int, row_bytes: int) -> int:
    """The most in a file of that size."""
    return max(0, size - _HEADER.size) // (8 + row_bytes)


class PrefixFiles:
    """Any thread may read. One thread at a time may `add`, and others do its writing."""

    def __init__(self, folder: Path, budget_bytes: int, model: bytes) -> None:
        """`model` tells apart all whose rows differ."""
        self._folder, self.budget_bytes, self._model = folder, budget_bytes, hashlib.sha256(model).hexdigest()[:24]
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise LazyLLMError(f"cannot make the prefix cache's folder {folder}: {cause}") from None
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            raise LazyLLMError(f"the prefix cache's folder {folder} must be readable and writable")
        self.used_bytes = self._next_look_at = 0
        """What the folder held at the last look, and what this process has written since."""
        self._unwritten: dict[str, Block] = {}
        self._has_warned = False
        self._writer = threading.Thread(target=self._tidy, name="lazyllm-disk", daemon=False)
        self._writer.start()

    def name(self, layers: int, token_ids: Indices) -> str:
        """Of the file that starts with the last of them."""
        return self._name(hashlib.sha256(b"%4d" % layers + token_ids.tobytes()))

    def chain(self, layers: int, token_ids: Indices) -> list[Link]:
        links: list[Link] = []
        before, start = hashlib.sha256(b"%4d" % layers), 0
        while start < len(token_ids):
            before.update(token_ids[start : start + 1].tobytes())
            stored = self._token_ids(name := self._name(before))
            if stored is None or not (shared := shared_length(stored, token_ids[start:])):
                break
            links.append(Link(name, range(start, start + shared), len(stored)))
            before.update(token_ids[start + 1 : start + shared].tobytes())
            start += shared
        return links

    def read(self, name: str, buffer: Bytes) -> Block | None:
        """Its rows may lie in `buffer`."""
        if block := self._unwritten.get(name):
            return block
        with self._skipping_bad(name), _open(self._path(name)) as file:
            token_ids, size, checksum = _read_header(file, name)
            if file.readinto((rows := buffer[:size]).data) != size or _checksum(token_ids, rows) != checksum:
                raise ValueError("it does not match its checksum")
            return Block(token_ids, rows)
        return None

    def read_ahead(self, most_bytes: int) -> int:
        """Check this model's newest files, which leaves them in the system's cache. Returns their size."""
        total, buffer = 0, np.empty(0, np.uint8)
        for size, path in reversed(self._files(self._model)):
            if total + size > most_bytes:
                break
            buffer = buffer if size <= len(buffer) else np.empty(size, np.uint8)
            total += size if self.read(path.name.removesuffix(SUFFIX), buffer) else 0
        return total

    @property
    def is_behind(self) -> bool:
        """Whether the disk is too slow to take more for now."""
        sizes = [len(each.rows) for each in self._unwritten.copy().values()]
        return sum(sizes) > _MOST_UNWRITTEN_BYTES or len(sizes) > _MOST_UNWRITTEN_BLOCKS

    def add(self, links: Sequence[Link], blocks: dict[str, Block]) -> None:
        """The blocks, by name, go on from the links. They can be read at once."""
        chain = [*(each.name for each in links), *blocks]
        self._mark_as_used(chain)
        if blocks:
            self._unwritten |= blocks
            # Not a daemon, so the process ends only when all is written.
            arguments = self._writer, chain, blocks
            writer = threading.Thread(target=self._write_after, args=arguments, name="lazyllm-disk", daemon=False)
            writer.start()
            self._writer = writer

    def flush(self) -> None:
        self._writer.join()

    def clear(self) -> None:
        """This model's files."""
        self.flush()
        for _, path in self._files(self._model):
            _remove(path)

    def _name(self, tokens: "hashlib._Hash") -> str:
        return self._model + tokens.hexdigest()[:40]

    def _path(self, name: str) -> Path:
        return self._folder / (name + SUFFIX)

    def _token_ids(self, name: str) -> Indices | None:
        if block := self._unwritten.get(name):
            return block.token_ids
        with self._skipping_bad(name), _open(self._path(name)) as file:
            return _read_header(file, name)[0]
        return None

    @contextmanager
    def _skipping_bad(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError:  # Most often there is no such file.
            pass
        except ValueError as error:
            logger.info("%s is removed from the prefix cache: %s", self._path(name), error)
            _remove(self._path(name))

    def _mark_as_used(self, chain: Sequence[str]) -> None:
        """A file is of no use without those before it, so they count as newer."""
        now = time_ns()
        for depth, name in enumerate(chain):
            with suppress(OSError):
                os.utime(self._path(name), ns=(now, now - 1000 * depth))

    def _write_after(self, earlier: threading.Thread, chain: Sequence[str], blocks: dict[str, Block]) -> None:
        earlier.join()
        size = sum(each.file_bytes for each in blocks.values())
        if must_look := self.used_bytes + size > min(self._next_look_at, self.budget_bytes):
            self._shrink_to(self.budget_bytes - size)
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            for name, block in blocks.items():
                _write(self._path(name), name, block)
                self.used_bytes += block.file_bytes
        except OSError as error:
            if not self._has_warned:
                logger.warning("cannot write to the prefix cache in %s: %s", self._folder, error.strerror)
            self._has_warned = True
        finally:
            for name in blocks:
                self._unwritten.pop(name, None)
        self._mark_as_used(chain)
        if must_look:  # Others may have written meanwhile.
            self._shrink_to(self.budget_bytes)

    def _tidy(self) -> None:
        remove_abandoned(self._folder)
        for _, path in self._files():
            self._token_ids(path.name.removesuffix(SUFFIX))
        self._shrink_to(self.budget_bytes)

    def _shrink_to(self, most_bytes: int) -> None:
        """The least recently used go first, whichever model they are for."""
        files = self._files()
        used = sum(size for size, _ in files)
        fewest = len(files) // _SLACK if used > most_bytes else 0
        for index, (size, path) in enumerate(files):
            if used <= most_bytes and index >= fewest:
                break
            _remove(path)
            used -= size
        self.used_bytes, self._next_look_at = used, used + self.budget_bytes // _SLACK

    def _files(self, model: str = "") -> list[tuple[int, Path]]:
        """With their sizes, the least recently used first."""
        found = []
        for path in self._folder.glob(f"{model}*{SUFFIX}"):
            with suppress(OSError):  # Another process has just removed it.
                status = path.lstat()
                found.append((status.st_mtime_ns, status.st_size, path))
        return [(size, path) for _, size, path in sorted(found)]


def _open(path: Path) -> BufferedReader:
    """Even a named pipe does not make it wait."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def _read_header(file: BufferedReader, name: str) -> tuple[Indices, int, int]:
    """The token ids, the size of the rows, and the checksum."""
    status = os.fstat(file.fileno())
    if status.st_uid != os.geteuid():
        raise ValueError("it is another user's")
    mark, own_name, tokens, size, checksum = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    if (mark, own_name) != (_MARK, os.fsencode(name)):
        raise ValueError("it is not what its name says")
    if status.st_size != _HEADER.size + 8 * tokens + size:
        raise ValueError("its size is wrong")
    return np.frombuffer(file.read(8 * tokens), np.int64), size, checksum


def _write(path: Path, name: str, block: Block) -> None:
    token_ids, rows = block.token_ids, block.rows
    with replacement(path, 0o600) as file:
        file.write(_HEADER.pack(_MARK, name.encode(), len(token_ids), len(rows), _checksum(token_ids, rows)))
        file.write(token_ids.tobytes())
        file.write(rows.data)


def _checksum(token_ids: Indices, rows: Bytes) -> int:
    return zlib.crc32(rows.data, zlib.crc32(token_ids.tobytes()))


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
