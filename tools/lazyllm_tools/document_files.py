"""Read the documents that lazyllm-answer is given."""

import logging
import re
from pathlib import Path

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import read_json, read_json_lines, read_text
from lazyllm_runtime.rag.documents import MAX_CHARACTERS, MAX_DOCUMENTS, require_text

logger = logging.getLogger("lazyllm_tools")

# Markdown's. As a document of its own, one would shorten the span that all share.
_HEADING = re.compile(r"^(#{1,6} .*)\n\s*\n", re.MULTILINE)


def paragraphs(text: str) -> list[str]:
    """One more than the limit at most, which is enough to be refused."""
    return [part.strip() for part in re.split(r"\n\s*\n", text.strip(), maxsplit=MAX_DOCUMENTS) if part.strip()]


def read_documents(path: Path) -> list[str]:
    kind, name = path.suffix.lower(), f"the documents file {path}"
    if kind in (".jsonl", ".ndjson"):
        texts, characters = [], 0
        for where, item in read_json_lines(path):
            texts.append(_text(where, item))
            characters += len(texts[-1])
            if len(texts) > MAX_DOCUMENTS or characters > MAX_CHARACTERS:
                raise LazyLLMError(
                    f"{name} is over the limit of {MAX_DOCUMENTS} documents or {MAX_CHARACTERS} characters"
                )
    elif kind == ".json":
        if not isinstance(items := read_json(path, name, MAX_CHARACTERS), list):
            raise LazyLLMError(f"{name} must hold a list")
        texts = [_text(f"{path}, item {index}", item) for index, item in enumerate(items)]
    else:
        texts = paragraphs(_HEADING.sub(r"\1\n", read_text(path, name, MAX_CHARACTERS)))
        if len(texts) == 1 and "\n" in texts[0]:
            logger.warning(f"{name} is one document; a blank line starts another")
    if not texts:
        raise LazyLLMError(f"{name} holds no documents")
    return texts


def _text(where: str, item: object) -> str:
    if not isinstance(item, dict):
        return require_text(f"{where}: the document", item)
    if "text" not in item:
        raise LazyLLMError(f"{where}: a document is a string, or an object with the field 'text'")
    text = require_text(f"{where}: 'text'", item["text"])
    return f"{item['title']}: {text}" if item.get("title") else text
