import json
import shutil
from statistics import fmean

import numpy as np
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import store_reranker
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_tools.eval_command import evaluate_bundle
from lazyllm_tools.evaluation.contenders import Contender
from lazyllm_tools.evaluation.records import read_data
from lazyllm_tools.evaluation.summary import paired_interval
from lazyllm_tools.evaluation.top_passages import TopPassages
from tests.commands import command
from tests.passages import ANSWER, PASSAGES, QUESTION, asking

TASK = {"template": "{context} Q:{input}", "chat": False, "metric": "contains", "max_new_tokens": 6}


def record(number, **changes):
    context = f"Crate {number} holds {{input}} lamps. " * 3
    return {"dataset": "crates", "context": context, "input": "How many?", "answers": ["lamps"]} | changes


def write(folder, records, task=TASK):
    (folder / "tasks.json").write_text(json.dumps({"crates": task}))
    lines = [item if isinstance(item, str) else json.dumps(item) for item in records]
    (folder / "data.jsonl").write_text("\n".join(lines) + "\n", errors="surrogateescape")
    return folder / "data.jsonl"


def read(bundle, path):
    return read_data(Bundle(bundle), [path], None, None, need_answers=True)


def test_scores_and_shares_are_those_of_the_runtime(llm, bundle, tmp_path):
    prompts = [f"{record(number)['context']} Q:How many?" for number in range(6)]
    dense, paper = ([llm.generate(prompt, 6, policy) for prompt in prompts] for policy in ("dense", "paper"))
    records = [record(number, answers=["never", dense[number].text]) for number in range(6)]
    data = write(tmp_path, [*records, record(6, context="x" * 145)])
    policies = [part for name in ("paper", "random:0.5", "static:0.25") for part in ("--policy", name)]
    status, table, notes = command("lazyllm-eval", bundle, "--data", data, "--out", tmp_path / "a/e.json", *policies)
    assert status == 0
    assert "6, and 1 too long" in table
    assert "data.jsonl, line 7" in notes
    assert "[6/6] crates" in notes
    assert (tmp_path / "a/e.png").read_bytes().startswith(b"\x89PNG")

    report = json.loads((tmp_path / "a/e.json").read_text())
    rows = {row["policy"]: row for row in report["results"]}
    kept = fmean(100 * (before.text in after.text) for before, after in zip(dense, paper, strict=True))
    assert kept < 100
    assert (rows["dense"]["score"], rows["paper"]["score"]) == (100, pytest.approx(kept))
    assert rows["paper"]["interval"] is None  # Six records cannot bear one.
    assert rows["paper"]["prompt_computed"] == pytest.approx(fmean(each.stats.prompt_computed for each in paper))
    assert rows["random:0.5"]["prompt_computed"] == pytest.approx(0.5, abs=0.01)
    assert rows["static:0.25"]["prompt_computed"] == pytest.approx((1 + 5 * 0.25) / 6, abs=0.01)
    seconds = {name: sum(each["outcomes"][name]["ttft_s"] for each in report["records"]) for name in rows}
    assert rows["paper"]["first_token_speedup"] == pytest.approx(seconds["dense"] / seconds["paper"])


def test_it_resumes_and_reuses_nothing_that_changed(bundle, tmp_path, monkeypatch):
    data, out, run, runs = write(tmp_path, map(record, range(4))), tmp_path / "e.json", Contender.run, []

    def counted(self, llm, prompt, max_new_tokens):
        if max_new_tokens > 2:  # Not the warm-up.
            runs.append(self.name)
            if len(runs) == 6:
                raise KeyboardInterrupt
        return run(self, llm, prompt, max_new_tokens)

    monkeypatch.setattr(Contender, "run", counted)
    with pytest.raises(KeyboardInterrupt):
        evaluate_bundle(bundle, [data], out=out)
    with (tmp_path / "e.journal").open("a") as journal:
        journal.write('\n{"key": "cut sho')
    evaluate_bundle(bundle, [data], out=out)
    assert len(runs) == 6 + 4
    first = out.read_text()
    out.unlink()
    evaluate_bundle(bundle, [data], out=out)
    assert (len(runs), out.read_text()) == (10, first)

    write(tmp_path, map(record, [0, 1, 2, 9]))
    evaluate_bundle(bundle, [data], out=out)
    assert len(runs) == 12
    evaluate_bundle(bundle, [data], ["static"], limit=1, out=out)
    assert runs[12:] == ["static"]  # Dense's result is kept.


def test_an_interval_needs_enough_records_and_enough_changes():
    assert paired_interval([-100] * 5 + [0] * 14) is None
    assert paired_interval([-100] * 4 + [0] * 96) is None
    assert paired_interval([-100] * 50 + [0] * 50) == pytest.approx((-60, -40), abs=1)


def test_evidence_divergence_shapes_and_the_bm25_baseline(roomy_bundle, tmp_path):
    records = [
        {"messages": asking(), "shape": "plain", "evidence": [ANSWER]},
        {"messages": asking("How far down is it?"), "shape": "vague", "evidence": [ANSWER], "query": QUESTION},
        {"messages": asking(), "shape": "misled", "evidence": [ANSWER, PASSAGES[4], PASSAGES[5]]},
    ]
    data = write(tmp_path, [each | {"dataset": "crates", "answers": ["47"]} for each in records])
    routed, out = json.dumps({"routing": {}}), tmp_path / "e.json"

    def rows(**options):
        evaluate_bundle(roomy_bundle, [data], [routed, "bm25:1"], out=out, threads=1, **options)
        return {(row["policy"], row["shape"]): row for row in json.loads(out.read_text())["by_shape"]}

    found = rows()
    for name in routed, "bm25:1":
        assert [found[name, shape]["evidence_kept"] for shape in ("plain", "vague", "misled")] == [1, 1, 0]
    assert found["bm25:1", "vague"]["prompt_computed"] < 0.25
    assert (found[routed, "vague"]["routes"], found[routed, "vague"]["divergence"]) == (
        {"dense": 1},
        pytest.approx(0, abs=1e-6),
    )

    model = Model.load(roomy_bundle, EngineSettings(threads=1))
    prompt = model.encoder.encode(asking())
    answer = model.complete(model.generation(prompt, 6, "dense")).token_ids
    dense, own = (
        torch.tensor(np.array(model.logits_along(prompt, answer, each))).log_softmax(-1) for each in ("dense", routed)
    )
    exact = float((dense.exp() * (dense - own)).sum(-1).mean())
    assert 0.5 * exact < found[routed, "plain"]["divergence"] <= exact  # The unlikely tokens count as one.
    again = rows(give_query=True, no_kl=True)[routed, "vague"]
    assert (again["routes"], again["divergence"]) == ({"passages": 1}, None)


def test_a_file_reads_the_same_however_saved(bundle, tmp_path):
    path = write(tmp_path, [json.dumps(record(number, input="Rifé\u2028?"), ensure_ascii=False) for number in (1, 2)])
    clean = [each.prompt.tolist() for each in read(bundle, path).records]
    path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b" \r\n\r\n").rstrip())
    assert [each.prompt.tolist() for each in read(bundle, path).records] == clean
    assert len(clean) == 2


def test_the_reply_prefix_follows_the_chat_template(llm, bundle, tmp_path):
    (only,) = read(
        bundle, write(tmp_path, [record(1, context="c")], TASK | {"chat": True, "reply_prefix": "A:"})
    ).records
    assert llm._model.encoder.tokenizer.decode(only.prompt.tolist()) == "[user] c Q:How many?\n[assistant]A:"


def test_longbench_sets_need_no_task_file(bundle, tmp_path):
    trec = record(1, dataset="trec_e", context="c", answers=["City"], all_classes=["City", "Date"])
    (only,) = read(bundle, write(tmp_path, [trec])).records
    assert (only.task.max_new_tokens, only.score("\nCity\nDate")) == (64, 100)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"context": ', "not valid JSON"),
        ("[1]", "is an object"),
        ('{"context": "caf\udce9"}', "not UTF-8"),
        ("[" * 10**5, "nested too deeply"),
        ("x" * (2**24 + 1), "limit"),
        (record(1, context=None), "'context'"),
        (record(1, context="\ud800"), "not valid Unicode"),
        (record(1, input=3), "'input' must be text"),
        ({"dataset": "crates", "context": "c", "answers": ["a"]}, "lacks the field 'input'"),
        (record(1, answers="a"), "'answers' must be a list"),
        (record(1, answers=[]), "no 'answers'"),
        (record(1, answers=["", " "]), "no 'answers'"),
        (record(1, dataset="trec"), "'all_classes'"),
        (record(1, evidence=["elsewhere"]), "'elsewhere' is not in the prompt"),
        (record(1, shape=2), "'shape' must be text"),
    ],
    ids=range(15),
)
def test_a_bad_line_is_named(bundle, tmp_path, line, cause):
    with pytest.raises(LazyLLMError, match=rf"data.jsonl, line 3\b.*{cause}"):
        read(bundle, write(tmp_path, [record(0), "", line]))


@pytest.mark.parametrize(
    ("records", "task", "cause"),
    [
        ([], TASK, "no records"),
        ([record(1, context="x" * 200)], TASK, r"every record \(1\) is too long.*160"),
        ([record(1)], TASK | {"metric": "bleu"}, "'crates'.*'bleu'"),
        ([record(1)], TASK | {"template": "{contxt} {input}"}, "template"),
        ([record(1)], TASK | {"max_tokens": 3}, "unknown field 'max_tokens'"),
    ],
)
def test_unusable_data_is_refused(bundle, tmp_path, records, task, cause):
    with pytest.raises(LazyLLMError, match=cause):
        read(bundle, write(tmp_path, records, task))


@pytest.mark.parametrize(
    ("out", "cause"), [("tasks.json", "not be replaced"), ("photo.json", "photo.png"), ("e", "json")]
)
def test_no_file_of_the_users_is_replaced(bundle, tmp_path, out, cause):
    data = write(tmp_path, [record(1)])
    (tmp_path / "photo.png").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(LazyLLMError, match=cause):
        evaluate_bundle(bundle, [data], out=tmp_path / out)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_rerank_baseline_keeps_the_passages_that_the_reranker_puts_first(roomy_bundle, reranker_files, tmp_path):
    data = write(tmp_path, [{"messages": asking(), "dataset": "crates", "answers": ["47"]}])
    with pytest.raises(LazyLLMError, match="rerank:2 needs a reranker"):
        evaluate_bundle(roomy_bundle, [data], ["rerank:2"], out=tmp_path / "e.json", threads=1)
    store_reranker(folder := shutil.copytree(roomy_bundle, tmp_path / "engines"), reranker_files)
    model, (record,) = LLM(folder, threads=1)._model, read_data(Bundle(folder), [data], None, None, True).records
    text = model.encoder.tokenizer.decode(TopPassages.named("rerank:2", model.manifest).token_ids(model, record))
    best = np.argsort(-model.reranker.scores(QUESTION, PASSAGES[:6]))[:2]
    assert [index for index, each in enumerate(PASSAGES) if each in text] == sorted(best)
