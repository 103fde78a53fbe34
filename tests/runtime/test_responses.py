"""/v1/responses, and thoughts in a chat, through the real clients. The server runs in this process, on loopback."""

import asyncio
import importlib
import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import uvicorn
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.decoding.decoder import Decoder
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.server.app import create_app
from lazyllm_runtime.server.completion_request import read_request
from lazyllm_runtime.server.response_request import read_response_request
from lazyllm_runtime.server.service import Service
from lazyllm_runtime.server.settings import Settings
from lazyllm_runtime.server.standalone import listen
from tests.call_templates import END, FAMILIES, PORT, Speaker, dressed, tools
from tests.passages import PASSAGES, QUESTION, numbered

FAMILY = FAMILIES["hermes"]
TOOLS = [{"type": "function", "strict": False, "parameters": None, **each["function"]} for each in tools()]
SAID = f"<think>Hm, é.</think>Wait.{FAMILY.said}{END}"


@pytest.fixture(scope="module")
def settings(spacious_bundle, tmp_path_factory):
    bundle = dressed(spacious_bundle, tmp_path_factory.mktemp("served"), FAMILY.template, FAMILY.tokens)
    return Settings(bundle, "m", Policy(), None, 4, 2**20, None, EngineSettings(threads=1, prefix_cache_mb=8))


@pytest.fixture(scope="module")
def service(settings):
    return Service(settings)


@pytest.fixture(scope="module")
def client(service):
    server = uvicorn.Server(uvicorn.Config(create_app(service), log_config=None, lifespan="off"))
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        pool.submit(server.run, [listener])
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as made:
                yield made
        finally:
            server.should_exit = True


@pytest.fixture
def model(settings, monkeypatch):
    return Speaker(settings.folder, monkeypatch)


def _without_ids(response):
    return [each.model_dump(exclude={"id", "call_id"}, exclude_none=True) for each in response.output]


def test_a_response_and_its_stream_hold_what_a_chat_does(client, model):
    asked = {"model": "m", "input": "When?", "instructions": "Be brief.", "tools": TOOLS}
    model.say(SAID * 4)
    whole = Response.model_validate(client.responses.with_raw_response.create(**asked).http_response.json())
    thought, message, tide, clock = whole.output
    assert (whole.status, thought.content[0].text, whole.output_text) == ("completed", "Hm, é.", "Wait.")
    assert (json.loads(tide.arguments), clock.name, message.status) == (PORT, "clock", "completed")

    raw = list(client.responses.create(**asked, stream=True))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python([each.to_dict() for each in raw])
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output, events[-1].type) == (
        "response.created",
        [],
        "response.completed",
    )
    assert _without_ids(events[-1].response) == _without_ids(whole)
    assert [each.item for each in events if each.type == "response.output_item.done"] == events[-1].response.output
    for kind, text in (
        ("reasoning_text", "Hm, é."),
        ("output_text", "Wait."),
        ("function_call_arguments", tide.arguments + "{}"),
    ):
        assert "".join(each.delta for each in events if each.type == f"response.{kind}.delta") == text

    chat = {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}],
    }
    chat["tools"] = [
        {
            "type": "function",
            "function": {name: value for name, value in each.items() if name != "type" and value is not None},
        }
        for each in TOOLS
    ]
    reply = client.chat.completions.create(**chat)
    assert (reply.choices[0].message.reasoning_content, reply.choices[0].message.content) == ("Hm, é.", "Wait.")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        whole.usage.input_tokens,
        whole.usage.output_tokens,
    )
    assert reply.usage.prompt_tokens_details.cached_tokens >= whole.usage.input_tokens - 1
    thinking = reply.usage.completion_tokens_details.reasoning_tokens
    assert thinking == whole.usage.output_tokens_details.reasoning_tokens == len("<think>Hm, é.".encode())
    deltas = [each.choices[0].delta for each in client.chat.completions.create(**chat, stream=True)]
    assert "".join(getattr(each, "reasoning_content", "") for each in deltas) == "Hm, é."


def test_output_that_is_sent_back_becomes_one_reply(client, model, service):
    model.say(SAID)
    output = [each.to_dict() for each in client.responses.create(model="m", input="When?", tools=TOOLS).output]
    results = [{"type": "function_call_output", "call_id": each["call_id"], "output": "Six."} for each in output[2:]]
    hidden = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "abc"}
    asking = {"role": "user", "content": "When?"}
    hints = {
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low"},
        "text": {"verbosity": "low"},
    }
    body = {"input": [asking, *output, *results, hidden, asking], **hints}
    calls = [
        {"id": each["call_id"], "function": {"name": each["name"], "arguments": each["arguments"]}}
        for each in output[2:]
    ]
    reply = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm, é.", "tool_calls": calls}
    chat = [asking, reply, *({"role": "tool", "tool_call_id": each["id"], "content": "Six."} for each in calls), asking]
    served = service.settings, service.manifest
    expected = read_request(json.dumps({"messages": chat}).encode(), True, *served).prompts
    assert read_response_request(json.dumps(body).encode(), *served).prompts == expected


def test_structured_output_logprobs_and_an_answer_that_is_cut_short(client, model):
    class Tide(BaseModel):
        hour: int

    model.say('<think>Hm.</think>{"hour": six6}')
    with client.responses.stream(model="m", input="When?", text_format=Tide) as stream:
        assert stream.get_final_response().output_parsed == Tide(hour=6)
    model.say("Six o'clock")
    cut = client.responses.create(model="m", input="When?", max_output_tokens=3, top_logprobs=2)
    assert (cut.status, cut.incomplete_details.reason, cut.output[0].status) == (
        "incomplete",
        "max_output_tokens",
        "incomplete",
    )
    assert [(each.token, len(each.top_logprobs)) for each in cut.output[0].content[0].logprobs] == [
        ("S", 2),
        ("i", 2),
        ("x", 2),
    ]
    model.say("ab")
    stopping = {"stop_token_ids": [model.tokenizer.token_to_id("a")]}
    empty = client.responses.create(model="m", input="When?", extra_body=stopping)
    assert (empty.status, empty.output[0].content[0].text) == ("completed", "")


def test_dropped_passages_are_named_by_their_item(client, model):
    model.say(END)
    given = [{"role": "user", "content": f"{numbered(PASSAGES)}\n\n{QUESTION}"}]
    policy = {"routing": {"trusting": True}, "min_prompt_tokens": 0}
    usage = client.responses.create(
        model="m", instructions="Be brief.", input=given, extra_body={"policy": policy}
    ).usage
    assert {each["item"] for each in usage.input_tokens_details.dropped} == {0}


def test_a_stream_that_fails_ends_with_the_cause(client, model, monkeypatch):
    chunks, next_chunk = iter("a"), Decoder.next_chunk

    def once(self, logits):
        if not next(chunks, None):
            raise LazyLLMError("it broke")
        return next_chunk(self, logits)

    monkeypatch.setattr(Decoder, "next_chunk", once)
    *_, last = client.responses.create(model="m", input="When?", stream=True)
    assert (last.type, last.response.status, last.response.error.message) == ("response.failed", "failed", "it broke")


@pytest.mark.parametrize(
    ("change", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "previous_response_id needs stored responses"),
        ({"conversation": "conv_1"}, "conversation", "stored"),
        ({"store": True}, "store", "stored"),
        ({"background": True}, "background", "stored"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "item_reference"),
        ({"input": [{"id": "msg_1"}]}, "input[0].role", "required"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "web_search_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type", "input_file"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "only text"),
        ({"input": None}, "input", "required"),
        ({"input": "a" * 5000}, "input", "context"),
        ({"tools": [{"type": "web_search"}]}, "tools", "web_search"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "other"}}, "tool_choice", "not among"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format", "colour"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "text.format lacks the field 'schema'"),
        ({"tools": [{"type": "function"}]}, "tools", r"tools\[0\] lacks the field 'name'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice", "tool_choice lacks the field 'name'"),
        ({"n": 2}, "n", "not implemented"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(client, change, param, words):
    with pytest.raises(openai.BadRequestError, match=words) as refused:
        client.responses.create(model="m", input="When?", extra_body=change)
    assert refused.value.param == param


def test_no_response_can_be_fetched(client):
    for ask in client.responses.retrieve, client.responses.delete, client.responses.cancel:
        with pytest.raises(openai.NotFoundError, match="stored responses"):
            ask("resp_1")
    for ask in client.responses.compact, client.responses.input_tokens.count:
        with pytest.raises(openai.NotFoundError, match="is not implemented"):
            ask(model="m", input="When?")


@pytest.fixture
def agent_clients():
    """Importing takes seconds, which other workers need not spend."""
    return importlib.import_module("samples.agent_clients")


def _calling(name, **arguments):
    return f"<think>Hm.</think><tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>{END}"


def _run(client, agent, **options):
    async def run():
        async with openai.AsyncOpenAI(base_url=client.base_url, api_key="unused", max_retries=0) as own:
            return await agent(own, "m", **options)

    return asyncio.run(run())


@pytest.mark.parametrize("stream", [False, True])
def test_the_agents_sdk_takes_five_turns(client, model, agent_clients, capsys, stream):
    colours = "red", "green", "blue", "white"
    model.say("".join(_calling("open_box", colour=each) for each in colours) + f"In the white box.{END}")
    assert _run(client, agent_clients.with_agents_sdk, stream=stream) == ("In the white box.", 5)
    assert capsys.readouterr().out.split() == [f"open_box({each!r})" for each in colours]


def test_pydantic_ai_calls_a_tool_and_gets_its_type(client, model, agent_clients):
    model.say(_calling("open_box", colour="white") + _calling("final_result", box="white"))
    assert _run(client, agent_clients.with_pydantic_ai) == (agent_clients.Finding(box="white"), 2)
