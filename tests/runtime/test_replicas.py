import asyncio
import importlib
import json
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.checkpoints import random_prompt
from tests.passages import chat
from tests.servers import logged, replica_ids, running, wait_for


@pytest.fixture(scope="module")
def affinity():
    """Imported here, so that only the process that runs these tests pays for Ray."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return importlib.import_module("lazyllm_runtime.server.affinity")


@pytest.fixture
def keys(affinity):
    return lambda **body: affinity.chat_keys(json.dumps(body).encode())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="two replicas need two cores")
def test_chats_find_their_replica_all_is_reported_and_service_goes_on_when_one_is_killed(bundle, llm, tmp_path):
    flags = "--replicas", "2", "--threads", "1", "--prefix-cache-dir", "prefixes", "--prefix-cache-mb", "4"
    flags += "--audit", "1", "--audit-file", "a"
    with running(bundle, tmp_path, *flags) as server, ThreadPoolExecutor(4) as pool:
        client, first = server.client(max_retries=2), replica_ids(server)

        def turn(number, *turns, **more):
            asked = {"model": server.model, "messages": chat(*turns), "max_tokens": 2, "temperature": 0}
            reply = client.chat.completions.with_raw_response.create(
                **asked, extra_body={"cache_salt": str(number), "policy": "dense"} | more.pop("body", {}), **more
            )
            return reply.headers.get_list("x-request-id"), reply.parse().usage

        firsts = [turn(number, "How deep is the well?")[1] for number in range(12)]
        seconds = [turn(number, "How deep is the well?", "Deep.", "Why?")[1] for number in range(12)]
        assert [each.prompt_tokens_details.cached_tokens for each in seconds] == [each.prompt_tokens for each in firsts]
        assert server.metric("lazyllm_prefix_cache_dir_loaded_tokens_total") == 0  # So each came from its own memory.
        assert server.metric("lazyllm_requests_total", status="200") == 24

        def moves(number):  # Under a session of the client's own. Its prefix then comes from the disk.
            turn(0, "How deep is the well?", extra_headers={"x-session-id": f"s{number}"})
            return server.metric("lazyllm_prefix_cache_dir_loaded_tokens_total") > 0

        sessions = next(number for number in range(1, 100) if moves(number))

        (kept,), (replaced,) = (
            turn(0, "Which way?", body={"policy": "paper"}, extra_headers={"x-request-id": each})[0]
            for each in ("trace-7", "a b")
        )
        assert (kept, len(replaced)) == ("trace-7", 32)
        wait_for(lambda: {each["id"] for each in logged(server.log.read_text(), "audit")} == {kept, replaced})
        wait_for(lambda: len(logged(server.log.read_text())) == 26 + sessions)
        assert {json.loads(line)["id"] for line in (tmp_path / "a").read_text().splitlines()} == {kept, replaced}

        asked = {"model": server.model, "input": "Why?", "max_output_tokens": 4, "temperature": 0}
        *_, last = client.responses.create(**asked, stream=True, extra_body={"policy": "dense"})
        assert last.response.output_text == llm.generate(chat("Why?"), 4, "dense").text

        def ask(seed):
            if seed == 12:
                os.kill(first[0], signal.SIGKILL)
            asked = {"model": server.model, "prompt": random_prompt(30, seed), "temperature": 0, "max_tokens": 12}
            return client.completions.create(**asked, extra_body={"policy": "paper"}).choices[0].text

        assert [os.getpriority(os.PRIO_PROCESS, each) for each in first] == [os.nice(0)] * 2
        expected = [llm.generate(random_prompt(30, seed), 12, "paper").text for seed in range(40)]
        assert list(pool.map(ask, range(40))) == expected
        assert server.metric("lazyllm_requests_total", status="200") > 0
        wait_for(lambda: len(set(replica_ids(server)) - {first[0]}) == 2)
        assert [server.fetch(path, b"{")[0] for path in ("/v1/completions", "/v1/chat/completions")] == [400, 400]
        left = replica_ids(server)
    assert server.process.returncode == 0
    wait_for(lambda: not any(os.path.exists(f"/proc/{each}/cwd") for each in left))  # noqa: PTH110


def test_a_turn_holds_the_key_of_the_one_before_in_any_spelling(affinity, keys):
    in_parts = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}, {"type": "function_call"}]
    assert keys(input="Hi") == keys(input=in_parts)[:1] == keys(messages=chat("Hi", "Yes?", "Well"))[:1]
    others = keys(input="Hi"), keys(input="Ho"), keys(input="Hi", cache_salt="a"), keys(input="Hi", instructions="a")
    assert len({key for (key,) in others}) == 4
    for body in b"", b"[]", b"\xff", b"[" * 50_000, b'{"messages": [1]}', b'{"input": 5}', b'{"prompt": "Hi"}':
        assert affinity.chat_keys(body) == []


def test_a_chat_leaves_a_replica_that_is_much_busier_or_gone(affinity, keys, monkeypatch):
    replicas, loads = {name: SimpleNamespace(replica_id=name) for name in "ab"}, {}
    router = object.__new__(affinity.ChatRouter)
    router._replicas, router._replica_queue_len_cache, router._deployment_id = replicas, loads, None
    router.initialize_state(slack=4)

    async def on_the_ring(_, candidates, request):
        return [[each] for each in candidates]

    def request(*turns):
        return SimpleNamespace(metadata=SimpleNamespace(session_id=",".join(keys(messages=chat(*turns)))))

    def first_rank(*turns):
        ranks = asyncio.run(router.choose_replicas(list(replicas.values()), request(*turns)))
        return "".join(each.replica_id for each in ranks[0])

    monkeypatch.setattr(affinity.ConsistentHashRouter, "choose_replicas", on_the_ring)
    router.on_request_routed(request("An example", "Its answer", "One"), "b", None)
    assert first_rank("An example", "Its answer", "Two") == "ab"
    for loads["b"], expected in (3, "b"), (4, "ab"):
        assert first_rank("An example", "Its answer", "One", "Yes?", "Go on") == expected
    del replicas["b"]
    assert first_rank("An example", "Its answer", "One") == "a"
