"""Hold an answer to a JSON schema, and its calls to their tools' schemas, with llguidance."""

import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.decoding.answer_rules import answer_rule
from lazyllm_runtime.decoding.lark import Lark
from lazyllm_runtime.errors import LazyLLMError, blaming, require_fields
from lazyllm_runtime.text.answer_reader import marking_tokens
from lazyllm_runtime.text.call_formats import BARE
from lazyllm_runtime.text.thoughts import Stage, ThoughtForm
from lazyllm_runtime.text.tools import ToolUse, checked_json
from lazyllm_runtime.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_SCHEMA_CHARACTERS = 2**16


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

    def apply(self, logits: NDArray[np.float32], stop_token_ids: Sequence[int] = ()) -> NDArray[np.float32]:
        """A stop token may come wherever the answer may end."""
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)].copy()
        self._require_no_error()
        if self._matcher.is_accepting():
            allowed[list(stop_token_ids)] = 1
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


def compile_grammar(
    vocabulary: Vocabulary,
    schema: Mapping[str, Any] | None,
    tools: ToolUse | None,
    thought: ThoughtForm | None = None,
    stage: Stage = "after",
) -> Grammar | None:
    """It can take a tenth of a second, in which other threads run."""

    def compiled(tools: ToolUse | None) -> Grammar:
        lark = Lark(marking_tokens(vocabulary, tools, thought))
        return _compile(vocabulary, lark.source(answer_rule(lark, schema, tools, thought, stage)))

    with blaming("response_format"):
        answer = None if schema is None else compiled(None)
    if tools is None or not tools.enforced:
        return answer
    with blaming("tools"):
        for name in tools.enforced if any(form.arguments != "json" for form in tools.forms) else ():
            _require_valid(vocabulary, name, tools.callable[name])  # Our own rules take that for granted.
        try:
            return compiled(tools)
        except LazyLLMError:
            if tools.required and tools.forms != (BARE,):  # JSON can hold what another notation cannot.
                with suppress(LazyLLMError):
                    return compiled(replace(tools, forms=(BARE,)))
            for name in tools.enforced:
                with _naming(name):
                    compiled(replace(tools, callable={name: tools.callable[name]}))
            raise


def _require_valid(vocabulary: Vocabulary, name: str, parameters: Mapping[str, Any]) -> None:
    with _naming(name):
        lark = Lark({})
        _compile(vocabulary, lark.source(lark.json({"type": "object", **parameters})))


@contextmanager
def _naming(tool: str) -> Iterator[None]:
    try:
        yield
    except LazyLLMError as error:
        raise LazyLLMError(f"in the tool {tool!r}, {error}") from None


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


def _cause(error: str) -> str:
    """In one line. A bad pattern's error has the pattern on its second line, and the reason further down."""
    if found := re.search(r"regex parse error:\n\s*(.*)\n(?s:.*?)^error: (.*)", error, re.MULTILINE):
        return f"{found[2]}, in the pattern {found[1][:200]}"
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().partition("\n")[0])[:300]
