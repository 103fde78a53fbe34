import json
import shutil
from dataclasses import replace
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest

from lazyllm_runtime import LLM, Cut, LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import store_reranker
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy import Routing
from lazyllm_runtime.pruning.policy_names import resolve_policy
from lazyllm_tools import export_command
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration import calibrator
from lazyllm_tools.calibration.budget import Budget, OutOfTimeError, cpu_prefill_seconds
from lazyllm_tools.calibration.cases import ROUND, Case, Measure, probe_cases
from lazyllm_tools.calibration.ladders import default_ladder, early_ladder, full_ladder, routing_ladder
from lazyllm_tools.calibration.probes import SHAPES
from lazyllm_tools.calibration.search import Limit, Search
from lazyllm_tools.calibration.survey import WINDOWS, Survey
from lazyllm_tools.info_command import describe_bundle
from tests.checkpoints import make_checkpoint, random_prompt
from tests.commands import command

LADDER = [Policy([Cut(0, keep)]) for keep in (0.1, 0.2, 0.3)]


@pytest.fixture(autouse=True)
def few_probes(monkeypatch):
    monkeypatch.setattr(calibrator, "_ROUNDS", 2)


@pytest.fixture
def folder(long_bundle, tmp_path):
    store_reranker(copy := shutil.copytree(long_bundle, tmp_path / "engines"), None)
    return copy


@pytest.fixture
def clock(monkeypatch):
    """Stands still, but for the seconds in `steps`: each run of the model takes the next, and then `usual`."""
    clock = SimpleNamespace(now=0, steps=[], usual=1)

    def timed(run):
        def in_its_time(*arguments):
            clock.now += (seconds := clock.steps.pop(0) if clock.steps else clock.usual)
            result = run(*arguments)
            return result and replace(result, stats=replace(result.stats, ttft_s=seconds, total_s=seconds))

        return in_its_time

    for name in "follow", "complete":
        monkeypatch.setattr(Model, name, timed(getattr(Model, name)))
    for module in "budget", "cases":
        monkeypatch.setattr(f"lazyllm_tools.calibration.{module}.perf_counter", lambda: clock.now)
    return clock


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def traffic(path, records=9, **fields):
    text = "Crate {} holds lamps, rope and canvas for the north island. "
    path.write_text("".join(json.dumps({"prompt": text.format(n) * 14} | fields) + "\n" for n in range(records)))
    return path


class Scripted(Case):
    """Loses the given points on each rung of LADDER."""

    def __init__(self, *losses, kind="a", shape=""):
        self.shape = shape
        self.losses, self.kind, self.runs = dict(zip(LADDER, losses, strict=True)), kind, 0

    def measure(self, policy):
        self.runs += 1
        return Measure(80 - self.losses.get(policy, 0), seconds=7 * self.runs % 5)

    def prefill_work(self, policy):
        return 100 * policy.cuts[0].keep if policy.cuts else 100


def climb(fitting, held_out, margin=0, progress=lambda *_: None):
    budget = Budget(1e6, progress)
    budget.expect(len(fitting) + len(held_out))
    return Search("x", fitting, held_out, Limit(2, margin), budget, 1).climb(LADDER)


def test_the_fastest_safe_rung_wins_and_is_reported_on_other_cases():
    fitting = [Scripted(30, 1, 0) for _ in range(20)]
    fit = climb(fitting, [Scripted(0, 2, 0) for _ in range(3)])
    (row,) = fit.held_out
    assert (fit.policy, fit.note) == (LADDER[1], "")
    assert (row.prompts, row.dense_score, row.score, row.prefill_work) == (3, 80, 78, 0.2)
    assert fitting[-1].runs == 2  # The hopeless rung was given up before it came to this one.


def test_held_out_cases_can_turn_a_rung_down_and_the_report_says_so():
    fit = climb([Scripted(0, 0, 0)] * 4, [Scripted(9, 0, 0)] * 3)
    assert fit.policy == LADDER[1]
    assert "turned down 1" in fit.note


def test_gains_on_one_kind_do_not_hide_a_loss_on_another():
    cases = [Scripted(-20, 0, 0), Scripted(10, 0, 0, kind="b")] * 3
    assert climb(cases, cases).policy == LADDER[1]


def test_one_shape_that_is_far_down_is_enough_to_turn_a_rung_down():
    level = [Scripted(-5, 0, 0, shape="last") for _ in range(10)]
    assert climb(level, [*level[:3], *[Scripted(23, 0, 0, shape="first")] * 2]).policy == LADDER[1]
    alone = climb(level, [*level, Scripted(23, 0, 0, shape="first")])
    assert (alone.policy, "23.0 points on 1 prompt of the kind 'a first'" in alone.warnings[0]) == (LADDER[0], True)


@pytest.mark.parametrize(("loss", "prompts", "rung"), [(23, 2, 0), (30, 2, 1), (15, 4, 1)])
def test_dropping_distractors_may_move_two_probes_by_their_noise_but_not_four_alike(loss, prompts, rung):
    level = [Scripted(-10, 0, 0, shape="last") for _ in range(10)]
    held_out = [*level, *[Scripted(loss, 0, 0, shape="first")] * prompts]
    fit = Search("x", level, held_out, Limit(2, drops_distractors=True), Budget(1e6, lambda *_: None), 1).climb(LADDER)
    assert (fit.policy, bool(fit.warnings)) == (LADDER[rung], rung == 0)


@pytest.mark.parametrize(("fresh_loss", "rung"), [(-10, 0), (30, 1)])
def test_a_few_probes_turn_a_rung_down_only_if_fresh_ones_of_their_shape_agree(fresh_loss, rung):
    level, asked = [Scripted(-10, 0, 0, shape="last") for _ in range(10)], []
    fresh = [Scripted(fresh_loss, 0, 0, shape="first") for _ in range(4)]

    def more_like(case):
        asked.append(case.shape)
        return fresh

    fitting = [*level, *[Scripted(30, 0, 0, shape="first")] * 2]
    search = Search("x", fitting, level, Limit(2, drops_distractors=True), Budget(1e6, lambda *_: None), 1, more_like)
    assert (search.climb(LADDER).policy, asked) == (LADDER[rung], ["first"])


@pytest.mark.parametrize(("fresh_loss", "rung"), [(0, 0), (2, 1)])
def test_a_mean_that_may_be_past_the_limit_by_chance_is_judged_on_more_probes(fresh_loss, rung):
    fitting = [Scripted(loss, 0, 0, shape=str(shape)) for shape, loss in enumerate([28, 24, -2, -1, 3, 0, -3, -1])]
    level = Scripted(0, 0, 0, kind="b")
    fresh = {case: [Scripted(fresh_loss, 0, 0, shape=case.shape) for _ in range(4)] for case in fitting}
    limit, budget = Limit(2, drops_distractors=True), Budget(1e6, lambda *_: None)
    assert (
        Search("x", [*fitting, level], [level], limit, budget, 1, fresh.__getitem__).climb(LADDER).policy
        == LADDER[rung]
    )


def test_passages_are_judged_with_the_cuts_that_will_follow_them():
    ladder = routing_ladder(LADDER[0])
    assert [each.routing for each in ladder] == [Routing(), Routing(min_keep=None), Routing(0.015, min_keep=None)]
    assert {each.cuts for each in ladder} == {LADDER[0].cuts}
    assert [each.routing for each in routing_ladder(Policy())] == [each.routing for each in ladder[1:]]


def test_a_loss_that_may_be_noise_is_kept_with_a_warning():
    fitting = [Scripted(0, 0, 0) for _ in range(10)]
    fit = climb(fitting, [*fitting[:3], *(Scripted(loss, 0, 0, kind="b") for loss in (15, -5, -1))])
    assert fit.policy == LADDER[0]
    assert fit.warnings == ["x lost 3.0 points on 3 prompts of the kind 'b', which may be noise"]
    assert fit.held_out[0].interval is None


def test_progress_is_one_count_that_ends_full_and_tells_the_time_left():
    steps = []
    climb([Scripted(30, 1, 0) for _ in range(20)], [Scripted(0, 0, 0)], progress=lambda *step: steps.append(step))
    assert [done for _, done, _ in steps] == list(range(steps[-1][2]))
    assert "min left" in steps[-1][0]


def test_a_margin_counts_noise_against_a_rung():
    cases = [Scripted(20, 0, 0), Scripted(-18, 0, 0)] * 2
    assert (climb(cases, cases).policy, climb(cases, cases, margin=1).policy) == (LADDER[0], LADDER[1])


def test_with_no_safe_rung_it_stays_dense():
    fit = climb([Scripted(9, 9, 3)] * 4, [Scripted(0, 0, 0)])
    assert fit.policy == Policy()
    assert "candidate 3 lost 3.0 points on 4 prompts of the kind 'a'; no candidate" in fit.note


def surveyed(layers, finders, reader):
    """A survey of made-up attention: `finders` look at the evidence, and the layer `reader` at the prompt's body."""
    newest, window = np.ones((2, layers, 4, 400))
    newest[..., 0] = 4000
    newest[reader, :, 0] = 1
    for (layer, head), strength in finders.items():
        window[layer, head, 100:140] = strength
    attention = {
        width: dict(enumerate(each / each.sum(-1, keepdims=True)))
        for width, each in zip(WINDOWS, (newest, window), strict=True)
    }
    survey, probe = Survey(), SimpleNamespace(answers_at_once=True)
    survey.add(SimpleNamespace(shape="last", evidence=slice(100, 140), prompt=[0] * 400, probe=probe), attention)
    return survey


def test_the_survey_places_the_cuts():
    survey = surveyed(24, {(2, 1): 3, (5, 0): 2, (9, 3): 8, (9, 2): 7, (20, 0): 50}, reader=15)
    shape = SimpleNamespace(layers=24, heads=4)
    assert survey.finding_heads() == {2: [1], 9: [3, 2]}
    assert [cut.layer for cut in early_ladder(survey, shape)[0].cuts] == [2, 9]
    default = default_ladder(survey, shape)[0]
    assert [cut.layer for cut in default.cuts] == [16, 19]
    assert (15, 0) in default.scorers[0].heads


@pytest.mark.parametrize("layers", [1, 2, 3, 6, 17, 80])
def test_every_ladder_is_valid_for_any_model(layers):
    shape = SimpleNamespace(layers=layers, heads=4)
    for finders in {}, {(0, 0): 5}, {(layer, 1): 2 + layer for layer in range(layers)}:
        for reader in layers // 2, layers - 1:
            ladder = full_ladder(surveyed(layers, finders, reader), shape)
            assert ladder
            assert all(
                resolve_policy(each, SimpleNamespace(shape=shape, recurrences=[])).cuts or each.routing
                for each in ladder
            )


def test_probes_fit_differ_and_know_where_their_answers_are(long_bundle):
    llm = Model.load(long_bundle, EngineSettings())
    cases = list(islice(probe_cases(llm, 1024), 2 * len(ROUND)))
    assert len({tuple(case.prompt) for case in cases}) == len(cases)
    assert all(500 < len(case.prompt) <= 1024 for case in cases)
    found = [case for case in cases if case.probe.evidence]
    assert {case.kind for case in found} == {"question", "lookup"}
    assert {case.shape for case in found} == {"", *SHAPES}
    for case in found:
        assert llm.encoder.tokenizer.decode(case.prompt[case.evidence]) == case.probe.evidence
        assert case.probe.answer.strip() in case.probe.evidence


def test_a_model_that_answers_nothing_stays_dense_and_slow_steps_end_nothing(folder, clock, capsys, caplog):
    clock.steps = [200, 200]
    calibrate_bundle(folder)
    assert "too few probes" in capsys.readouterr().out
    llm = LLM(folder)
    assert [llm.generate(random_prompt(900), 1, name).stats.prompt_computed for name in (None, "retrieval")] == [1, 1]
    assert not caplog.records


def test_a_machine_that_stays_too_slow_is_told_early_what_would_do(folder, clock):
    clock.usual = 50
    with pytest.raises(OutOfTimeError) as refusal:
        calibrate_bundle(folder)
    assert clock.now < 1200 / 3 < 50 * 2 * len(ROUND) < refusal.value.enough_s


def test_the_first_estimate_does_not_count_time_spent_waiting_for_a_core(long_bundle, clock, monkeypatch):
    ticks = count(step=0.001)
    monkeypatch.setattr("lazyllm_tools.calibration.budget.thread_time", lambda: next(ticks) * 20)
    monkeypatch.setattr("lazyllm_tools.calibration.budget.perf_counter", lambda: next(ticks) * 10**6)
    assert 0 < cpu_prefill_seconds(Bundle(long_bundle).manifest, 1000) < 0.1


@pytest.mark.parametrize(("max_loss", "prunes"), [(100, True), (0, False)])
def test_fitting_to_the_users_prompts_on_a_busy_machine(folder, tmp_path, clock, max_loss, prunes, capsys):
    clock.steps = [1] * 2 * len(ROUND) + [300, 300]
    calibrate_bundle(folder, traffic(tmp_path / "mine.jsonl", 12), max_loss)
    manifest, printed = Bundle(folder).manifest, capsys.readouterr().out
    assert list(manifest.policies) == ["custom"]
    rows = manifest.policies["custom"].measured["held_out"]
    assert (LLM(folder).generate(random_prompt(900), 1, "custom").stats.prompt_computed < 0.5) == prunes
    assert "time budget" not in printed and "speedup" not in manifest.to_json()
    assert [row["prompts"] for row in rows] == [4] * prunes
    for row in rows:
        prompt = json.loads((tmp_path / "mine.jsonl").read_text().splitlines()[0])["prompt"]
        stats = LLM(folder).generate([{"role": "user", "content": prompt}], 1, "custom").stats
        assert row["prefill_work"] == pytest.approx(stats.prompt_computed, abs=0.01)
        assert f"{row['prefill_work']:.0%}\n" in printed


def test_a_report_gives_one_line_of_advice_and_no_speed_up_that_an_older_release_timed(folder, capsys):
    manifest = json.loads((path := folder / "manifest.json").read_text())
    row = {"kind": "question", "prompts": 3, "dense_score": 82, "score": 78, "interval": None}
    measured = {"held_out": [row | {"first_token_speedup": 2.72, "overall_speedup": 0.23}], "warnings": ["A!", "B!"]}
    path.write_text(json.dumps(manifest | {"policies": {"default": {"policy": {"cuts": []}, "measured": measured}}}))
    describe_bundle(folder)
    *_, scores, advice = (printed := capsys.readouterr().out).splitlines()
    assert scores.split() == ["default", "question", "3", "82.0", "78.0", "-4.0", "-"]
    assert "may lose accuracy" in advice and "lazyllm-eval" in advice and "A!" not in printed


def test_answers_that_dense_misses_justify_nothing_and_other_policies_stay(folder, tmp_path, capsys):
    calibrate_bundle(folder, traffic(tmp_path / "labelled.jsonl", answers=["never said"]), 2, "first")
    assert "scores 0.0 of 100" in capsys.readouterr().out
    calibrate_bundle(folder, traffic(tmp_path / "mine.jsonl"), 100, "default")
    llm = LLM(folder)
    first, default = (llm.generate(random_prompt(900), 1, name).stats.prompt_computed for name in ("first", None))
    assert first == 1
    assert default < 0.5


@pytest.mark.parametrize("interrupted", ["lazyllm_tools.calibration.survey.Survey.add", "os.fsync"])
def test_an_interrupted_calibration_leaves_the_bundle_as_it_was(folder, monkeypatch, interrupted):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = contents(folder)
    monkeypatch.setattr(interrupted, interrupt)
    with pytest.raises(KeyboardInterrupt):
        calibrate_bundle(folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"time_budget": 0}, r"--time-budget \d+"),
        ({"time_budget": float("nan")}, "--time-budget"),
        ({"max_loss": 1}, "with --prompts"),
        ({"prompts": 8}, "at least 9.*there are 8"),
        ({"prompts": 9, "name": "dense"}, "--name"),
    ],
)
def test_refusals_leave_the_bundle_as_it_was(folder, tmp_path, options, cause):
    before = contents(folder)
    if "prompts" in options:
        options = options | {"prompts": traffic(tmp_path / "mine.jsonl", options["prompts"])}
    with pytest.raises(LazyLLMError, match=cause):
        calibrate_bundle(folder, **options)
    assert contents(folder) == before


def test_export_calibrates_and_a_new_export_drops_the_old_policies(checkpoint, tmp_path):
    out = tmp_path / "engines"
    status, printed, notes = command("lazyllm-export", "--model", checkpoint, "--out", out, "--target", "onnxruntime")
    assert (status, printed) == (0, "")
    assert "too short for pruning" in notes and "the default reranker could not be added" in notes
    assert list(Bundle(out).manifest.policies) == ["default", "retrieval"]
    export_command.export_bundle(str(checkpoint), str(out), "onnxruntime", no_calibrate=True, force=True)
    assert not Bundle(out).manifest.policies


def test_export_skips_a_model_too_big_to_calibrate_without_loading_it(tmp_path, monkeypatch, capsys):
    estimate = calibrator.cpu_prefill_seconds

    def as_if_huge(manifest, tokens):
        files = {role: replace(file, size=file.size * 10**6) for role, file in manifest.files.items()}
        return estimate(replace(manifest, files=files), tokens)

    monkeypatch.setattr(calibrator, "cpu_prefill_seconds", as_if_huge)
    monkeypatch.setattr(Model, "__init__", None)
    checkpoint, out = make_checkpoint(tmp_path / "checkpoint", max_position_embeddings=1100), tmp_path / "my engines"
    export_command.export_bundle(str(checkpoint), str(out), "onnxruntime")
    assert f"lazyllm-calibrate '{out}' --time-budget " in capsys.readouterr().err
    assert not Bundle(out).manifest.policies
