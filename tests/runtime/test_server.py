import json
import math
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest
from fastapi.testclient import TestClient
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.server.completion_request import read_request
from lazyllm_runtime.server.settings import LogLevel
from lazyllm_tools.serve_command import serve_bundle
from samples import service
from tests.checkpoints import CONTEXT, LAYERS, random_prompt
from tests.commands import command
from tests.methods import DOCUMENTS, PREAMBLE, QUESTION
from tests.servers import in_process, logged, running, wait_for

PROMPT = "A confidential remark about the harbour at dawn"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": PROMPT}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SLOW = {"prompt": "Hi", "max_tokens": 1000, "temperature": 0, "policy": "dense"}


@pytest.fixture(scope="module")
def server(bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    for name in "policy.json", "default":
        (folder / name).write_text('{"cuts": [{"layer": 0, "keep": 0.1}]}')
    cors = "--cors-origin", "https://Example.com/"
    with running(bundle, folder, "--threads", "1", "--max-body-mb", "0.1", "--policy", "paper", *cors) as started:
        yield started
        log = started.log.read_text()
        assert (log.count("\n"), "harbour" in log) == (1 + len(logged(log)), False)  # Its address, and no prompt.


def test_models_and_probes(server):
    (model,) = server.client().models.list()
    assert server.client().models.retrieve(model.id) == Model.model_validate(model.to_dict())
    assert [server.fetch(path)[0] for path in ("/health", "/ready")] == [200, 200]
    assert "base URL ends in /v1" in server.fetch("/models")[1]
    with pytest.raises(openai.NotFoundError, match=server.model) as missing:
        server.client().completions.create(model="gpt-4", prompt="Hi")
    assert missing.value.code == "model_not_found"
    for path, status in ("/v1/embeddings", 404), (CHAT, 405):
        found, body = server.fetch(path)
        assert (found, path in json.loads(body)["error"]["message"]) == (status, True)


@pytest.mark.parametrize("policy", ["dense", "default", {"cuts": [{"layer": 1, "keep": 0.3}]}, None])
def test_a_completion_is_the_librarys(server, llm, policy):
    expected = llm.generate(PROMPT, 16, policy or "paper")
    asked = {"model": server.model, "prompt": PROMPT, "temperature": 0, "extra_body": {"policy": policy}}
    whole = Completion.model_validate(server.client().completions.create(**asked).to_dict())
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == (expected.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected.stats.prompt_tokens, 16)
    *pieces, last = server.client().completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert "".join(piece.choices[0].text for piece in pieces) == expected.text
    assert [piece.choices[0].finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    cached_layers = LAYERS if policy in ("dense", "default") else 2  # Up to the first cut.
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) * cached_layers // LAYERS


def test_a_chat_is_the_librarys(server, llm):
    expected = llm.generate(MESSAGES, CONTEXT, "paper", temperature=1, seed=7)
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, MESSAGES[1]]
    whole = server.client().chat.completions.create(model=server.model, messages=parts, seed=7)
    assert ChatCompletion.model_validate(whole.to_dict()).choices[0].message.content == expected.text
    stream = server.client().chat.completions.create(model=server.model, messages=MESSAGES, seed=7, stream=True)
    pieces = [ChatCompletionChunk.model_validate(piece.to_dict()) for piece in stream]
    assert (pieces[0].choices[0].delta.role, len({piece.id for piece in pieces})) == ("assistant", 1)
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == expected.text
    again = [*MESSAGES, whole.choices[0].message.model_dump() | {"content": "Yes.", "annotations": []}, MESSAGES[0]]
    reply = server.client().chat.completions.create(model=server.model, messages=again, max_completion_tokens=3)
    assert reply.usage.completion_tokens == 3


def test_stop_seed_token_ids_and_options_that_ask_for_nothing(server, llm):
    def complete(**options):
        return server.client().completions.create(model=server.model, max_tokens=40, **options).choices[0]

    token_ids = random_prompt(20)
    text = llm.generate(token_ids, 40, "paper").text
    stop = next(letter for letter in text[5:] if letter.isascii())
    stopped = complete(prompt=[token_ids], top_p=0, stop=[stop], n=1, echo=False, logit_bias={}, presence_penalty=0.0)
    assert (stopped.text, stopped.finish_reason) == (text.partition(stop)[0], "stop")
    first, same, other = (complete(prompt=[PROMPT], seed=seed, user="someone").text for seed in (-5, -5, 6))
    assert first == same != other


@pytest.mark.parametrize(
    ("path", "change", "param"),
    [
        (COMPLETIONS, {"n": 129}, "n"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"unknown": 2}, "unknown"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"logprobs": True}, "logprobs"),
        (COMPLETIONS, {"frequency_penalty": 2.5}, "frequency_penalty"),
        (COMPLETIONS, {"repetition_penalty": 0}, "repetition_penalty"),
        (COMPLETIONS, {"logit_bias": {"999": 1}}, "logit_bias"),
        (COMPLETIONS, {"logit_bias": {"a": 1}}, "logit_bias"),
        (COMPLETIONS, {"speculate": "fast"}, "speculate"),
        (COMPLETIONS, {"cache_salt": ""}, "cache_salt"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens"),
        (COMPLETIONS, {"stream_options": {"colour": 1}}, "stream_options.colour"),
        (COMPLETIONS, {"colour\ud800": 1}, "colour\ud800"),
        (COMPLETIONS, {"prompt": ["a", 5]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "prompt"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, "prompt"),
        (COMPLETIONS, {"prompt": [10**6]}, "prompt"),
        (COMPLETIONS, {"prompt": MESSAGES}, "prompt"),
        (COMPLETIONS, {"max_tokens": "5"}, "max_tokens"),
        (COMPLETIONS, {"temperature": float("nan")}, "temperature"),
        (COMPLETIONS, {"top_p": 2}, "top_p"),
        (COMPLETIONS, {"stop": list("abcde" * 13)}, "stop"),
        (COMPLETIONS, {"stream": "yes"}, "stream"),
        (COMPLETIONS, {"policy": "policy.json"}, "policy"),
        (COMPLETIONS, {"policy": {"cuts": [{"layer": 99, "keep": 0.5}]}}, "policy"),
        (COMPLETIONS, {"policy": 3}, "policy"),
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"response_format": {"type": "yaml"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"documents": [5]}, "documents[0]"),
        (CHAT, {"documents": [" "]}, "documents"),
        (CHAT, {"documents": ["a"], "messages": MESSAGES * 2}, "documents"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, {"messages": [{"role": "function", "content": "1"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "messages[0].tool_calls[0].function"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_or_unimplemented_option_is_named(server, path, change, param, stream):
    good = {"messages": MESSAGES} if path == CHAT else {"prompt": PROMPT}
    status, body = server.fetch(path, json.dumps(good | {"stream": stream} | change))
    error = json.loads(body)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b"\xff", b"[" * 50_000, b'{"seed": 1' + b"0" * 5000 + b"}"])
def test_a_malformed_body_is_a_400(server, body):
    status, reply = server.fetch(COMPLETIONS, body)
    assert (status, "request body" in json.loads(reply)["error"]["message"]) == (400, True)


def test_limits(server):
    with pytest.raises(openai.BadRequestError, match=f"201 tokens.*{CONTEXT}") as overlong:
        server.client().completions.create(model=server.model, prompt="x" * 200, stream=True)
    assert overlong.value.code == "context_length_exceeded"
    assert server.fetch(COMPLETIONS, b" " * 20_000_000, Connection="close")[0] == 413
    assert server.fetch(COMPLETIONS, iter([b" " * 60_000] * 3))[0] == 413  # Chunked, so with no stated length.
    assert server.fetch(COMPLETIONS, b"", **{"Content-Length": str(10**12)})[0] == 413


def test_clients_at_once_get_their_own_answers_and_are_counted(server, llm):
    def ask(seed):
        asked = {"model": server.model, "prompt": random_prompt(30, seed), "temperature": 0, "max_tokens": 8}
        return "".join(piece.choices[0].text for piece in server.client().completions.create(**asked, stream=True))

    names = "generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
    names += "prompt_computed_ratio_sum", "queue_depth"
    before = [server.metric(f"lazyllm_{name}") for name in names]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(ask, range(100, 116)))
    expected = [llm.generate(random_prompt(30, seed), 8, "paper") for seed in range(100, 116)]
    assert texts == [each.text for each in expected]
    added = [server.metric(f"lazyllm_{name}") - earlier for name, earlier in zip(names, before, strict=True)]
    assert added == pytest.approx([16 * 8, 16 * 30, 16, sum(each.stats.prompt_computed for each in expected), 0])


def test_the_key_the_queue_a_client_that_leaves_and_sigterm(long_bundle, tmp_path):
    flags = "--max-queue", "3", "--max-sequences", "1", "--threads", "1", "--model-name", "org/tiny"
    with running(long_bundle, tmp_path, *flags, LAZYLLM_API_KEY="sesame\n") as server:

        def start(count, stream):
            body = json.dumps(SLOW | {"stream": stream})
            connections = [server.send(COMPLETIONS, body, Authorization="Bearer sesame") for _ in range(count)]
            wait_for(lambda: server.metric("lazyllm_queue_depth") == count - 1)
            return connections

        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert server.fetch(COMPLETIONS, json.dumps(SLOW))[0] == 401
        assert server.client("sesame").models.retrieve("org/tiny").id == "org/tiny"

        for rounds, stream in enumerate([False, True], 1):
            connections = start(4, stream)
            with server.send(COMPLETIONS, json.dumps(SLOW), Authorization="Bearer sesame").getresponse() as refused:
                assert (refused.status, int(refused.headers["Retry-After"]) > 0) == (429, True)
            for connection in connections:
                connection.close()
            wait_for(lambda: server.metric("lazyllm_requests_in_flight") == 0)
            assert server.metric("lazyllm_requests_total", status="499") == 4 * rounds
        assert server.metric("lazyllm_generated_tokens_total") < 2000

        connections = start(2, False)
        server.process.terminate()
        assert [json.load(each.getresponse())["usage"]["completion_tokens"] for each in connections] == [1000, 1000]
        assert server.process.wait(60) == 0
    statuses = Counter(each["status"] for each in logged(server.log.read_text()))
    assert statuses == {"401": 2, "200": 3, "429": 2, "499": 8}


def test_a_small_pool_and_a_cap_on_answers(bundle, llm, tmp_path):
    flags = "--kv-cache-mb", "0.17", "--max-new-tokens", "40", "--policy", "dense", "--log-level", "WARNING"
    with running(bundle, tmp_path, *flags) as server:
        client, asked = server.client(), {"model": server.model, "temperature": 0}

        def complete(seed):
            return client.completions.create(**asked, prompt=random_prompt(5, seed), max_tokens=1000).choices[0]

        with ThreadPoolExecutor(6) as pool:
            found = [(each.text, each.finish_reason) for each in pool.map(complete, range(6))]
        assert found == [(llm.generate(random_prompt(5, seed), 40, "dense").text, "length") for seed in range(6)]

        chat = {**asked, "messages": [{"role": "user", "content": "x" * 60}]}
        with pytest.raises(openai.BadRequestError, match=r"need 0\.218.* MB.* has 0\.1[67]") as refused:
            client.chat.completions.create(**chat, max_tokens=40)
        assert refused.value.code == "context_length_exceeded"
        assert client.chat.completions.create(**chat).usage.total_tokens == 96 + 1  # As many as the pool holds.
        names = "kv_cache_used_bytes", "kv_cache_budget_bytes", "requests_running"
        assert [server.metric(f"lazyllm_{name}") for name in names] == [0, int(0.17 * 2**20), 0]
    assert logged(server.log.read_text()) == []


def test_a_start_that_fails_is_one_line(bundle_copy):
    (bundle_copy / "layer_01.safetensors").write_bytes(b"")
    status, _, message = command("lazyllm-serve", bundle_copy, "--policy", "dense", "--port", "0")
    assert (status, message.count("\n"), "layer_01.safetensors" in message) == (1, 1, True)


def test_a_bad_flag_is_named(bundle, monkeypatch):
    monkeypatch.setattr(LogLevel, "apply", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, cause in (
            ({"port": taken.getsockname()[1]}, "--port"),
            ({"api_key": ""}, "API key"),
            ({"prefix_cache_dir": ""}, "must name a folder"),
            ({"audit": 2}, "0 to 1"),
            ({"audit": math.nan}, "0 to 1"),
            ({"audit_file": bundle / "audits"}, "needs an --audit"),
        ):
            with pytest.raises(LazyLLMError, match=cause):
                serve_bundle(bundle, **flags)


def test_the_sample_service_answers_and_reuses_its_text(bundle, llm, monkeypatch):
    monkeypatch.setenv("LAZYLLM_BUNDLE", str(bundle))
    with TestClient(service.app) as client:
        replies = [
            client.post("/ask", json={"text": PROMPT, "question": each}) for each in ("Who?", "When?", "?" * 200)
        ]
    expected = llm.generate([{"role": "user", "content": f"{PROMPT}\n\nWhen?"}], 64)
    assert (replies[1].json()["answer"], replies[2].status_code) == (expected.text, 400)
    assert replies[1].json()["reused_tokens"] > len(PROMPT)


def test_choices_are_the_librarys_whole_and_streamed_and_count_each_prompt_once(server, llm):
    prompts, options = [random_prompt(9, 1), random_prompt(14, 2)], {"seed": 3, "presence_penalty": 1.5}
    extra = {"min_p": 0.1, "repetition_penalty": 1.2}
    expected = llm.generate_batch(prompts, 6, "paper", n=2, temperature=1, logit_bias={9: 4}, **options, **extra)
    extra |= {"top_k": -1, "metadata": {"team": "a"}, "ignore_eos": True}
    asked = {"model": server.model, "prompt": prompts, "n": 2, "max_tokens": 6, "logit_bias": {"9": 4}, **options}
    whole = server.client().completions.create(**asked, extra_body=extra)
    assert [(each.index, each.text) for each in whole.choices] == list(enumerate(each.text for each in expected))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (23, 24)
    texts, counting = [""] * 4, {"include_usage": True, "continuous_usage_stats": True}
    for piece in server.client().completions.create(**asked, extra_body=extra, stream=True, stream_options=counting):
        assert piece.usage.prompt_tokens == 23
        for choice in piece.choices:
            texts[choice.index] += choice.text
    assert (texts, piece.usage.completion_tokens) == ([each.text for each in expected], 24)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_scores_the_prompt(server, llm, max_tokens):
    expected = llm.generate("Tide", 2, "dense", logprobs=1, prompt_logprobs=1)
    asked = {"model": server.model, "prompt": "Tide", "temperature": 0, "max_tokens": max_tokens}
    whole = server.client().completions.create(**asked, echo=True, logprobs=1)
    (choice,), wanted = whole.choices, [*expected.prompt_logprobs, *expected.logprobs[:max_tokens]]
    assert (choice.text, whole.usage.completion_tokens) == ("Tide" + expected.text * bool(max_tokens), max_tokens)
    assert (choice.logprobs.tokens[:5], choice.logprobs.text_offset[:5]) == (["<s>", *"Tide"], [0, 0, 1, 2, 3])
    assert choice.logprobs.token_logprobs == pytest.approx([None, *(each.logprob for each in wanted)], abs=1e-4)
    best = [max(each.values()) for each in choice.logprobs.top_logprobs[1:]]
    assert best == pytest.approx([max(each.top.values()) for each in wanted], abs=1e-4)
    pieces = list(server.client().completions.create(**asked, echo=True, logprobs=1, stream=True))
    streamed = [token for each in pieces[:-1] for token in each.choices[0].logprobs.tokens]
    assert streamed == choice.logprobs.tokens


def test_a_chats_logprobs_have_the_bytes_of_its_text(server):
    asked = {"model": server.model, "messages": MESSAGES, "seed": 1, "logprobs": True, "top_logprobs": 3}
    bias = dict.fromkeys("0123", -100)  # Special tokens are not in the text.
    (choice,) = server.client().chat.completions.create(**asked, max_tokens=20, logit_bias=bias).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode(errors="replace") == choice.message.content
    assert [len(each.top_logprobs) for each in entries] == [3] * 20


def test_a_named_tool_is_called_whole_and_streamed_and_its_result_is_taken(roomy_bundle):
    parameters = {"properties": {"high": {"type": "boolean"}}, "required": ["high"], "additionalProperties": False}
    named = {"type": "function", "function": {"name": "tide"}}
    tools = [{"type": "function", "function": {"name": "tide", "parameters": parameters}}]
    with in_process(roomy_bundle) as server:
        chat, asked = server.client().chat.completions, {"model": server.model, "tools": tools, "temperature": 0}
        (choice,) = chat.create(**asked, messages=MESSAGES, tool_choice=named).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "tide")
        assert json.loads(call.function.arguments) in ({"high": True}, {"high": False})
        with chat.stream(**asked, messages=MESSAGES, tool_choice=named) as stream:
            streamed = stream.get_final_completion().choices[0].message
        assert streamed.tool_calls[0].function.arguments == call.function.arguments
        for message in choice.message, streamed:
            history = [*MESSAGES, message, {"role": "tool", "tool_call_id": call.id, "content": "Six."}]
            assert chat.create(**asked, messages=history, max_tokens=2).usage.completion_tokens == 2


def test_documents_are_answered_as_the_library_does_and_their_caches_are_kept(server, llm):
    expected = llm.answer(QUESTION, DOCUMENTS, 2, 8, preamble=PREAMBLE)
    messages = [{"role": "system", "content": PREAMBLE}, {"role": "user", "content": QUESTION}]
    asked = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 8}
    extra = {"documents": [{"text": DOCUMENTS[0]}, *DOCUMENTS[1:]], "top_documents": 2}
    first, again = (server.client().chat.completions.create(**asked, extra_body=extra) for _ in range(2))
    for reply in first, again:
        assert (reply.choices[0].message.content, reply.documents) == (expected.text, expected.documents)
    assert first.usage.prompt_tokens_details.cached_tokens == 0 < again.usage.prompt_tokens_details.cached_tokens
    pieces = list(server.client().chat.completions.create(**asked, extra_body=extra, stream=True))
    assert "".join(piece.choices[0].delta.content or "" for piece in pieces) == expected.text
    assert pieces[-1].documents == expected.documents


def test_tokenize_the_context_length_and_cors(server, llm):
    def tokens(**body):
        return json.loads(server.fetch("/tokenize", json.dumps(body))[1])

    assert tokens(messages=MESSAGES)["tokens"] == llm.tokenize(MESSAGES)
    assert tokens(prompt="Hi") == {"count": 3, "max_model_len": CONTEXT, "tokens": llm.tokenize("Hi")}
    assert [tokens(prompt=text, add_special_tokens=False)["count"] for text in ("Hi", "")] == [2, 0]
    assert (tokens()["error"]["param"], server.client().models.list().data[0].max_model_len) == ("prompt", CONTEXT)
    for origin, allowed in ("https://example.com", "https://example.com"), ("https://example.org", None):
        with server.send(COMPLETIONS, "{}", Origin=origin).getresponse() as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == allowed


def test_the_checkpoints_generation_defaults_apply_where_a_request_gives_none(bundle):
    def options(**body):
        settings = SimpleNamespace(model_name="m", policy=None)
        found = read_request(json.dumps({"prompt": "Hi"} | body).encode(), False, settings, manifest).options
        return [found.get(name) for name in ("temperature", "top_k", "top_p")]

    manifest = replace(Bundle(bundle).manifest, generation_defaults={"temperature": 0.6, "top_k": 20})
    assert (options(), options(temperature=1.5, top_k=-1, top_p=0.5)) == ([0.6, 20, None], [1.5, None, 0.5])
