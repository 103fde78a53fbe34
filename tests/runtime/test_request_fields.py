"""What clients send beside a prompt, and the limits on a request's size."""

import json
from types import SimpleNamespace

import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.server.api_errors import ApiError
from lazyllm_runtime.server.completion_request import read_request
from lazyllm_runtime.server.replies import Reply
from lazyllm_runtime.text.chat import render_chat
from lazyllm_runtime.text.content_parts import flattened
from lazyllm_runtime.text.tools import checked_tools

ASKING = {"role": "user", "content": "Hi"}
CACHED = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def read(llm):
    settings = SimpleNamespace(model_name="tiny", policy=Policy())
    return lambda **body: read_request(json.dumps(body).encode(), "messages" in body, settings, llm._model.manifest)


@pytest.mark.parametrize(
    "hints",
    [
        {"reasoning_effort": "low", "verbosity": "low", "prompt_cache_retention": "24h", "service_tier": "flex"},
        {"store": True, "prediction": {"content": "Hi"}, "stream_options": {"include_obfuscation": True}},
        {**CACHED, "thinking": {"type": "disabled"}, "provider_specific_fields": {}, "user": "someone"},
        {"cache_prompt": True, "id_slot": -1, "timings_per_token": True, "mirostat": 0, "mirostat_tau": 5.0},
        {"guided_decoding_backend": "xgrammar", "safe_prompt": False, "think": False},
        {"priority": 1, "request_id": "a", "bad_words": [], "spaces_between_special_tokens": True},
    ],
)
def test_a_hint_changes_nothing(read, hints):
    assert read(messages=[ASKING], **hints) == read(messages=[ASKING])


def test_hints_within_messages_and_tools_are_dropped(read):
    def chat(**hints):
        call = {"id": "a", "function": {"name": "clock", "arguments": "{}", **hints}, **hints}
        asking = {"role": "user", "content": [{"type": "text", "text": "Hi", **hints}], **hints}
        return read(messages=[asking, {"role": "assistant", "tool_calls": [call], **hints}])

    assert chat(**CACHED, provider_specific_fields={"refusal": None}, prompt_cache_breakpoint={"ttl": "30m"}) == chat()
    assert checked_tools([{"function": {"name": "clock", **CACHED}, **CACHED}]) == [{"function": {"name": "clock"}}]
    image = {"type": "image_url", "image_url": {"url": "data:", "detail": "original"}, **CACHED}
    assert flattened([image], "it", True)[1] == [{"type": "image_url", "image_url": {"url": "data:", "detail": "high"}}]


def test_thinking_parts_are_dropped_and_a_result_may_be_null(read, llm):
    def chat(parts, result):
        reply = {"role": "assistant", "content": [*parts, {"type": "text", "text": "a"}]}
        return [ASKING, reply, {"role": "tool", "content": result}]

    given = chat([{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "redacted_thinking"}], None)
    assert llm.tokenize(read(messages=given).prompts[0]) == llm.tokenize(given) == llm.tokenize(chat([], ""))


def test_a_refusal_and_reasoning_come_back_as_history(read, llm):
    def tokens(**reply):
        return llm.tokenize(read(messages=[ASKING, {"role": "assistant", **reply}]).prompts[0])

    assert tokens(refusal="No.") == tokens(content=[{"type": "refusal", "refusal": "No."}]) == tokens(content="No.")
    (chat,) = read(messages=[{"role": "assistant", "content": "a", "reasoning": "Hm."}]).prompts
    assert chat[0]["reasoning_content"] == "Hm."


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"safe_prompt": True}, "safe_prompt"),
        ({"mirostat": 2}, "mirostat"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"messages": [ASKING | {"audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [ASKING | {"prune": "no"}]}, "messages[0].prune"),
        ({"messages": [ASKING | {"prune": 0}]}, "messages[0].prune"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(read, change, param):
    with pytest.raises(ApiError) as refused:
        read(**{"messages": [ASKING]} | change)
    assert (refused.value.status, refused.value.body["error"]["param"]) == (400, param)


def test_prune_reaches_the_library_and_not_the_template(read, llm):
    (chat,) = read(messages=[ASKING | {"prune": False}, ASKING | {"prune": True}, ASKING]).prompts
    assert [message.get("prune") for message in chat] == [False, True, None]
    assert json.loads(render_chat("{{ messages | tojson }}", [ASKING | {"prune": False}], {})) == [ASKING]
    with pytest.raises(LazyLLMError, match="'prune' in chat message 1 must be True or False, not 'no'"):
        llm.generate([ASKING, ASKING | {"prune": "no"}], 1)


def test_too_many_messages_are_refused_before_any_is_read(read, llm):
    assert len(read(messages=[ASKING] * 10_000).prompts[0]) == 10_000
    with pytest.raises(ApiError, match="messages has 10001 items, and the limit is 10000"):
        read(messages=[{}] * 10_001)
    with pytest.raises(LazyLLMError, match="10001 messages, and the limit is 10000"):
        llm.generate([{}] * 10_001)


def test_an_echo_is_built_once_for_a_prompt_and_has_a_limit(read, llm, monkeypatch):
    def reply_to(**body):
        request = read(echo=True, max_tokens=1, temperature=0, **body)
        maker = RequestMaker(llm._model, request.options, n=request.n)
        generations = [each for prompt in request.prompts for each in maker.generations(prompt, 1, "dense")]
        return Reply(request, "tiny", llm._model, generations), generations

    rows, rivals = [], Reply._rivals
    monkeypatch.setattr(Reply, "_rivals", lambda self, logprob: rows.append(logprob) or rivals(self, logprob))
    reply, generations = reply_to(prompt=["tide", "ferry"], n=3, logprobs=2)
    for index, chunk in enumerate(llm._model.engine.results(generations)):
        reply.add(index, chunk)
    tables = [choice["logprobs"] for choice in reply.whole()["choices"]]
    assert len(rows) == len("tide") + len("ferry") + 6
    assert ["".join(each["tokens"][1:-1]) for each in tables] == ["tide"] * 3 + ["ferry"] * 3
    assert [each["text_offset"] for each in tables[3:]] == [[0, 0, 1, 2, 3, 4, 5]] * 3
    with pytest.raises(ApiError, match=f"is {6 * 151 * 128 * 21}, and the limit is 2097152"):
        reply_to(prompt=["x" * 150] * 6, n=128, logprobs=20)
