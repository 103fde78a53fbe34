"""Each family's calls: found from the template, read from the answer, and held to their schemas."""

import json
import random
import re
from itertools import pairwise

import jsonschema
import numpy as np
import pytest

from benchmarks.schemas import SCHEMAS
from lazyllm_runtime import LazyLLMError, ToolCall
from lazyllm_runtime.decoding.grammar import compile_grammar
from lazyllm_runtime.text.answer_reader import AnswerReader
from lazyllm_runtime.text.call_formats import GEMMA_4, GLM, HERMES, LFM2, LLAMA_3, QWEN_XML
from lazyllm_runtime.text.tools import ToolUse
from lazyllm_runtime.text.vocabulary import Vocabulary
from tests.call_templates import END, FAMILIES, PORT, tokenizer_with, tools

CHAT = [{"role": "user", "content": "When is high tide?"}]
CALLS = [ToolCall("tide", PORT), ToolCall("clock", {})]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_familys_calls_are_read_and_strict_holds_them(speaking, name):
    family = FAMILIES[name]
    model = speaking(family.template, family.tokens)
    before = "" if name == "llama 3" else "Wait."
    too_long = before + re.sub(r"\b2\b", "29", family.said) + END
    out = model.answer(too_long, CHAT, tools=tools())
    assert (out.text, out.tool_calls) == (before, [ToolCall("tide", PORT | {"days": 29}), CALLS[1]])
    out = model.answer(too_long, CHAT, tools=tools(strict=True))
    assert (out.text, out.tool_calls, out.finish_reason, model.skipped) == (before, CALLS, "tool_calls", 1)
    assert model.answer("A {" + END, CHAT, tools=tools(strict=True)).text == "A {"


@pytest.mark.parametrize("name", ["qwen xml", "mistral list", "harmony"])
def test_a_required_call_may_be_in_the_models_own_form(speaking, name):
    model, said = speaking(FAMILIES[name].template, FAMILIES[name].tokens), FAMILIES[name].said + END
    out = model.answer(said, CHAT, tools=tools(), tool_choice="required")
    assert (out.text, out.tool_calls, model.skipped) == ("", CALLS, 0)
    assert model.answer(said, CHAT, tools=tools(), parallel_tool_calls=False).tool_calls == CALLS[:1]


@pytest.mark.parametrize("name", ["granite", "phi-4", "lfm2"])
def test_earlier_calls_are_written_in_the_models_form_and_cannot_forge_a_token(speaking, name):
    model = speaking(FAMILIES[name].template, FAMILIES[name].tokens)
    opening = FAMILIES[name].tokens.split()[0]
    call = {"id": "a", "function": {"name": "tide", "arguments": json.dumps({"port": opening}).replace("<", r"\u003c")}}
    chat = [*CHAT, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Six."}]
    tokens = model.llm.tokenize(chat, tools=tools())
    text = model.tokenizer.decode(tokens, skip_special_tokens=False)
    assert '"Tides."' in text
    reply = text.partition("[assistant]")[2].partition("[tool]")[0]
    assert model.answer(reply + END, CHAT, tools=tools()).tool_calls == [ToolCall("tide", {"port": opening})]
    marker = model.tokenizer.token_to_id(opening)
    assert tokens.count(marker) == model.llm.tokenize(CHAT, tools=tools()).count(marker) + 1


def read(call_format, said, parameters=None):
    """The same, wherever the text is cut."""
    found = []
    for seed in range(20):
        edges = sorted({0, len(said), *random.Random(seed).choices(range(len(said)), k=seed * 6)})
        use = ToolUse({"f": parameters or {}}, False, True, call_format.forms, (), call_format is LLAMA_3)
        reader = AnswerReader(use)
        pieces = [reader.push(said[start:stop], stop == len(said)) for start, stop in pairwise(edges)]
        found.append(
            ("".join(each.text for each in pieces), [call.arguments for each in pieces for call in each.calls])
        )
    assert found == found[:1] * 20
    return found[0]


TRICKY = '{"name": "f", "arguments": {"a": "</tool_call>}"}}'


@pytest.mark.parametrize(
    ("call_format", "said", "text", "count"),
    [
        (HERMES, f"Yes <b>.\n<tool_call>{TRICKY}</tool_call>\n<tool_call>\n{TRICKY}\n</tool_call>\n", "Yes <b>.", 2),
        (HERMES, f"<tool_call>{TRICKY}", "", 1),
        (HERMES, "<tool_call>{broken</tool_call> so", None, 0),
        (HERMES, '<tool_call>{"name": "other"}</tool_call> <tool', None, 0),
        (HERMES, f" {TRICKY} ", None, 0),
        (LLAMA_3, f"<|python_tag|>{TRICKY}; {TRICKY}\n", "", 2),
        (LLAMA_3, f'\n{{"type": "function", {TRICKY[1:]}', "", 1),
        (LLAMA_3, f"As in {TRICKY}", None, 0),
        (LLAMA_3, ' {"name": "Ann"} ', None, 0),
        (LLAMA_3, TRICKY[:-1], None, 0),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\n</tool_call>}\n</parameter>\n</function>", "", 1),
        (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n", None, 0),
        (GLM, "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value>", None, 0),
        (GEMMA_4, '<|tool_call>call:f{a:<|"|>}<tool_call|>', None, 0),
        (LFM2, "<|tool_call_start|>[f(a='</tool_call>}',)]<|tool_call_end|> Done.", "Done.", 1),
        (LFM2, "<|tool_call_start|>[f(a=open('x'))]<|tool_call_end|>", None, 0),
    ],
)
def test_calls_are_found_wherever_the_text_is_cut_and_the_rest_is_kept(call_format, said, text, count):
    assert read(call_format, said) == (said if text is None else text, [{"a": "</tool_call>}"}] * count)


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '  "a"\n\n', '  "a"\n\n'),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"$ref": "#/$defs/code"}, "true", "true"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "number"]}, "12", 12),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"type": "integer"}, "2024-01-01", "2024-01-01"),
        ({"type": "object"}, r"""{'a': [False, 'b\'s "c"\n']}""", {"a": [False, 'b\'s "c"\n']}),
        ({"type": "array"}, "['O'Neil', 'b']", ["O'Neil", "b"]),
        ({"type": "string", "enum": 5, "anyOf": [{"$ref": "#/properties/a"}, {}]}, "a", "a"),
        ({}, "[1e999]", [1.7976931348623157e308]),
    ],
)
def test_an_unquoted_value_has_the_type_that_its_schema_gives(schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"code": {"type": "string"}}}
    said = f"<tool_call>\n<function=f>\n<parameter=a>\n{written}\n</parameter>\n</function>\n</tool_call>"
    assert read(QWEN_XML, said, parameters) == ("", [{"a": value}])


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"const": "a"}}, "required": ["n"]}
VALUES = [
    *SCHEMAS.values(),
    {"type": "string", "minLength": 2, "maxLength": 4, "pattern": "^[a-c/]+$"},
    {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 500, "maximum": 600}]},
    {"anyOf": [{"type": "string", "pattern": "b"}, {"$ref": "#/$defs/node"}, {"type": "null"}]},
    {"enum": ["1", 2, None, True]},
    {"type": "array", "items": {"$ref": "#/$defs/node"}, "minItems": 1, "maxItems": 2},
    {"type": "object", "additionalProperties": {"type": "boolean"}},
    *({"type": "string", "format": each} for each in ("date", "email", "ipv4", "ipv6", "uuid4")),
    {},
]
MARKS = '<tool_call> </tool_call> <|tool_call> <tool_call|> <|"|> <|tool_call_start|> <|tool_call_end|> </arg_value>'


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = tokenizer_with(MARKS)
    tokenizer.add_tokens(["\n</parameter>"])
    return Vocabulary(tokenizer, tokenizer.get_vocab_size(), [2])


@pytest.mark.parametrize("call_format", [QWEN_XML, GLM, GEMMA_4, LFM2], ids=["xml", "glm", "gemma", "python"])
def test_whatever_the_grammar_allows_is_read_as_a_call_that_fits(vocabulary, call_format):
    generator, size = np.random.default_rng(0), vocabulary.trie.vocab_size
    texts = [vocabulary.bytes_of(token) for token in range(size)]
    bias = np.array([4 * (len(each) > 1 or each in b"\"'}],):") - 3 * (each > b"~") for each in texts])
    for value in VALUES:
        definitions = {"node": NODE, **value.get("$defs", {})}
        properties = {"a": {"type": "boolean"}, "v": value, "z": {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": ["v"], "$defs": definitions}
        use = ToolUse({"f": parameters}, True, False, call_format.forms[:1], ("f",), True)
        compiled, finished = compile_grammar(vocabulary, None, use), 0
        for _ in range(20):
            grammar, said = compiled.copy(), b""
            while not grammar.is_complete and len(said) < 500:
                grammar.add(token := int(grammar.apply(bias + generator.gumbel(size=size)).argmax()))
                said += texts[token]
            if grammar.is_complete:
                calls, finished = AnswerReader(use).push(said.decode(), False).calls, finished + 1
                assert calls, said
                jsonschema.validate(calls[0].arguments, parameters, format_checker=jsonschema.FormatChecker())
            if finished == 2:
                break
        assert finished, value


def test_what_a_notation_cannot_hold_is_refused_by_name_or_written_as_json(speaking):
    model = speaking(FAMILIES["qwen xml"].template)
    parameters = {"type": "object", "patternProperties": {"^a": {"type": "null"}}, "additionalProperties": False}
    given = [{"type": "function", "function": {"name": "odd", "parameters": parameters, "strict": True}}]
    with pytest.raises(LazyLLMError, match="in the tool 'odd', the schema has 'patternProperties'"):
        model.llm.stream(CHAT, tools=given)
    out = model.answer('{"name": "odd", "arguments": {"ab": null}}' + END, CHAT, tools=given, tool_choice="required")
    assert out.tool_calls == [ToolCall("odd", {"ab": None})]


def test_a_call_spelt_in_an_answer_under_a_schema_stays_text(speaking):
    model, text = speaking(FAMILIES["glm"].template), '{"a": "<tool_call>clock</tool_call>"}'
    out = model.answer(text, CHAT, tools=tools(), response_format={"type": "json_object"})
    assert (out.text, out.tool_calls) == (text, [])


def test_a_stop_token_ends_the_answer_and_is_not_in_its_text(speaking):
    model = speaking(FAMILIES["hermes"].template)
    comma, extra = model.tokenizer.token_to_id(","), model.tokenizer.token_to_id("<extra>")
    out = model.answer(f"a{END}b,c", "Go", stop_token_ids=[comma], ignore_eos=True)
    assert (out.text, out.token_ids[-1], out.finish_reason) == ("ab", comma, "stop")
    assert model.answer("a<extra>b", CHAT, stop_token_ids=[extra], tools=tools(strict=True)).text == "a"
    for wrong in 3, ["3"], [-1], [272], [True]:
        with pytest.raises(LazyLLMError, match="stop_token_ids"):
            model.llm.stream("Go", stop_token_ids=wrong)
