import json
import logging
import resource
import stat
from dataclasses import replace

import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.audit import auditor
from lazyllm_runtime.audit.audit_file import AuditFile
from lazyllm_runtime.audit.outcomes import OUTCOMES, compare, said
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.results import Completion, Passage, ToolCall
from lazyllm_runtime.server import service
from lazyllm_tools.calibration.budget import Budget
from lazyllm_tools.calibration.evidence import Label
from lazyllm_tools.calibration.recall import Recall, fit_threshold
from lazyllm_tools.evaluation.records import read_data
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import ManualRun, fill_of
from tests.passages import PASSAGES, QUESTION, numbered
from tests.servers import in_process, logged, wait_for

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CUT = {"cuts": [{"layer": 0, "keep": 0.1}]}
ASKED = {"prompt": random_prompt(40), "max_tokens": 6, "temperature": 0}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(service, "_QUIET_S", 0.01)
    monkeypatch.setattr(auditor, "_POLL_S", 0.01)


def counts(client, total):
    """Of each outcome, and of those skipped, once there are so many."""

    def now():
        found = [client.metric("lazyllm_audits_total", outcome=each) for each in OUTCOMES]
        found.append(client.metric("lazyllm_skipped_audits_total"))
        return sum(found) >= total and found

    return wait_for(now, 40)


@pytest.mark.parametrize(
    ("pruned", "dense", "outcome", "evidence"),
    [
        ("47 metres.", "47 metres.", "same", 3),
        ("47 metres.", "The well is 47 metres deep.", "reworded", 3),
        ("I do not know.", "Ida Crane built it.", "used_dropped", 0),
        ("By Ida Crane.", "Ida Crane.", "reworded", 0),  # The model knew that without the passage.
        ("No.", "Volunteers look after it.", "reworded", None),  # Every passage says so.
        ("No.", "A zebra.", "reworded", None),
        ("No.", "Not barley.", "reworded", None),  # The question has the word.
    ],
)
def test_outcomes(pruned, dense, outcome, evidence):
    passages = [Passage(0, (0, 0), 0.5, index == 3, "", text) for index, text in enumerate(PASSAGES[:6])]
    finding = compare(pruned, dense, passages, f"{PASSAGES[3]}\n\n{QUESTION} Is there barley?")
    assert (finding.outcome, finding.evidence) == (outcome, None if evidence is None else passages[evidence])


def test_the_arguments_of_a_call_are_part_of_an_answer():
    assert "Zoë" in said(Completion("", [], "tool_calls", None, tool_calls=[ToolCall("ask", {"name": "Zoë"})]))


def test_pruned_requests_are_checked_greedily_and_leave_the_prefix_cache_alone(bundle, llm, tmp_path, caplog):
    caplog.set_level(logging.INFO, "lazyllm_runtime")
    path, harmless = tmp_path / "audits.jsonl", {"cuts": [{"layer": LAYERS - 2, "keep": 0.97}]}
    path.write_text('{"dataset":"audit"}')  # As an editor may leave it, with no line feed.
    with in_process(bundle, CUT, {"prefix_cache_mb": 1}, audit_share=1, audit_file=path) as client:
        for change in {"policy": "dense", "prompt": "Hi"}, {"n": 2}, {"policy": harmless, "temperature": 2}:
            client.post(COMPLETIONS, json=ASKED | change).raise_for_status()
        assert counts(client, 2) == [1, 1, 0, 0]
        usage = client.post(COMPLETIONS, json=ASKED | {"policy": "dense"}).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    _, first, second = map(json.loads, path.read_text().splitlines())
    pruned, dense = (llm.generate(ASKED["prompt"], 6, each).text.strip() for each in (CUT, "dense"))
    assert (first["pruned_answer"], first["answers"], second["pruned_answer"]) == (pruned, [dense], dense)
    ids = [each["id"] for each in logged(caplog.text)]
    assert [(each["id"], each["outcome"]) for each in logged(caplog.text, "audit")] == [
        (ids[1], "reworded"),
        (ids[2], "same"),
    ]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.write_text(json.dumps(first))
    AuditFile(path)  # A restart takes what was written.


def test_a_share_is_sampled_none_runs_beside_a_request_and_the_queue_has_a_limit(bundle, monkeypatch):
    monkeypatch.setattr(auditor.random, "random", iter([0.1, 0.6] * 50).__next__)
    with in_process(bundle, CUT, audit_share=0.5) as client:
        with client.service._place():  # As a request does while it is planned.
            client.post(COMPLETIONS, json=ASKED | {"max_tokens": 1})
            wait_for(client.service._auditor._waiting.empty)
            client.post(COMPLETIONS, json=ASKED | {"max_tokens": 1, "prompt": [ASKED["prompt"]] * 40})
            assert counts(client, 4) == [0, 0, 0, 20 - auditor.MOST_WAITING]
        assert sum(counts(client, 21)[:3]) == 1 + auditor.MOST_WAITING


def test_one_that_the_pool_has_no_room_for_is_skipped(bundle):
    with in_process(bundle, CUT | {"revive": 0}, {"kv_cache_mb": 0.15}, audit_share=1) as client:
        assert client.post(COMPLETIONS, json=ASKED | {"prompt": random_prompt(120)}).status_code == 200
        assert counts(client, 1) == [0, 0, 0, 1]


def test_a_paused_one_lets_a_fill_pass_and_then_gives_the_same_answer(llm):
    run, paused = ManualRun(llm), []
    generation, fill = llm._model.generation(ASKED["prompt"], 6, "dense"), fill_of(random_prompt(20), LAYERS)
    generation.in_background, generation.reader_is_behind = True, lambda: bool(paused)
    run.add_together([generation, fill])
    while not generation.generated:
        run.scheduler.step_in_background()
    paused.append(True)
    run.finish(idle=True)
    assert (fill.finished, len(generation.generated), run.scheduler.pool.used_bytes) == (True, 1, 0)
    paused.clear()
    run.finish(idle=True)
    assert generation.generated == llm.generate(ASKED["prompt"], 6, "dense").token_ids


def test_recall_is_fitted_to_the_records_and_keeps_what_dense_used(roomy_bundle, tmp_path):
    path, word, policy = tmp_path / "audits.jsonl", " barley", {"routing": {"min_keep": None}}
    tools = [{"type": "function", "function": {"name": "measure"}}]
    with in_process(roomy_bundle, policy, audit_share=1, audit_file=path) as client:
        model, text = client.service.loading.result(), f"{numbered(PASSAGES[:4])}\n\n{QUESTION}"
        # A random model quotes nothing, so dense is given its answer.
        complete = client.service._auditor._complete
        client.service._auditor._complete = lambda generation: replace(complete(generation), text=word)
        chat = {"messages": [{"role": "user", "content": text}], "tools": tools, "tool_choice": "none"}
        asked = [(CHAT, chat), (COMPLETIONS, {"prompt": text})]
        asked.append((COMPLETIONS, {"prompt": model.encoder.encode(f"Notes.\n\n{text}")}))
        short = {"max_tokens": 1, "temperature": 0}
        usages = [client.post(to, json=each | short).json()["usage"] for to, each in asked]
        assert counts(client, 3) == [0, 0, 3, 0]
        data = read_data(Bundle(roomy_bundle), [path], None, None, need_answers=False)
        assert [len(each.prompt) for each in data.records] == [each["prompt_tokens"] for each in usages]
        found = fit_threshold(Recall(0.7), data, model.policy(policy), lambda: model, Budget(60, lambda *_: None))
        assert found.labels == {Label.EVIDENCE.value: 3}
        assert all(each.kept for each in model.plan(text, found.fit.policy, 0).passages if word in each.text)


def test_a_full_disk_costs_one_warning_and_leaves_whole_records(bundle, tmp_path, caplog):
    path, limits = tmp_path / "audits.jsonl", resource.getrlimit(resource.RLIMIT_FSIZE)
    earlier = '{"dataset": "audit"}' + "\n" * 2**24  # The limit is the whole process's, so it must be high.
    path.write_text(earlier)
    with in_process(bundle, CUT, audit_share=1, audit_file=path) as client:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) + 20, limits[1]))
        try:
            client.post(COMPLETIONS, json=ASKED | {"prompt": [ASKED["prompt"]] * 2})
            assert counts(client, 2) == [0, 2, 0, 0]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.stat().st_size, ["too large" in each.message for each in caplog.records]) == (len(earlier), [True])


def test_a_file_that_is_something_else_is_refused(tmp_path):
    (tmp_path / "notes").write_text("Dear diary")
    (tmp_path / "policy").write_text(json.dumps(CUT))
    for name, cause in ("notes", "does not hold JSONL"), ("policy", "does not hold JSONL"), ("", "Is a directory"):
        with pytest.raises(LazyLLMError, match=cause):
            AuditFile(tmp_path / name)
