"""Render chat messages through a model's template, in the dialect of Jinja that transformers defines."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lazyllm_runtime.errors import LazyLLMError, require_flag
from lazyllm_runtime.hints import is_thought
from lazyllm_runtime.text.content_parts import Part, as_parts, flattened, has_image

Messages = Sequence[Mapping[str, Any]]

MAX_MESSAGES = 10_000
THOUGHT_FIELDS = "reasoning_content", "reasoning", "thinking"
"""What templates call a reply's thought."""


def normalised_messages(messages: Messages, takes_images: bool) -> list[dict[str, Any]]:
    """Checked copies that encode as `messages` do. Content is a string, unless it has an image. `prune` stays."""
    plain = checked_messages(split_off_images(messages, takes_images)[0])
    return [
        {**message, "content": given["content"]} if has_image(message["content"]) else message
        for message, given in zip(plain, messages, strict=True)
    ]


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """An assistant's message or a tool's result may have no content."""
    for index, message in enumerate(messages):
        is_reply = isinstance(message, Mapping) and (
            message.get("role") in ("assistant", "tool") or message.get("tool_calls")
        )
        for field in ("role",) if is_reply and message.get("content") is None else ("role", "content"):
            if not isinstance(message, Mapping) or not isinstance(message.get(field), str):
                raise LazyLLMError(f"chat message {index} needs a string {field!r}")
        if message.get("prune") is not None:
            require_flag(f"'prune' in chat message {index}", message["prune"])
    if not any(message.get("content") or message.get("tool_calls") for message in messages):
        raise LazyLLMError("the prompt is empty")
    return [_without_blanks(message) for message in messages]


def _without_blanks(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates ask whether a message has a key, so a null or an empty list of calls must go."""
    kept = {name: value for name, value in message.items() if (value if name == "tool_calls" else value is not None)}
    return kept | {"content": message.get("content") or ""}


def _as_templates_read(message: dict[str, Any], thought_fields: Sequence[str]) -> dict[str, Any]:
    plain = {name: value for name, value in message.items() if name != "prune"}
    thought = plain.get("reasoning_content") or plain.get("reasoning")
    return dict.fromkeys(thought_fields if thought else (), thought) | plain


def split_off_images(messages: Messages, takes_images: bool) -> tuple[Messages, list[Part]]:
    """Every list of parts becomes a string."""
    if len(messages) > MAX_MESSAGES:
        raise LazyLLMError(f"the chat has {len(messages)} messages, and the limit is {MAX_MESSAGES}")
    plain, images = [], []
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
            parts = [
                each for each in message["content"] if not (message.get("role") == "assistant" and is_thought(each))
            ]
            text, own = flattened(parts, f"chat message {index}", takes_images)
            message = {**message, "content": text}
            images += own
        plain.append(message)
    return plain, images


def render_chat(template: str, messages: Messages, variables: Mapping[str, Any], in_parts: bool = False) -> str:
    given = {"add_generation_prompt": True, "tools": None, "documents": None, **variables}
    thought_fields = [name for name in THOUGHT_FIELDS if name in template]
    messages = [_as_templates_read(each, thought_fields) for each in checked_messages(messages)]
    if in_parts:
        messages = [{**message, "content": as_parts(message["content"])} for message in messages]
    try:
        return _render(_compile(template), given | {"messages": messages})
    except Exception as error:  # A template is a program, and can raise anything.
        raise LazyLLMError(f"the model's chat template failed: {error}") from error


def single_template(templates: str | Mapping[str, str] | None) -> str | None:
    """Join a checkpoint's named templates into one that chooses as transformers does: `tool_use` if there are tools."""
    if not isinstance(templates, Mapping):
        return templates
    default, tool_use = templates.get("default"), templates.get("tool_use")
    if not (default and tool_use):
        return default or tool_use
    # Jinja drops a template's last line feed, and the one after a tag. The + keeps the spaces before a tag.
    default, tool_use = (re.sub(r"\r?\n\Z", "", each) for each in (default, tool_use))
    return f"{{% if tools %}}\n{tool_use}{{%+ else %}}\n{default}{{%+ endif %}}"


def _render(template: jinja2.Template, variables: dict[str, Any]) -> str:
    """Most templates test for None where there are no tools or documents, but some always loop over them."""
    try:
        return template.render(variables)
    except TypeError:
        for names in ["tools"], ["documents"], ["tools", "documents"]:
            if all(variables[name] is None for name in names):
                with suppress(TypeError):
                    return template.render(variables | {name: [] for name in names})
        raise


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it as an instance attribute

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    # Jinja's own tojson escapes HTML, which the model never saw in training.
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals.update(
        raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
    )
    return environment.from_string(template)
