"""Audits as JSONL records, which `lazyllm-calibrate --recall` can fit to. They hold the prompts."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from lazyllm_runtime.audit.outcomes import Finding
from lazyllm_runtime.audit.served import Served
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.options import ChatOptions
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_runtime.writing import locked

logger = logging.getLogger("lazyllm_runtime")

_START = re.compile(rb'\{"dataset": ?"audit"|\s*\Z')
"""Of a file that is ours or empty. Any other JSON, such as a policy, would be spoilt by a record."""


class AuditFile:
    """Several processes may append to one. It is opened for each record, so it may be moved away at any time."""

    def __init__(self, path: Path) -> None:
        self._path, self._has_warned = path, False
        try:
            with self._opened() as file:
                if path.is_file():
                    if not _START.match(os.pread(file.fileno(), 64, 0)):
                        raise LazyLLMError(f"{path} does not hold JSONL audits; move it, or change --audit-file")
                    path.chmod(0o600)
        except OSError as error:
            raise LazyLLMError(f"cannot write the audit file {path}: {error.strerror}") from None

    def append(self, served: Served, finding: Finding, encoder: PromptEncoder) -> None:
        """The whole record or none of it."""
        line = memoryview(f"{json.dumps(_record(served, finding, encoder))}\n".encode())
        try:
            with self._opened() as file:
                end = os.fstat(file.fileno()).st_size
                try:
                    if end and os.pread(file.fileno(), 1, end - 1) != b"\n":  # After an edit, or a crash.
                        file.write(b"\n")
                    while line:
                        line = line[file.write(line) :]
                except OSError:
                    with suppress(OSError):
                        file.truncate(end)
                    raise
        except OSError as error:
            if not self._has_warned:
                logger.warning("cannot write the audit file %s: %s; audits go on", self._path, error.strerror)
            self._has_warned = True

    @contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with os.fdopen(descriptor, "ab", buffering=0) as file, locked(self._path):
            yield file


def _record(served: Served, finding: Finding, encoder: PromptEncoder) -> dict[str, Any]:
    prompt, options = served.prompt, served.options
    text = "".join(token_texts(encoder.tokenizer, served.planned.sent_ids.tolist()))
    asked: dict[str, Any]
    if isinstance(prompt[0], dict):
        asked = {"messages": prompt} | {name: options.get(name) for name in ChatOptions.__annotations__}
    else:
        asked = {"prompt": prompt if isinstance(prompt, str) else text}
    passage = finding.evidence.text.strip() if finding.evidence else ""
    record = {
        "dataset": "audit",
        "id": served.request_id,
        "route": served.planned.plan.route,
        "outcome": finding.outcome,
        **asked,
        "query": options.get("query"),
        "pruned_answer": finding.pruned,
        "answers": [finding.dense],
        # A reader refuses evidence that it cannot find, and a template may have escaped the passage.
        "evidence": [passage] if passage and passage in text else None,
    }
    return {name: value for name, value in record.items() if value is not None}
