"""What a grammar allows, and the numbers in a call."""

import json
import sys
from functools import reduce
from pathlib import Path

import numpy as np
import pytest
from pydantic import UUID4, SecretStr, create_model
from tokenizers import AddedToken

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.decoding.grammar import compile_grammar
from lazyllm_runtime.text.answer_reader import AnswerReader
from lazyllm_runtime.text.call_formats import BARE, HERMES
from lazyllm_runtime.text.tools import ToolUse
from lazyllm_runtime.text.vocabulary import Vocabulary
from tests.checkpoints import byte_tokenizer

INTEGER = {"type": "integer"}
UUID = "12345678-1234-4234-8234-123456789012"
PYDANTIC = create_model("Job", path=Path, id=UUID4, key=SecretStr, data=bytes).model_json_schema()
JOB = {"path": "a/b", "id": UUID, "key": "c", "data": "d"}


def allows(schema, text, added=(), tools=None):
    """As the tokenizer would write the text."""
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(list(added))
    tokens, size = tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.get_vocab_size()
    grammar = grammar_of(schema, Vocabulary(tokenizer, size, [2]), tools)
    for token in tokens:
        if grammar.is_complete or grammar.apply(np.zeros(size, np.float32))[token] < 0:
            return False
        grammar.add(token)
    return grammar.apply(np.zeros(size, np.float32))[2] == 0


def grammar_of(schema, vocabulary, tools=None):
    return compile_grammar(vocabulary, schema, tools)


@pytest.mark.parametrize(
    ("schema", "fits", "misfits"),
    [
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1, "format": "int64"}, -(10**17), 2**63),
        ({"items": INTEGER | {"minimum": 0, "exclusiveMaximum": 2**64}}, [10**17], [-1]),
        ({"anyOf": [{"type": "number", "minimum": -sys.float_info.max, "maximum": 1e38}]}, -0.5, "a"),
        (INTEGER | {"maximum": 10**18 - 1}, 10**17, 10**18),
        (INTEGER | {"minimum": 2**53 + 1}, 2**53 + 2, 2**53),
        (INTEGER | {"exclusiveMaximum": 10**17}, 10**16, 10**17),
        ({"const": 2**63 - 1}, 2**63 - 1, 2**63),
        ({"type": "string", "maxLength": 2**63 - 1, "format": "colour"}, "a", 1),
        ({"type": "string", "format": "date"}, "2023-02-29", "2023-02-30"),
        (PYDANTIC, JOB, JOB | {"id": UUID.replace("-4", "-1")}),
        ({"propertyNames": {"type": "string", "title": "Key"}, "additionalProperties": INTEGER}, {"a": 1}, {"a": ""}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"type": "array", "uniqueItems": False}}}, [1, 1], 1),
        ({"properties": {"format": {"const": {"format": "a"}}}}, {"format": {"format": "a"}}, {"format": {}}),
    ],
)
def test_a_schema_from_the_wild_is_enforced(schema, fits, misfits):
    assert allows(schema, json.dumps(fits))
    assert not allows(schema, json.dumps(misfits))


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"pattern": "^(?=a)b"}, r"look-ahead.*not supported, in the pattern \^\(\?=a\)b$"),
        ({"patternProperties": {"(?<!a)b": {}}}, "look-behind"),
        ({"pattern": r"(a)\1"}, "backreferences"),
        ({"pattern": "[a"}, "unclosed character class"),
        ({"propertyNames": {"maxLength": 1}}, "propertyNames"),
        ({"minimum": 10**400}, r"beyond 10\^18"),
        (INTEGER | {"minimum": 10**18}, r"beyond 10\^18"),
        (INTEGER | {"exclusiveMaximum": 1 - 10**18}, r"beyond 10\^18"),
        ({"enum": [1, 2**53 + 1]}, "9007199254740993 is too large"),
        (reduce(lambda inner, _: {"items": inner}, range(600), {}), "recursion|nested too deeply"),
    ],
)
def test_a_refusal_gives_the_cause(schema, cause):
    with pytest.raises(LazyLLMError, match=cause):
        allows(schema, "")


@pytest.mark.parametrize("faulty", [{"pattern": "[a"}, {"const": 2**53 + 1}])
def test_a_refusal_names_the_tool(faulty):
    tools = ToolUse(
        {"a": {}, "b": {"properties": {"x": faulty}}, "c": {}}, True, True, HERMES.forms, ("a", "b", "c"), True
    )
    with pytest.raises(LazyLLMError, match="in the tool 'b', the schema"):
        allows(INTEGER, "", tools=tools)


@pytest.mark.parametrize("special", [False, True])
def test_a_call_may_use_the_models_own_tags(special):
    tags = [AddedToken(each, special=special) for each in ("<tool_call>", "</tool_call>")]
    call = '<tool_call>\n{"name": "a", "arguments": {}}\n</tool_call>'
    tools = ToolUse({"a": {}}, False, True, HERMES.forms, ("a",), True)
    assert allows(INTEGER, f"{call}\n{call}", tags, tools)
    assert allows(INTEGER, "1", tags, tools)


def test_a_string_may_hold_an_added_token_and_spell_a_special_one():
    assert allows({"type": "string"}, '"<code>"', ["<code>"])
    assert allows({"const": "a<code>"}, '"a<code>"', ["<code>"])
    assert not allows({"type": "string"}, '"<extra>"')
    tokenizer = byte_tokenizer()
    forced = grammar_of({"const": "<extra>"}, Vocabulary(tokenizer, 260, [2])).forced_tokens()
    assert tokenizer.decode(forced) == '"<extra>"'


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("1e999", [sys.float_info.max]),
        ("[-1.5E+99999999999]", [[-sys.float_info.max]]),
        ("9" * 5000, [int(sys.float_info.max)]),
        ("[6.02e23, 12345678901234567891]", [[6.02e23, 12345678901234567891]]),
        (r'"\ud83d \ud83d\ude00"', ["\ufffd 😀"]),
        ("NaN", []),
        ("-Infinity", []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_calls_arguments_can_be_written_as_json(written, read):
    reader = AnswerReader(ToolUse({"a": {}}, False, True, (BARE,)))
    calls = reader.push(f'{{"name": "a", "arguments": {{"x": {written}}}}}', True).calls
    assert [call.arguments["x"] for call in calls] == read
