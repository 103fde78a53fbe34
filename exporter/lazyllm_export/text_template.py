"""Make a multimodal checkpoint's chat template serve a bundle that takes only text."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import read_json
from lazyllm_runtime.text.chat import render_chat, single_template

_PROCESSOR_FILES = "chat_template.json", "processor_config.json"
_IN_PARTS = (
    "{% set chat = namespace(messages=[]) %}{% for each in messages %}"
    "{% set chat.messages = chat.messages + [dict(each, content=[{'type': 'text', 'text': each.content}])] %}"
    "{% endfor %}{% set messages = chat.messages %}\n"
)
_SAMPLE = "Which ferry?"


def text_template(folder: Path, tokenizer: Any) -> str | None:
    """It renders what the checkpoint's processor would, for messages whose content is a string."""
    stated = (
        read_json(folder / name, name).get("chat_template") for name in _PROCESSOR_FILES if (folder / name).exists()
    )
    if not (template := single_template(next(filter(None, stated), tokenizer.chat_template))):
        return None
    if _SAMPLE not in _rendered(template, tokenizer) and _SAMPLE in _rendered(_IN_PARTS + template, tokenizer):
        template = _IN_PARTS + template
    # A processor lets the tokenizer add the start token, unless the template has written it.
    adds_start = tokenizer.backend_tokenizer.encode("").ids[:1] == [tokenizer.bos_token_id]
    if adds_start and not _rendered(template, tokenizer).startswith(tokenizer.bos_token):
        template = "{{ bos_token }}" + template
    return template


def _rendered(template: str, tokenizer: Any) -> str:
    with suppress(LazyLLMError):
        return render_chat(template, [{"role": "user", "content": _SAMPLE}], tokenizer.special_tokens_map)
    return ""
