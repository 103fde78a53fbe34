"""Read JSONL records, and turn them into token ids that fit the model."""

import logging
import reprlib
import zlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.files import read_json_lines
from lazyllm_runtime.options import ChatOptions
from lazyllm_runtime.planning.questions import check_query
from lazyllm_runtime.planning.sources import Source, SourceReader
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_runtime.text.detokeniser import find_tokens, token_texts
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_runtime.vision.visual_prompt import tiles_in
from lazyllm_tools.evaluation.metrics import METRICS, opening_line
from lazyllm_tools.evaluation.tasks import TASKS_NAME, Task, load_tasks

logger = logging.getLogger("lazyllm_tools")


@dataclass(frozen=True)
class Record:
    where: str
    """The file and line."""
    dataset: str
    task: Task
    prompt: Indices
    answers: list[str]
    classes: list[str]
    context: str = ""
    question: str = ""
    query: str = ""
    shape: str = ""
    evidence: Indices | None = None
    """The prompt's tokens that hold the answer."""
    read_with_images: Callable[[], list[int]] | None = None
    """If it has any. Their tiles take megabytes, so they are made again when they are needed."""
    image_checksum: int = 0
    source: Source | None = None
    """The prompt as it was written, with its messages. None if it has images."""
    evidence_texts: Sequence[str] = ()

    @property
    def request(self) -> Source | list[int]:
        return self.source or (self.read_with_images() if self.read_with_images else self.prompt.tolist())

    def require_text(self, reader: str) -> None:
        if self.read_with_images:
            raise LazyLLMError(f"{self.where} has images, and {reader} is for text alone")

    def score(self, output: str) -> float:
        """From 0 to 100, against the answer that suits it best."""
        metric, said = METRICS[self.task.metric], opening_line(output) if self.task.first_line_only else output
        return 100 * max(metric(said, answer, self.classes) for answer in self.answers)


@dataclass
class Data:
    records: list[Record] = field(default_factory=list)
    too_long: dict[str, list[str]] = field(default_factory=dict)
    """By data set, where the records are whose prompt and answer would not fit in the context."""


def read_data(
    bundle: Bundle, paths: Sequence[Path], tasks_file: Path | None, limit: int | None, need_answers: bool
) -> Data:
    """Every line is checked, so that a bad one stops the run before it starts. `limit` counts each set's records."""
    encoder, context, data = PromptEncoder(bundle), bundle.manifest.shape.max_context, Data()
    reader, seen = SourceReader(encoder), Counter[str]()
    for path in paths:
        tasks, before = load_tasks(path, tasks_file), seen.total()
        for where, fields in read_json_lines(path):
            try:
                dataset = _dataset(fields, path)
                seen[dataset] += 1
                if dataset not in tasks:
                    tasks[dataset] = _task_for_unknown(dataset, fields, tasks_file, need_answers)
                task = tasks[dataset]
                answers, classes = _answers(fields, task, need_answers)
                prompt = _prompt(fields, task, encoder.has_chat_template, path.parent)
                if limit is not None and seen[dataset] > limit:
                    continue
                chat = cast(ChatOptions, {name: fields.get(name) for name in ChatOptions.__annotations__})
                encode = partial(encoder.encode, prompt, task.reply_prefix, chat)
                source = reader.read(prompt, task.reply_prefix, chat)
                token_ids, tiles = np.array(source.token_ids), tiles_in(source.token_ids)
                if len(token_ids) + task.max_new_tokens > context:
                    raise PromptTooLongError
                given = [_text(fields, name) if "context" in fields else "" for name in ("context", "input")]
                query = check_query(_text(fields, "query").strip() or None) or ""
                evidence = _evidence(fields, encoder, token_ids)
                data.records.append(
                    Record(
                        where,
                        dataset,
                        task,
                        token_ids,
                        answers,
                        classes,
                        given[0],
                        given[1],
                        query,
                        _text(fields, "shape"),
                        evidence,
                        encode if tiles else None,
                        zlib.crc32(b"".join(tile.pixels.tobytes() for tile in tiles)),
                        None if tiles else source,
                        [each.strip() for each in _texts(fields, "evidence") if each.strip()],
                    )
                )
            except PromptTooLongError:
                data.too_long.setdefault(dataset, []).append(where)
            except LazyLLMError as error:
                raise LazyLLMError(f"{where}: {error}") from None
        if seen.total() == before:
            raise LazyLLMError(f"{path} holds no records")
    _report_too_long(data, context)
    return data


def _report_too_long(data: Data, context: int) -> None:
    room = f"too long, with room for the answer, for this bundle's context of {context} tokens"
    if not data.records:
        raise LazyLLMError(f"every record ({sum(map(len, data.too_long.values()))}) is {room}")
    for dataset, places in data.too_long.items():
        logger.warning("%s: left out %d %s; the first is %s", dataset, len(places), room, places[0])


def _dataset(fields: object, path: Path) -> str:
    if not isinstance(fields, dict):
        raise LazyLLMError(f"a record is an object on a line of its own, not {reprlib.repr(fields)}")
    return _text(fields, "dataset") or path.name.partition(".")[0] or path.name


def _task_for_unknown(dataset: str, fields: Mapping[str, Any], tasks_file: Path | None, need_answers: bool) -> Task:
    if tasks_file is not None:
        raise LazyLLMError(f"{tasks_file} does not describe the data set {reprlib.repr(dataset)}")
    task = Task()
    if need_answers or "context" in fields:
        logger.warning(
            "no %s describes %r, so it is scored by %s on up to %d new tokens",
            *(TASKS_NAME, dataset, task.metric, task.max_new_tokens),
        )
    return task


def _prompt(fields: Mapping[str, Any], task: Task, can_chat: bool, folder: Path) -> Any:
    images = [folder / name for name in _texts(fields, "images")]
    forms = [name for name in ("context", "prompt", "messages") if fields.get(name) is not None]
    if len(forms) != 1:
        raise LazyLLMError("a record needs exactly one of 'context' (with 'input'), 'prompt' and 'messages'")
    if forms == ["messages"]:
        if not isinstance(fields["messages"], list) or not all(isinstance(item, dict) for item in fields["messages"]):
            raise LazyLLMError("'messages' must be a list of objects")
        if images:
            raise LazyLLMError("'images' goes with 'prompt' or 'context'; 'messages' hold their own, as parts")
        return fields["messages"]
    if forms == ["prompt"]:
        text, chat = _text(fields, "prompt"), task.chat
    elif "{input}" in task.template and "input" not in fields:
        raise LazyLLMError("the record lacks the field 'input'")
    else:
        text = task.fill(_text(fields, "context"), _text(fields, "input"))
        chat = can_chat if task.chat is None else task.chat
    return [user_message(text, images, _text(fields, "detail") or None)] if chat or images else text


def _answers(fields: Mapping[str, Any], task: Task, needed: bool) -> tuple[list[str], list[str]]:
    # Every output contains a blank answer.
    answers, classes = ([text for text in _texts(fields, name) if text.strip()] for name in ("answers", "all_classes"))
    if needed and not answers:
        raise LazyLLMError("the record has no 'answers' that are not blank")
    if answers and task.metric == "classification" and not classes:
        raise LazyLLMError("the classification metric needs the record's 'all_classes'")
    return answers, classes


def _evidence(fields: Mapping[str, Any], encoder: PromptEncoder, token_ids: Indices) -> Indices | None:
    pieces = [piece.strip() for piece in _texts(fields, "evidence") if piece.strip()]
    texts = token_texts(encoder.tokenizer, token_ids.tolist()) if pieces else []
    tokens: set[int] = set()
    for piece in pieces:
        if not (found := find_tokens(texts, piece)):
            raise LazyLLMError(f"the evidence {reprlib.repr(piece)} is not in the prompt")
        tokens.update(range(found.start, found.stop))
    return np.array(sorted(tokens)) if pieces else None


def _text(fields: Mapping[str, Any], name: str) -> str:
    value = fields.get(name)
    if not isinstance(value, str | None):
        raise LazyLLMError(f"{name!r} must be text, not {reprlib.repr(value)}")
    return value or ""


def _texts(fields: Mapping[str, Any], name: str) -> list[str]:
    value = fields.get(name)
    if value is not None and not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise LazyLLMError(f"{name!r} must be a list of strings, not {reprlib.repr(value)}")
    return value or []
