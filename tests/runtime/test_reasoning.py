"""A reasoning model's thought comes apart from its answer, and is free whatever holds the answer."""

import json

import pytest

from lazyllm_runtime import ToolCall
from lazyllm_runtime.audit import outcomes
from lazyllm_tools.run_command import run_prompt
from tests.call_templates import END, FAMILIES, OBJECT, THOUGHT, template, tools

CHAT = [{"role": "user", "content": "When is high tide?"}]
HOUR = {"type": "object", "properties": {"hour": {"enum": [6]}}, "required": ["hour"], "additionalProperties": False}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"schema": HOUR}}}
SWITCHED = "[assistant]{{ {'open': '<think>\\n', 'shut': '<think></think>\\n'}.get(mode, '') }}"
THINKER = template(f"<tool_call>{OBJECT}</tool_call>", thought=THOUGHT, reply=SWITCHED)
HARMONY = FAMILIES["harmony"]
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
FORMS = {
    "text": (THINKER, "", "\n<think>\n", "\n</think>\n\n"),
    "special": (THINKER, "<think> </think>", "<think>", "</think>"),
    "harmony": (HARMONY.template, HARMONY.tokens, "<|channel|>analysis<|message|>", FINAL),
    "gemma": (template(start="{# <|channel>thought #}"), "<|channel> <channel|>", "<|channel>thought\n", "<channel|>"),
    "mistral": (template(), "[THINK] [/THINK]", "[THINK]", "[/THINK]"),
    "seed": (template(start="<seed:think>"), "", "<seed:think>", "</seed:think>"),
    "cohere": (template(), "<|START_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_thought_comes_apart_and_a_schema_holds_only_the_answer(speaking, name):
    text, tokens, opening, closing = FORMS[name]
    model, thought = speaking(text, tokens), "Is it {6}?\n\nYes </b>."
    for options, answer in ({}, "At six.\n"), (SHAPED, '{"hour": 6}'), ({"tools": tools(strict=True)}, "At six."):
        out = model.answer(opening + thought + closing + answer + END, CHAT, **options)
        assert (out.reasoning, out.text, out.finish_reason, model.skipped) == (thought, answer, "stop", 0)
    assert json.loads(model.answer(opening + thought + closing + "At six.", CHAT, **SHAPED).text) == {"hour": 6}
    out = model.answer('{"hour": 6}', CHAT, **SHAPED)
    assert (out.reasoning, out.text) == (None, '{"hour": 6}')


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}, SHAPED], ids=["auto", "required", "schema"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_that_is_only_weighed_is_not_made(speaking, strict, options):
    weighed = '<tool_call>{"name": "tide", "arguments": {"days": 99}}</tool_call>'
    said = f'<think>{weighed} No.</think>\n<tool_call>{{"name": "clock", "arguments": {{}}}}</tool_call>'
    out = speaking(THINKER).answer(said, CHAT, tools=tools(strict), parallel_tool_calls=False, **options)
    assert (out.reasoning, out.text, out.tool_calls) == (f"{weighed} No.", "", [ToolCall("clock", {})])


def test_a_template_may_open_the_thought_or_shut_it(speaking):
    model, opened, shut = speaking(THINKER), *({"chat_template_kwargs": {"mode": each}} for each in ("open", "shut"))
    out = model.answer('Hm.</think>{"hour": 6}', CHAT, **opened, **SHAPED)
    assert (out.reasoning, out.text) == ("Hm.", '{"hour": 6}')
    out = model.answer("Hm, so", CHAT, 3, **opened)
    assert (out.reasoning, out.text, out.finish_reason) == ("Hm,", "", "length")
    assert outcomes.said(out) == "Hm,"  # Or an audit would find any two such answers the same.
    out = model.answer("<think>Hm.", CHAT, **shut, **SHAPED)
    assert (out.reasoning, json.loads(out.text)) == (None, {"hour": 6})
    begun = [*CHAT, {"role": "assistant", "content": "<think>Hm"}]
    out = model.answer(f", so.</think>Six.{END}", begun, continue_final_message=True)
    assert (out.reasoning, out.text) == (", so.", "Six.")


def test_tags_are_text_later_in_an_answer_after_a_plain_prompt_and_in_other_models(speaking):
    tagged = "<think>a</think>b"
    for text, prompt, said in (THINKER, CHAT, f"Write {tagged}"), (THINKER, "Go", tagged), (template(), CHAT, tagged):
        out = speaking(text).answer(said + END, prompt)
        assert (out.reasoning, out.text) == (None, said)


def test_harmony_goes_on_after_a_message_and_ends_at_its_own_tokens(speaking):
    model = speaking(HARMONY.template, HARMONY.tokens)
    said = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
    said += "<|start|>assistant<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>more"
    for strict in False, True:
        out = model.answer(said, CHAT, tools=tools(strict))
        assert (out.reasoning, out.text, out.tool_calls) == ("Hm.", "Wait.", [ToolCall("clock", {})])
    assert model.answer("<|channel|>final<|message|>Six.<|return|>more", CHAT).text == "Six."


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_a_thought_goes_back_under_the_name_that_the_template_reads(speaking, field):
    refusing = (
        "{% for m in messages if m.thinking and m.content %}{{ raise_exception('one or the other') }}{% endfor %}"
    )
    call = {"id": "a", "function": {"name": "clock"}}
    for text, content, is_kept in (
        (THINKER, "So.", True),
        (HARMONY.template, "", True),
        (refusing + HARMONY.template, "So.", False),
    ):
        model, reply = speaking(text), {"role": "assistant", "content": content, field: "Hm.", "tool_calls": [call]}
        prompt = model.tokenizer.decode(model.llm.tokenize([*CHAT, reply, {"role": "tool", "content": "Six."}]))
        assert ("Hm." in prompt, "clock" in prompt, "<tool_response>" in prompt) == (is_kept, True, False)


def test_the_command_prints_the_thought_on_standard_error(speaking, capsys):
    model = speaking(THINKER)
    model.say(f"<think>Hm.</think>Six.{END}")
    run_prompt(model.bundle, "When?", chat=True, threads=1)
    assert capsys.readouterr() == ("Six.\n", "Hm.\n")
