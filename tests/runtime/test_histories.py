"""Templates that refuse what clients send, and templates whose calls only look like ones that we read."""

import copy

import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.text.call_formats import GRANITE, HERMES, LFM2, LLAMA_3
from lazyllm_runtime.text.content_parts import as_parts, flattened
from lazyllm_runtime.text.prompts import PromptEncoder

TOOLS = [{"type": "function", "function": {"name": "f"}}]
NAMED = "{{ call.function.name }}{{ call.function.arguments or '' }}"


def said(role, text="", **more):
    return {"role": role, "content": text, **more}


def calling(*names, arguments="{}"):
    calls = [{"id": f"call_{name}", "function": {"name": name, "arguments": arguments}} for name in names]
    return said("assistant", None, tool_calls=calls)


def result(name):
    return said("tool", name.upper(), tool_call_id=f"call_{name}")


def template(refuses="false", call=NAMED, start=""):
    return (
        start + "{% for m in messages %}{% set before = loop.previtem.role if loop.index0 else '' %}"
        "{% if " + refuses + " %}{{ raise_exception('refused') }}{% endif %}[{{ m.role[0] }}]{{ m.content }}"
        "{% for call in m.tool_calls %}" + call + "{% endfor %}{% endfor %}[a]"
    )


@pytest.fixture
def encoder(llm):
    def with_template(text):
        found = copy.copy(llm._model.encoder)
        vars(found).pop("tool_template", None)
        found._chat_template = text
        return found

    return with_template


def text_of(encoder: PromptEncoder, chat, **options):
    given = copy.deepcopy(chat)
    text = encoder.tokenizer.decode(encoder.encode(given, chat=options))
    assert given == chat
    return text


ASKING, RULE = said("user", "q"), said("system", "r")
TWO_CALLS = [ASKING, calling("f", "g"), result("g"), result("f")]
SEVERAL = "m.tool_calls and m.tool_calls | length > 1"


@pytest.mark.parametrize(
    ("refuses", "chat", "text"),
    [
        ("false", [*TWO_CALLS, ASKING, ASKING, RULE], "[u]q[a]fg[t]F[t]G[u]q[u]q[s]r"),
        (SEVERAL, [ASKING, *TWO_CALLS, ASKING], "[u]q[u]q[a]f[t]F[a]g[t]G[u]q"),
        (SEVERAL, [*TWO_CALLS[:2], said("tool", "F"), said("tool", "G")], "[u]q[a]f[t]F[a]g[t]G"),
        ("m.role == before", [ASKING, ASKING, said("assistant", None), ASKING], "[u]q\n\nq[a][u]q"),
        ("m.role == 'system' and before", [RULE, RULE, ASKING, RULE], "[s]r\n\nr[u]q[u]r"),
        ("m.role in ('system', before)", [RULE, ASKING], "[u]r\n\nq"),
        ("m.role == 'assistant' and not before", [said("assistant", "hi"), ASKING], "[u]...[a]hi[u]q"),
        ("not (m.content or m.tool_calls)", [ASKING, said("assistant", None), ASKING], "[u]q[a]...[u]q"),
        ("m.role == 'user' and before == 'tool'", [*TWO_CALLS, ASKING], "[u]q[a]fg[t]F[t]G[a]...[u]q"),
        ("m.role == 'tool' and not before", [result("f")], "[u]...[t]F"),
        ("m.role == 'tool' and before == 'user'", [ASKING, result("f")], "[u]q[u]<tool_response>\nF\n</tool_response>"),
        ("false", [ASKING, calling("f", arguments='{"a": ')], "[u]q[a]f{'arguments': '{\"a\": '}"),
        ("false", [ASKING, calling("f", arguments="[1]")], "[u]q[a]f{'arguments': [1]}"),
    ],
)
def test_a_history_gets_only_the_changes_that_its_template_needs(encoder, refuses, chat, text):
    assert text_of(encoder(template(refuses)), chat) == text + "[a]"


def test_results_written_as_text_are_in_the_order_of_their_calls(encoder):
    text = text_of(encoder(template().replace("in messages", "in messages if m.role != 'tool'")), TWO_CALLS)
    assert text.endswith("[u]<tool_response>\nF\n</tool_response>\n<tool_response>\nG\n</tool_response>[a]")


def test_a_template_that_writes_only_the_first_call_gets_one_a_turn(encoder):
    first_only = template(call="{% if loop.first %}" + NAMED + "{% endif %}")
    assert text_of(encoder(first_only), TWO_CALLS) == "[u]q[a]f[t]F[a]g[t]G[a]"


def test_new_ids_still_tie_results_to_their_calls(encoder):
    text = template("m.role == 'tool' and m.tool_call_id | length != 9", NAMED + "{{ call.id }} ")
    text = text_of(encoder(text.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_call_id }} ")), TWO_CALLS)
    _, _, first, second, *results, _ = text.split()
    assert first[1:] != second[1:]
    assert results == [f"[t]F{first[1:]}", f"[t]G{second[1:]}"]


def test_a_template_may_need_a_tools_optional_fields_or_refuse_everything(encoder):
    start = "{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}"
    assert text_of(encoder(template(start=start)), [ASKING], tools=TOOLS) == "f[u]q[a]"
    with pytest.raises(LazyLLMError, match="template failed: refused"):
        encoder(template("true")).encode([ASKING])


def test_text_may_be_put_next_to_an_image():
    text, _ = flattened([{"type": "image"}], "it", takes_images=True)
    assert as_parts(f"a{text}b") == [{"type": "text", "text": "a"}, {"type": "image"}, {"type": "text", "text": "b"}]


WHOLE, LISTED = "{{ call.function | tojson }}", "{{ tools | tojson }}"
BARE = '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'


@pytest.mark.parametrize(
    ("start", "call", "expected"),
    [
        (LISTED, f"<tool_call>{WHOLE}</tool_call>", HERMES),
        (LISTED + '<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>', "", HERMES),
        ("", "", HERMES),
        (LISTED, BARE, LLAMA_3),
        (LISTED + "Reply with <|tool_call|> and a list.", "", GRANITE),
        (LISTED + "Reply with <|function_call|> and a list.", "", None),
        (LISTED, "", HERMES),
        (LISTED + "Answer with a JSON list of calls.", "", None),
        ("<|tool_list_start|>" + LISTED, "", LFM2),
        (LISTED + "<tool_call>{name}<arg_key>{key}</arg_key></tool_call>", "", None),
        (LISTED + "<tool_call>{name}</tool_call>", f"<tool_call>{NAMED}</tool_call>", None),
        (LISTED, f"<tool_call>[{WHOLE}]</tool_call>", GRANITE),
        (LISTED, "<tool_call>{{ call | tojson }}</tool_call>", None),
        (LISTED, f"<tool_call>{BARE.replace('parameters', 'args')}</tool_call>", None),
        (LISTED, f"[CALLS]{BARE}", None),
    ],
)
def test_a_format_counts_only_if_its_calls_can_be_read(encoder, start, call, expected):
    assert encoder(template(call=call, start=start)).tool_template.call_format == expected
