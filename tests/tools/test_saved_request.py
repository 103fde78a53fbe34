"""`lazyllm-run --messages`, given the body of a request."""

import json

import pytest

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_tools.run_command import run_prompt

CHAT = [{"role": "user", "content": "What time is it?"}]
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@pytest.fixture
def run(roomy_bundle, tmp_path, capsys):
    def run(request, **flags):
        (tmp_path / "request.json").write_text(json.dumps({"messages": CHAT} | request))
        run_prompt(roomy_bundle, messages=tmp_path / "request.json", threads=1, **flags)
        return capsys.readouterr().out

    return run


def test_tools_are_used_and_calls_are_printed(run):
    request = {"tools": TOOLS, "tool_choice": {"function": {"name": "clock"}}, "max_tokens": 99}
    assert run(request) == '{"name": "clock", "arguments": {}}\n'
    assert json.loads(run(request, as_json=True))["tool_calls"] == [{"name": "clock", "arguments": {}}]


@pytest.mark.parametrize(
    ("request_", "is_noted"),
    [
        ({"tools": TOOLS, "tool_choice": "required"}, True),
        ({"response_format": {"type": "json_object"}}, True),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "clock"}}, "max_tokens": 99}, False),
        ({"response_format": {"type": "text"}}, False),
    ],
)
def test_a_call_or_json_that_is_cut_short_gets_a_note(roomy_bundle, tmp_path, capsys, request_, is_noted):
    (tmp_path / "request.json").write_text(json.dumps({"messages": CHAT, "max_tokens": 1} | request_))
    run_prompt(roomy_bundle, messages=tmp_path / "request.json", threads=1)
    assert ("cut short" in capsys.readouterr().err) == is_noted


def test_options_are_used_and_flags_win(run, roomy_bundle):
    llm, chat = LLM(roomy_bundle, threads=1), [{"role": "system", "content": "Be brief.", "prune": False}, *CHAT]
    request = {"temperature": 1, "seed": 3, "top_k": -1, "logit_bias": {"9": 4}, "max_completion_tokens": 5}
    request |= {"policy": "paper", "logprobs": True, "top_logprobs": 2, "model": "any", "n": 1, "verbosity": "low"}
    request["messages"] = [chat[0] | {"role": "developer"}, *CHAT]
    for flags, length, seed in ({}, 5, 3), ({"max_new_tokens": 7, "seed": 4}, 7, 4):
        found = json.loads(run(request, as_json=True, **flags))
        expected = llm.generate(chat, length, "paper", temperature=1, seed=seed, logit_bias={9: 4})
        assert (found["token_ids"], found["stats"]["route"]) == (expected.token_ids, expected.stats.route)
        assert [len(each["top"]) for each in found["logprobs"]] == [2] * length


def test_documents_are_used(run):
    request = {"documents": ["It is noon.", {"title": "Tides", "text": "At six."}], "top_documents": 2, "max_tokens": 1}
    assert sorted(json.loads(run(request, as_json=True))["documents"]) == [0, 1]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"n": 2}, "'n'"),
        ({"messages": CHAT * 10_001}, "json has 10001 messages, and the limit is 10000"),
        ({"functions": TOOLS}, "'functions'"),
        ({"temprature": 1}, "'temprature'"),
        ({"logprobs": True}, "logprobs, which only --json"),
        ({"top_logprobs": 2}, "top_logprobs needs"),
        ({"max_tokens": "5"}, "max_tokens must"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"documents": [{"text": 1}]}, r"documents\[0\]"),
        ({"messages": [CHAT[0] | {"function_call": {"name": "clock"}}]}, r"messages\[0\].function_call"),
        ({"messages": [CHAT[0] | {"prune": ""}]}, "'prune' in chat message 0"),
    ],
)
def test_a_field_that_cannot_be_used_is_named(run, request_, message):
    with pytest.raises(LazyLLMError, match=message):
        run(request_)
