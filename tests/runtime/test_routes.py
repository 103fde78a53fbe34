"""What the engine computes and reports on each route."""

import json

import numpy as np
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.pruning.policy import policy_from_json, policy_to_json
from tests.checkpoints import LAYERS, load_model
from tests.commands import command
from tests.passages import ANSWER, PASSAGES, QUESTION, asking
from tests.schedules import observe
from tests.servers import in_process

POLICY = {"cuts": [{"layer": 3, "keep": 0.3}], "revive": 0, "routing": {"min_keep": None}}
VAGUE = "How far down does that shaft go?"


@pytest.fixture(scope="module")
def roomy(roomy_bundle):
    return LLM(roomy_bundle, threads=1)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_the_passages_route_is_the_dense_model_on_what_is_kept(roomy_bundle, backend):
    llm = LLM(roomy_bundle, backend=backend, threads=1)
    prompt = llm._model.encoder.encode(asking())
    kept = llm._model.plan(prompt, POLICY, 0).token_ids.tolist()
    completion, _, logits = observe(llm, prompt, 4, POLICY)
    stats = completion.stats
    assert (stats.route, stats.prompt_tokens) == ("passages", len(prompt))
    assert stats.prefill_tokens_per_layer == [len(kept)] * LAYERS
    assert stats.prompt_computed == len(kept) / len(prompt) < 0.5
    assert ANSWER in llm._model.encoder.tokenizer.decode(kept)

    model = load_model(roomy_bundle.with_name("checkpoint"))
    with torch.no_grad():
        expected = model(torch.tensor([kept + completion.token_ids[:-1]])).logits[0, len(kept) - 1 :]
    np.testing.assert_allclose(logits, expected, atol=2e-3, rtol=0)


def test_what_stays_is_cut_and_revived_as_a_prompt_of_its_own_would_be(roomy):
    cuts = {"cuts": [{"layer": 2, "keep": 0.2}], "revive": 8, "min_keep": 100}
    policy = cuts | {"routing": {"min_keep": 100}}
    preview, found = roomy.preview(asking(), policy), roomy.generate(asking(), 6, policy)
    expected = roomy.generate(preview.text, 6, cuts)
    assert (found.stats.route, preview.route, found.token_ids) == ("passages", "passages", expected.token_ids)
    assert found.stats.prefill_tokens_per_layer == expected.stats.prefill_tokens_per_layer
    prefill_share = np.mean(found.stats.prefill_tokens_per_layer) / found.stats.prompt_tokens
    assert preview.computed_share == pytest.approx(prefill_share)
    assert found.stats.prompt_computed > prefill_share


def test_a_preview_is_from_cold_and_leaves_the_cache_alone(roomy_bundle):
    llm = LLM(roomy_bundle, threads=1, prefix_cache_mb=16)
    cold = llm.preview(asking(), POLICY)
    assert llm.generate(asking(), 1, "dense").stats.reused_tokens == 0
    assert llm.preview(asking(), POLICY) == cold
    with pytest.raises(LazyLLMError, match="documents"):
        llm.preview(QUESTION, documents=PASSAGES)


def test_each_request_of_a_batch_takes_its_own_route(roomy):
    prompts = [asking(), asking(VAGUE), "Hi"]
    together = roomy.generate_batch(prompts, 3, POLICY | {"min_prompt_tokens": 10})
    alone = [roomy.generate(each, 3, POLICY | {"min_prompt_tokens": 10}) for each in prompts]
    assert [each.stats.route for each in together] == ["passages", "cuts", "dense"]
    assert [each.token_ids for each in together] == [each.token_ids for each in alone]
    assert roomy.generate(asking(VAGUE), 1, POLICY, query=QUESTION).stats.route == "passages"


def test_a_policy_without_routing_keeps_its_meaning_and_says_that_it_takes_no_query(roomy, caplog):
    assert roomy.generate(asking(), 1, POLICY | {"routing": None}, query=QUESTION).stats.route == "cuts"
    assert "no use of a query" in caplog.text


@pytest.mark.parametrize("query", ["", " ", 3, "x" * 4097, "\ud800"], ids=range(5))
def test_a_bad_query_is_refused_under_any_policy(roomy, query):
    with pytest.raises(LazyLLMError, match="query"):
        roomy.generate("Hi", 1, "dense", query=query)


@pytest.mark.parametrize(
    "routing", [{"least_chance": 0}, {"threshold": 2}, {"min_keep": -1}, {"trusting": 1}, {"layers": []}, []]
)
def test_bad_routing_is_refused(routing):
    with pytest.raises(LazyLLMError, match=r"least_chance|threshold|trusting|routing"):
        policy_from_json({"routing": routing})


@pytest.mark.parametrize(
    "routing",
    [{}, {"least_chance": None}, {"threshold": 0.01, "min_keep": None}, {"least_chance": 0.5, "trusting": True}],
)
def test_routing_is_stored_whole(routing):
    assert policy_to_json(policy_from_json({"routing": routing})) == {"cuts": [], "routing": routing}


def test_a_repeated_prompt_reuses_its_kept_passages(roomy_bundle):
    llm = LLM(roomy_bundle, threads=1, prefix_cache_mb=16)
    _, *later = (llm.generate(asking(), 1, POLICY).stats for _ in range(4))
    assert [(each.route, each.prefill_tokens_per_layer) for each in later] == [("passages", [1] * LAYERS)] * 3


def test_the_server_says_what_happened(roomy_bundle, roomy):
    with in_process(roomy_bundle, POLICY, {"prefix_cache_mb": 16}) as server:
        create = server.client().chat.completions.create
        first, second = (
            create(model=server.model, messages=asking(VAGUE), max_tokens=1, extra_body={"query": QUESTION}).usage
            for _ in range(2)
        )
        details = first.prompt_tokens_details
        assert (details.route, details.cached_tokens, details.computed_share < 0.6) == ("passages", 0, True)
        assert second.prompt_tokens_details.cached_tokens == pytest.approx(
            details.computed_share * first.prompt_tokens - 1, abs=1
        )
        preview = roomy.preview(asking(VAGUE), POLICY, query=QUESTION)
        dropped = [{"prompt": 0, "message": 0, "span": list(each.span)} for each in preview.passages if not each.kept]
        assert (details.reason, details.dropped, len(dropped)) == (preview.reason, dropped, 5)
        assert server.metric("lazyllm_routes_total", route="passages") == 2
        assert server.metric("lazyllm_reused_prompt_tokens_total") == second.prompt_tokens_details.cached_tokens
        refused = server.post("/v1/completions", json={"prompt": "Hi", "query": 3})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "query")


def test_the_command_takes_a_system_message_messages_and_a_query(roomy_bundle, roomy, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(asking(VAGUE)), encoding="utf-8-sig")
    status, printed, _ = command(
        *("lazyllm-run", roomy_bundle, "--messages", tmp_path / "chat.json", "--system", "Be brief."),
        *("--query", QUESTION, "--policy", json.dumps(POLICY), "--json", "--explain", tmp_path / "page.html"),
    )
    expected = roomy.generate([{"role": "system", "content": "Be brief."}, *asking(VAGUE)], 32, POLICY, query=QUESTION)
    assert (status, json.loads(printed)["token_ids"]) == (0, expected.token_ids)
    assert "<b>passages</b> (1 of 6 passages were kept" in (tmp_path / "page.html").read_text()
    assert (tmp_path / "page.html").read_text().count("<td>dropped<td>its score is under") == 5
    previewing = "lazyllm-run", roomy_bundle, "--messages", tmp_path / "chat.json", "--query", QUESTION, "--preview"
    status, printed, _ = command(*previewing, "--policy", json.dumps(POLICY))
    assert (status, printed.count("goes "), ANSWER in printed, PASSAGES[0] in printed) == (0, 5, True, False)
    assert json.loads(command(*previewing, "--json")[1])["route"] == "dense"
    (tmp_path / "chat.json").write_text('"Hello"')
    status, _, message = command("lazyllm-run", roomy_bundle, "--messages", tmp_path / "chat.json")
    assert (status, "must hold a list" in message) == (1, True)
