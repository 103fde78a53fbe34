"""That the benchmark is fair and its sums are right. How fast anything is belongs in docs/benchmarks.md."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_tools.bench import load, peers, report, workloads
from lazyllm_tools.bench.engines import Engine, LlamaCpp, Ours
from lazyllm_tools.bench.race import Entrant, Race
from lazyllm_tools.bench.worker import LoadRun, Run
from lazyllm_tools.bench_command import bench_bundle
from tests.checkpoints import CONTEXT, LAYERS, VOCAB, edit_json
from tests.commands import command


@dataclass(frozen=True)
class Crashing(Engine):
    name = "crashing"
    modules = ("numpy",)

    def load(self, threads, capacity):
        return lambda prompt, count, policy: os._exit(9) if len(prompt) > 10 else iter(range(count))

    def precision(self):
        return "none"

    def logits_along(self, threads, prompt, reply):
        return [[0.0] * VOCAB] * len(reply)


@pytest.fixture(scope="module")
def benchmark(bundle, checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("bench") / "bench.json"
    flags = "--lengths", "100,20", "--new-tokens", "6", "--rounds", "2", "--threads", "1", "--profile"
    status, printed, errors = command("lazyllm-bench", bundle, "--model", checkpoint, "--out", out, *flags)
    assert status == 0, errors
    return json.loads(out.read_text()), printed, errors, out


def test_every_engine_runs_the_same_model_on_the_same_tokens(benchmark):
    content, printed, _, out = benchmark
    engines = ["dense", "paper", "transformers", "onnxruntime-genai"]
    rows = content["results"]
    assert [(row["prompt_tokens"], row["engine"]) for row in rows] == [(n, name) for n in (20, 100) for name in engines]
    for row in rows:
        assert [len(run["token_ids"]) for run in row["rounds"]] == [6, 6]
        assert (row["same_as_dense"] == 1) == (row["engine"] != "paper")
        assert list(row["speedups"]) == ([] if row["is_peer"] else engines[2:])
        assert row["engine"] in printed
        assert row["precision"] == "float32"
        assert row["divergence"] is None if row["engine"] == "paper" else row["divergence"] < 1e-6
    assert rows[0]["peak_mb"] < rows[2]["peak_mb"] / 2  # Ours is not charged for torch.
    assert out.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


def test_a_peer_that_cannot_run_is_skipped_by_name(benchmark):
    content, _, errors, _ = benchmark
    assert list(content["skipped"]) == ["llama.cpp", "openvino-genai"]
    assert "note: skipped llama.cpp: " in errors


def test_the_profile_counts_the_matmuls_that_ran(benchmark):
    profiles = {(each["prompt_tokens"], each["engine"]): each for each in benchmark[0]["profiles"]}
    attention, mlp, head = 64 * (64 + 32 + 32 + 64), 3 * 64 * 96, 64 * VOCAB
    for policy, rows in {"dense": [100] * LAYERS, "paper": [100, 100, 50, 50, 25, 25]}.items():
        profile = profiles[100, policy]
        # A layer's MLP runs only for the rows that go on.
        expected = 2 * (sum(rows) * attention + (sum(rows[1:]) + 1) * mlp + head)
        assert profile["product_gflops"] * profile["products_s"] * 1e9 == pytest.approx(expected)
        assert 0 < profile.pop("python_s") < profile["overhead_s"]
        norms, caches = (2 * LAYERS + 1) * 64, sum(rows) * 2 * 32
        assert profile["decode_bytes"] == 4 * (LAYERS * (attention + mlp) + head + norms + caches)
        assert profile.pop("machine_bytes_per_s") > 0
        selection_s = profile.pop("selection_s")
        assert (selection_s > 0) == (policy == "paper")
        parts = [value for name, value in profile.items() if name.endswith("_s") and name != "first_token_s"]
        assert min(parts) > 0
        assert sum(parts) + selection_s == pytest.approx(profile["first_token_s"])


def test_a_peer_that_dies_is_skipped_and_an_end_token_stops_nothing(bundle_copy):
    edit_json(bundle_copy / "manifest.json", end_token_ids=list(range(VOCAB)))
    race = Race(workloads.of_lengths(Bundle(bundle_copy), [5, 30], 1), 4, 1, lambda *_: None)
    race.entrants += [Entrant("dense", Ours(bundle_copy, EngineSettings()), Policy()), Entrant("crashing", Crashing())]
    race.measure_speed()
    assert "status 9" in race.skipped["crashing"]
    assert [[len(run.token_ids) for run in runs] for entrant in race.entrants for runs in entrant.runs] == [[4], [4]]


def test_a_peer_that_predicts_otherwise_has_a_divergence(bundle):
    race, ours = (
        Race(workloads.of_lengths(Bundle(bundle), [30], 1), 4, 1, lambda *_: None),
        Ours(bundle, EngineSettings()),
    )
    race.entrants += [Entrant("dense", ours, Policy()), Entrant("uniform", Crashing())]
    race.measure_divergence(ours)
    assert race.entrants[0].divergence < 1e-9 < 0.1 < race.entrants[1].divergence


def test_speed_ups_pair_the_runs_of_a_round():
    def entrant(name, policy, times):
        runs = [Run(first, first + decode, tokens) for first, decode, tokens in times]
        return Entrant(name, Crashing(), policy, peak_bytes=[1], runs=[runs])

    ours = entrant("dense", Policy(), [(1, 2, [1, 2, 3]), (2, 2, [1, 2, 3]), (10, 2, [1, 2, 3])])
    peer = entrant("peer", None, [(4, 1, [1, 2, 3]), (3, 1, [1, 9, 3]), (20, 4, [9, 2, 3])])
    own_row, peer_row = report.summarise([workloads.Workload("", [[0]] * 3)], [ours, peer])
    assert own_row.speedups["peer"].first_token == report.Spread(2, 1.5, 4)
    assert own_row.speedups["peer"].decode == report.Spread(0.5, 0.5, 2)
    assert own_row.decode_tokens_per_s.median == 1
    assert peer_row.same_as_dense == 4 / 9
    assert list(report.summarise([workloads.Workload("", [[0]] * 3)], [ours, peer], {2}))[1].same_as_dense == 2 / 3


def test_many_clients_are_timed_token_by_token(bundle, tmp_path, capsys):
    bench_bundle(bundle, "30", new_tokens=5, rounds=2, clients=3, threads=1, out=tmp_path / "bench.json")
    content = json.loads((tmp_path / "bench.json").read_text())
    assert [row["engine"] for row in content["load"]] == ["dense", "paper"]
    for row in content["load"]:
        assert (row["first_token_s"]["samples"], row["between_tokens_s"]["samples"]) == (2 * 6, 2 * 6 * 4)
        assert row["tokens_per_s"]["median"] == pytest.approx(5 * row["requests_per_s"]["median"])
    assert "one sequence at a time" in content["skipped"]["transformers"]
    assert "requests/s" in capsys.readouterr().out


def test_the_sums_of_a_load():
    ours = Entrant("dense", Crashing(), Policy(), load_runs=[[LoadRun(4, [[1, 2, 4], [3, 3.5, 4]])]])
    peer = Entrant("peer", Crashing(), load_runs=[[LoadRun(10, [[n, n + 1] for n in range(200)])]])
    own_row, peer_row = load.summarise([workloads.Workload("", [[0]])], [ours, peer])
    assert (own_row.requests_per_s.median, own_row.speedups["peer"].median) == (0.5, 2.5)
    assert (own_row.first_token_s, own_row.between_tokens_s) == (load.Latency(2, 3, 2), load.Latency(0.75, 2, 4))
    assert peer_row.first_token_s == load.Latency(99.5, 197, 200)


def test_why_each_peer_is_left_out(bundle_copy, tmp_path, monkeypatch):
    def reason(name, device="cpu"):
        with pytest.raises(LazyLLMError) as raised:
            peers.Peers(Bundle(bundle_copy).manifest, None, None, device, tmp_path).prepare(name)
        return str(raised.value)

    assert "give --model" in reason("transformers")
    assert "CPU only" in reason("onnxruntime-genai", "cuda")
    edit_json(bundle_copy / "manifest.json", quantisation={"bits": 4, "kept": []})
    assert "no int4 kernels" in reason("transformers")
    monkeypatch.setattr(peers, "find_spec", lambda name: None)
    assert "pip install llama-cpp-python" in reason("llama.cpp")


def test_a_gguf_of_another_precision_or_model_is_refused(tmp_path):
    engine = LlamaCpp(tmp_path, "int4", 6, 64)
    metadata = {"general.architecture": "llama", "llama.block_count": "6", "llama.embedding_length": "64"}
    engine._require_same_model(metadata | {"general.file_type": "2"})
    with pytest.raises(LazyLLMError, match="are not int4"):
        engine._require_same_model(metadata | {"general.file_type": "7"})
    with pytest.raises(LazyLLMError, match="not this bundle's model"):
        engine._require_same_model(metadata | {"general.file_type": "2", "llama.block_count": "7"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lengths": "12,x"}, "--lengths takes numbers"),
        ({"lengths": "0"}, "--lengths takes numbers"),
        ({"lengths": "150"}, f"150 prompt tokens and 32 new do not fit in a context of {CONTEXT}"),
        ({"new_tokens": CONTEXT}, "leave no room"),
        ({"peer": ["vllm"]}, "not 'vllm'"),
        ({"policy": ["retrieval"]}, "lazyllm-calibrate"),
        ({"requests": 4}, "--requests needs --clients"),
        ({"clients": 4, "requests": 3}, "too few for 4 clients"),
        ({"clients": 4, "profile": True}, "--profile is for one request"),
        ({"openvino": [Path("nowhere")]}, "holds no openvino_model.xml"),
        ({"profile": True, "backend": "torch"}, "--profile needs"),
    ],
)
def test_bad_options_are_refused_before_any_work(bundle, tmp_path, options, message):
    with pytest.raises(LazyLLMError, match=message):
        bench_bundle(bundle, out=tmp_path / "bench.json", **options)


def test_a_file_that_is_not_a_report_is_not_replaced(bundle, tmp_path):
    (tmp_path / "bench.json").write_text("{}")
    with pytest.raises(LazyLLMError, match="will not be replaced"):
        bench_bundle(bundle, out=tmp_path / "bench.json")
