import logging
import re

import pytest

from lazyllm_runtime import LazyLLMError
from tests.engines import on
from tests.servers import in_process, logged

ASKED = {"prompt": "A confidential remark", "max_tokens": 4, "temperature": 0}
PATH = "/v1/completions"


@pytest.fixture(scope="module")
def client(bundle):
    with in_process(bundle, "paper", {"prefix_cache_mb": 1}) as started:
        yield started


@pytest.fixture(autouse=True)
def level(caplog):
    caplog.set_level(logging.INFO, "lazyllm_runtime")


def test_a_request_leaves_one_line_with_no_text_and_its_times_in_the_metrics(client, caplog):
    client.post(PATH, json=ASKED)
    caplog.clear()
    reply = client.post(f"{PATH}?key=confidential", json=ASKED | {"n": 2})
    usage, (line,) = reply.json()["usage"], logged(caplog.text)
    assert 0 < float(line.pop("first_token_s")) <= float(line.pop("total_s"))
    assert line == {
        **{"id": reply.headers["x-request-id"], "method": "POST", "path": PATH, "status": "200", "route": "cuts"},
        "prompt_tokens": str(usage["prompt_tokens"]),
        "cached_tokens": str(usage["prompt_tokens_details"]["cached_tokens"]),
        "completion_tokens": "8",
    }
    assert client.metric("lazyllm_route_time_to_first_token_seconds_count", route="cuts") == 2
    assert client.metric("lazyllm_time_between_tokens_seconds_count") == 3 * 3
    assert 0 < client.metric("lazyllm_prefix_cache_used_bytes") < client.metric("lazyllm_prefix_cache_budget_bytes")
    assert len(logged(caplog.text)) == 1  # A probe is logged only for debugging.


def test_a_question_on_documents_is_logged_as_its_usage_says(roomy_bundle, caplog):
    asked = {"messages": [{"role": "user", "content": "Who?"}], "documents": ["Ida.", "Tom."], "max_tokens": 1}
    with in_process(roomy_bundle) as client:
        usage = client.post("/v1/chat/completions", json=asked).json()["usage"]
        route, (line,) = usage["prompt_tokens_details"]["route"], logged(caplog.text)
        assert (line["route"], int(line["prompt_tokens"])) == (route, usage["prompt_tokens"])
        assert client.metric("lazyllm_route_time_to_first_token_seconds_count", route=route) == 1


@pytest.mark.parametrize("given", [b"trace-7:a", b"", b"a status=200", b"\x1b[2J", b"\xff", b"%s", b"a" * 129])
def test_a_clients_id_is_kept_only_if_it_is_plain(client, caplog, given):
    reply = client.get("/a%0Arequest%20id=" + "b" * 500, headers={"x-request-id": given})
    (line,), sent = logged(caplog.text), reply.headers["x-request-id"]
    assert (line["id"], line["status"], len(line["path"]) < 120) == (sent, "404", True)
    assert sent == "trace-7:a" if given == b"trace-7:a" else re.fullmatch("[0-9a-f]{32}", sent)


@pytest.mark.parametrize(("error", "stream", "status"), [(LazyLLMError, True, 200), (KeyError, False, 500)])
def test_a_failure_is_logged_as_one_even_after_the_headers(client, caplog, error, stream, status):
    def fail(sequence, logits):
        if sequence.length > len(sequence.prompt.token_ids):
            raise error("broken")

    with client.service.loading.result().engine.observed_by(on(stepped=fail)):
        reply = client.post(PATH, json=ASKED | {"stream": stream})
    (line,) = logged(caplog.text)
    assert (reply.status_code, line["status"], line["id"]) == (status, "500", reply.headers["x-request-id"])
