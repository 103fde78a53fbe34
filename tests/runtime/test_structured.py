"""JSON under a schema, and tools."""

import json
import shutil
import sys

import jsonschema
import pytest
from transformers import AutoTokenizer

from benchmarks.schemas import SCHEMAS
from lazyllm_runtime import LLM, LazyLLMError, ToolCall
from lazyllm_runtime.decoding.sampling import Sampler
from tests.engines import on, watching
from tests.methods import encoded

CHAT = [{"role": "user", "content": "When is high tide?"}]
PLACE = {"$defs": {"side": {"enum": ["north", "south"]}}, "properties": {"side": {"$ref": "#/$defs/side"}}}
PLACE |= {"type": "object", "required": ["side"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PLACE}},
    {"type": "function", "function": {"name": "clock"}},
]
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"side": "north"}'}}
HISTORY = [*CHAT, {"role": "assistant", "content": None, "tool_calls": [CALL]}, {"role": "tool", "content": "Six."}]
CLOSERS = dict.fromkeys(encoded('"]},'), 3)
"""A random model would seldom end a string."""


def template(call):
    return (
        "{{ tools | tojson }}{% for message in messages %}[{{ message.role }}]{{ message.content }}"
        "{% for call in message.tool_calls %}" + call + "{% endfor %}{% endfor %}[assistant]"
    )


HERMES = template("<tool_call>\n{{ call.function | tojson }}</tool_call>")
LLAMA_3 = template('{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}')


def shaped(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


@pytest.fixture(scope="module")
def roomy(roomy_bundle):
    return LLM(roomy_bundle, threads=1)


@pytest.fixture
def with_template(roomy_bundle, tmp_path):
    def load(text):
        folder = shutil.copytree(roomy_bundle, tmp_path / "engines")
        (folder / "chat_template.jinja").write_text(text)
        return LLM(folder, threads=1)

    return load


@pytest.mark.parametrize("name", SCHEMAS)
def test_sampled_answers_fit_their_schema(roomy, name):
    options = {"temperature": 1, "seed": 0, "n": 4, "logit_bias": CLOSERS}
    answers = roomy.generate_batch([CHAT], 600, response_format=shaped(SCHEMAS[name]), **options)
    finished = [each.text for each in answers if each.finish_reason == "stop"]
    assert finished
    for text in finished:
        jsonschema.validate(json.loads(text), SCHEMAS[name])


def test_json_object_gives_an_object(roomy):
    out = roomy.generate(CHAT, 600, response_format={"type": "json_object"}, temperature=1, seed=0, logit_bias=CLOSERS)
    assert isinstance(json.loads(out.text), dict)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "colour"}, "colour"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"$ref": "other.json"}, "other.json"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"enum": list(range(20_000))}, "limit is 65536"),
        ({"const": float("nan")}, "not JSON"),
        ("object", "must be an object"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(llm, schema, message):
    with pytest.raises(LazyLLMError, match=message):
        llm.stream(CHAT, response_format=shaped(schema))


def test_an_enforced_number_with_a_huge_exponent_is_finite(roomy, monkeypatch):
    parameters = {"properties": {"x": {"type": "number"}}, "required": ["x"], "additionalProperties": False}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    script = iter(encoded('{"name": "f", "arguments": {"x": 1e999}}'))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    out = roomy.generate(CHAT, 99, tools=tools, tool_choice=tools[0])
    assert out.tool_calls == [ToolCall("f", {"x": sys.float_info.max})]


def test_a_required_or_named_tool_is_called_with_valid_arguments(roomy):
    options, valid = {"tools": TOOLS, "temperature": 3, "seed": 0, "n": 12}, [{"side": "north"}, {"side": "south"}]
    valid = [ToolCall("clock", {}), *(ToolCall("tide", each) for each in valid)]
    one = roomy.generate_batch([CHAT], 99, tool_choice="required", parallel_tool_calls=False, **options)
    assert {(each.text, each.finish_reason, len(each.tool_calls)) for each in one} == {("", "tool_calls", 1)}
    several = roomy.generate_batch([CHAT], 999, tool_choice="required", **options)
    assert max(len(each.tool_calls) for each in several) > 1
    assert all(call in valid for each in [*one, *several] for call in each.tool_calls)
    named = roomy.generate_batch([CHAT], 99, tool_choice={"function": {"name": "clock"}}, **options)
    assert all(each.tool_calls == valid[:1] for each in named)
    either = roomy.generate_batch([CHAT], 99, response_format=shaped(PLACE), parallel_tool_calls=False, **options)
    assert {each.finish_reason for each in either} == {"stop", "tool_calls"}
    assert all(each.tool_calls or ToolCall("tide", json.loads(each.text)) in valid for each in either)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (HERMES, 'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"side": "north"}}\n</tool_call>'),
        (LLAMA_3, '{"name": "tide", "parameters": {"side": "north"}}'),
    ],
)
def test_tools_go_to_the_template_and_a_call_in_its_format_is_parsed(
    with_template, checkpoint, monkeypatch, text, said
):
    llm, tokenizer = with_template(text), AutoTokenizer.from_pretrained(checkpoint)
    parsed = {**CALL, "function": {"name": "tide", "arguments": {"side": "north"}}}
    history = [*CHAT, {"role": "assistant", "content": "", "tool_calls": [parsed]}, HISTORY[2]]
    expected = tokenizer.apply_chat_template(history, TOOLS, chat_template=text, add_generation_prompt=True)
    assert llm.tokenize(HISTORY, tools=TOOLS) == expected.input_ids
    script = iter(encoded(said))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    *_, last = chunks = list(llm.stream(CHAT, 200, tools=TOOLS, parallel_tool_calls=False))
    assert last.tool_calls == last.completion.tool_calls == [ToolCall("tide", {"side": "north"})]
    assert "".join(chunk.text for chunk in chunks) == last.completion.text == "Wait." * (text is HERMES)
    assert last.completion.finish_reason == "tool_calls"


def test_a_template_that_knows_no_tools_is_told_of_them_and_another_format_is_refused(roomy, with_template):
    text = roomy._model.encoder.tokenizer.decode(roomy.tokenize(HISTORY, tools=TOOLS))
    for part in json.dumps(TOOLS[0]), '<tool_call>\n{"name": "tide", "arguments": {"side": "north"}}', "Six.":
        assert part in text
    other = with_template(template("[CALLS]{{ call.function.name }}"))
    with pytest.raises(LazyLLMError, match="a format that we do not read"):
        other.generate(CHAT, tools=TOOLS)
    assert other.generate(CHAT, 99, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).tool_calls


@pytest.mark.parametrize("policy", ["paper", {"routing": {"trusting": True}}])
def test_tool_definitions_are_never_pruned(roomy, policy):
    words = ["ferry", "bakery", "library", "school", "chapel"]
    passages = "\n\n".join(f"The {word} is old. " + f"People like the {word} very much. " * 7 for word in words)
    chat, depths = [{"role": "user", "content": f"{passages}\n\nHow old is the chapel?"}], []
    with watching(roomy, on(stepped=lambda each, _: depths.append(each.prompt.by_sent_token(each.depth)))):
        roomy.generate(chat, 1, policy, tools=TOOLS)
    end = roomy._model.encoder.tokenizer.decode(roomy.tokenize(chat, tools=TOOLS)).index("</tools>")
    assert depths[0][:end].min() == depths[0].max() > depths[0].min()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS * 65}, "limit is 128"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must"),
    ],
)
def test_bad_tools_are_refused(roomy, options, message):
    with pytest.raises(LazyLLMError, match=message):
        roomy.stream(CHAT, **options)
