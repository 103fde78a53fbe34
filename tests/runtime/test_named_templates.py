"""A checkpoint with a template for tools beside its default one, and templates that always loop over tools."""

import pytest
from transformers import AutoTokenizer

from lazyllm_export import export
from lazyllm_runtime import LLM
from lazyllm_runtime.text.chat import render_chat, single_template
from tests.checkpoints import CHAT_TEMPLATE, make_checkpoint

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]
TOOL_USE = (
    "\n{% macro named(tool) %}({{ tool.function.name }}){% endmacro %}"
    "{% for tool in tools %}{{ named(tool) }}{% endfor %}{% set messages = messages[-1:] %}{{ messages[0].content }}\n"
)


def test_tool_use_is_exported_and_chosen_as_in_transformers(tmp_path):
    checkpoint = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1)
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    tokenizer.chat_template = {"default": CHAT_TEMPLATE, "tool_use": TOOL_USE, "rag": "unused"}
    tokenizer.save_pretrained(checkpoint)
    export(checkpoint, tmp_path / "engines", target="onnxruntime")
    llm = LLM(tmp_path / "engines", threads=1)
    for tools in None, TOOLS:
        expected = tokenizer.apply_chat_template(CHAT, tools, add_generation_prompt=True).input_ids
        assert llm.tokenize(CHAT, tools=tools) == expected
        assert llm.generate(CHAT, 1, tools=tools).stats.prompt_tokens == len(expected)


@pytest.mark.parametrize("edge", ["", "\n", "\n\n", "\r\n", "\n  ", "  {% if true %}x{% endif %}\n", "{{- 'x' -}} "])
def test_joining_keeps_the_white_space_at_each_end(edge):
    named = {"default": f"{edge}a{edge}", "tool_use": f"{edge}b{edge}"}
    for name, tools in ("default", None), ("tool_use", TOOLS):
        assert render_chat(single_template(named), CHAT, {"tools": tools}) == render_chat(named[name], CHAT, {})


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (single_template({"tool_use": TOOL_USE}), "\nHi"),
        ("{{ tools | length }}{% for each in documents %}?{% endfor %}", "0"),
        ("{{ tools is none }}{% for each in documents %}?{% endfor %}", "True"),
    ],
)
def test_a_template_may_loop_over_what_the_request_lacks(template, text):
    assert render_chat(template, CHAT, {}) == text
