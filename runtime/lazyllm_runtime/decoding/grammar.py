"""Hold an answer to a JSON schema or to calls of tools, with llguidance."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.decoding.schemas import enforceable
from lazyllm_runtime.errors import LazyLLMError, blaming, require_fields
from lazyllm_runtime.text.tool_calls import CLOSING_TAG, OPENING_TAG
from lazyllm_runtime.text.tools import ToolUse, checked_json
from lazyllm_runtime.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_CHARACTERS = 2**16
# A model that may write white space where it likes can do so for ever.
_LAYOUT = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}


class Grammar:
    """Its place in one answer."""

    def __init__(self, matcher: "LLMatcher", end_token_ids: Sequence[int]) -> None:
        self._matcher, self.end_token_ids = matcher, end_token_ids

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self.end_token_ids)

    @property
    def is_complete(self) -> bool:
        """Nothing more can follow."""
        return self._matcher.is_stopped()

    def apply(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        self._require_no_error()
        return np.where(allowed, logits, np.float32(-np.inf))

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._require_no_error()

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            raise GrammarError(f"the schema could not be followed: {_cause(self._matcher.get_error())}")


class GrammarError(LazyLLMError):
    """The request's schema is at fault, though that showed only while decoding."""


def compile_grammar(vocabulary: Vocabulary, response_format: object, tools: ToolUse | None) -> Grammar | None:
    """It can take a tenth of a second, in which other threads run."""
    with blaming("response_format"):
        schema = response_schema(response_format)
        answer = None if schema is None else _compile(vocabulary, f"start: {_json_rule(schema)}")
    if tools is None or not (tools.required or answer):
        return answer
    with blaming("tools"):
        try:
            return _compile(vocabulary, _calls_grammar(vocabulary, tools, None if tools.required else schema))
        except LazyLLMError:
            _require_each_alone(vocabulary, tools)
            raise


def _require_each_alone(vocabulary: Vocabulary, tools: ToolUse) -> None:
    """To name the tool that is at fault."""
    for name, parameters in tools.callable.items():
        try:
            _compile(vocabulary, f"start: {_json_rule({'type': 'object', **parameters})}")
        except LazyLLMError as error:
            raise LazyLLMError(f"in the tool {name!r}, {error}") from None


def _compile(vocabulary: Vocabulary, lark: str) -> Grammar:
    from llguidance import LLMatcher  # A request without a schema needs none of it.

    matcher = LLMatcher(vocabulary.trie, lark, log_level=0)
    matcher.compute_bitmask()  # Some faults show only with the first token.
    if matcher.is_error():
        raise LazyLLMError(f"the schema is invalid, unsupported or too large: {_cause(matcher.get_error())}")
    return Grammar(matcher, vocabulary.trie.eos_tokens)


def response_schema(response_format: object) -> Mapping[str, Any] | None:
    if response_format is None:
        return None
    given = require_fields("response_format", response_format, ["type"], ["json_schema"])
    if given["type"] not in ("text", "json_object", "json_schema"):
        kind = reprlib.repr(given["type"])
        raise LazyLLMError(f"the type of response_format must be text, json_object or json_schema, not {kind}")
    if given["type"] != "json_schema":
        if given.get("json_schema") is not None:
            raise LazyLLMError("response_format has a json_schema, so its type must be json_schema")
        return {"type": "object"} if given["type"] == "json_object" else None
    name = "response_format.json_schema"
    schema = require_fields(name, given.get("json_schema"), ["schema"], ["name", "description", "strict"])["schema"]
    if not isinstance(schema, Mapping):
        raise LazyLLMError(f"{name}.schema must be an object, not {reprlib.repr(schema)}")
    checked: Mapping[str, Any] = checked_json("the schema", schema, MAX_SCHEMA_CHARACTERS)
    return checked


def _json_rule(schema: Mapping[str, Any]) -> str:
    try:
        return "%json " + json.dumps(enforceable(schema) | _LAYOUT)
    except RecursionError:
        raise LazyLLMError("the schema is nested too deeply") from None


def _calls_grammar(vocabulary: Vocabulary, tools: ToolUse, or_schema: Mapping[str, Any] | None) -> str:
    """Each tool's parameters are a schema of their own, so that its references keep their meaning."""
    rules, calls = [], []
    for index, (name, parameters) in enumerate(tools.callable.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "{tools.arguments_key}": ')
        calls.append(f'{opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_json_rule({'type': 'object', **parameters})}")
    opening, closing = (_tag(vocabulary, each) for each in (OPENING_TAG, CLOSING_TAG))
    rules += f"call: {' | '.join(calls)}", f'tagged: {opening} "\\n" call "\\n" {closing}'
    one = "call" if or_schema is None else "tagged"  # The tags tell a call from an answer in JSON.
    start = f'start: {one} ("\\n" {one})*' if tools.several else f"start: {one}"
    if or_schema is not None:
        return "\n".join([f"{start} | answer", f"answer: {_json_rule(or_schema)}", *rules])
    return "\n".join([start, *rules])


def _tag(vocabulary: Vocabulary, tag: str) -> str:
    """In some models it is a special token, which no text in a grammar matches."""
    token = vocabulary.special_token(tag)
    return f'"{tag}"' if token is None else f'("{tag}" | <[{token}]>)'


def _cause(error: str) -> str:
    """In one line. A bad pattern's error has the pattern on its second line, and the reason further down."""
    if found := re.search(r"regex parse error:\n\s*(.*)\n(?s:.*?)^error: (.*)", error, re.MULTILINE):
        return f"{found[2]}, in the pattern {found[1][:200]}"
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])[:300]
