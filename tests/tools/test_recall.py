import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from lazyllm_runtime import LLM, Cut, LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.reranker_files import store_reranker
from lazyllm_runtime.planning.scorers.base import Judgement
from lazyllm_runtime.pruning.policy import Routing
from lazyllm_runtime.pruning.policy_names import named_policy
from lazyllm_tools import calibrate_command
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration.budget import Budget, OutOfTimeError
from lazyllm_tools.calibration.evidence import Label, ScoredRecord
from lazyllm_tools.calibration.recall import Recall, fit_threshold
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.calibration.storage import store
from lazyllm_tools.evaluation.records import Data, Record
from lazyllm_tools.evaluation.tasks import Task
from tests.commands import command
from tests.passages import ANSWER, PASSAGES, QUESTION, asking, chat, numbered
from tests.planners import POLICY, Planning, call, result

SCORES = {"Tarn": 0.9, "Osk": 0.5, "Fenby": 0.3, "Marlow": 0.2, "Dunn": 0.1, "Pell": 0.05}
SIX = numbered(PASSAGES[:6])


class FixedScorer:
    threshold, most_kept = 0.1, 1

    def judge(self, question, passages, scoring):
        return Judgement(np.array([next(SCORES[name] for name in SCORES if name in each) for each in passages.texts]))


class Answering(Planning):
    """A real planner, and a model that always says the same."""

    def __init__(self, bundle, answer="", template=None):
        super().__init__(bundle, template, FixedScorer())
        self.answer, self.runs, self.manifest = answer, 0, Bundle(bundle).manifest

    def generation(self, *_):
        self.runs += 1

    def complete(self, _):
        return SimpleNamespace(text=self.answer)

    def plan(self, source, policy, _):
        return self(source, policy).prompt

    def record(self, prompt, answers=(), evidence=()):
        source = self.reader.read(prompt)
        return Record("", "", Task(), np.array(source.token_ids), answers, [], source=source, evidence_texts=evidence)

    def largest(self, prompt, **labels):
        return ScoredRecord(self, self.record(prompt, **labels), POLICY).largest_threshold()

    def sample(self, count, **labels):
        return [self.record(chat(f"{SIX}\n\n{'Please, ' * n}{QUESTION}"), **labels) for n in range(count)]


def traffic(path, numbers):
    """Each asks about Marlow Abbey, and the first has its evidence in a passage that matches far less."""
    records = [
        {"messages": asking(f"{'Please, ' * (n % 12)}{QUESTION}{'?' * (n // 12)}"), "answers": ["47 metres"]}
        | ({} if n else {"evidence": ["Blue slate"]})
        for n in numbers
    ]
    path.write_text("".join(json.dumps(each) + "\n" for each in records))
    return path


@pytest.mark.parametrize(("recall", "prompts"), [(0.9, 9), (0.9, 19), (0.9, 24), (0.98, 49), (0.98, 120), (0.8, 14)])
def test_the_promised_rate_holds_over_random_splits_and_the_next_rank_would_break_it(recall, prompts):
    generator, kept, kept_by_the_next = np.random.default_rng(0), [], []
    population = generator.beta(0.5, 2, 600)
    for _ in range(3000):
        sample, unseen = np.split(generator.permutation(population), [prompts])
        threshold = Recall(recall).threshold(sample.tolist())
        kept.append(np.mean(unseen >= threshold))
        kept_by_the_next.append(np.mean(unseen >= sample[sample > threshold].min()))
    noise = 3 * np.std(kept) / len(kept) ** 0.5
    assert np.mean(kept_by_the_next) + noise < recall <= np.mean(kept) + noise


@pytest.mark.parametrize(("recall", "fewest"), [(0.98, 49), (0.9, 9), (0.95, 19), (0.97, 33), (0.8, 4), (0.3, 1)])
def test_the_fewest_prompts_are_exact(recall, fewest):
    assert Recall(recall).threshold(range(1, fewest + 1)) == 1
    with pytest.raises(LazyLLMError, match=f"at least {fewest} usable"):
        Recall(recall).threshold(range(fewest - 1))


@pytest.mark.parametrize(
    ("labels", "said", "found"),
    [
        ({"evidence": [ANSWER], "answers": ["barley"]}, "", (Label.EVIDENCE, 0.2)),
        ({"evidence": ["five arches", "Herring boats"]}, "", (Label.EVIDENCE, 0.1)),
        ({"evidence": ["for roofs.\n\n[4] Marlow"]}, "", (Label.EVIDENCE, 0.2)),
        ({"evidence": [QUESTION]}, "", (Label.EVIDENCE, 1)),
        ({"answers": ["pears", "blue  SLATE"]}, "", (Label.ANSWERS, 0.3)),
        ({"answers": ["7 metres"]}, "Herring boats, I think.", (Label.QUOTED, 0.1)),
        ({}, "The well at Marlow Abbey is a landmark made of blue slate.", (Label.QUOTED, 0.3)),
        ({}, "The well at Marlow Abbey is a landmark.", None),
    ],
)
def test_the_largest_threshold_that_keeps_the_evidence(bundle, labels, said, found):
    model = Answering(bundle, said)
    assert (model.largest(asking(), **labels), model.runs) == (found, bool(said))


def test_evidence_that_the_template_escapes_stays_at_its_threshold_and_not_above(bundle):
    model, evidence = Answering(bundle, template="with tools"), r"\"Herring\" boats"
    prompt = [*chat(QUESTION), call(1, query="well"), result(1, SIX.replace("Herring", '"Herring"'))]
    assert model.largest(prompt, evidence=[evidence]) == (Label.EVIDENCE, 0.1)
    texts = [model(prompt, Policy(routing=Routing(threshold=each))).text for each in (0.1, 0.1001)]
    assert [evidence in text for text in texts] == [True, False]


def fit(model, records, budget_s=1e6):
    return fit_threshold(Recall(0.75), Data(records), Policy(), lambda: model, Budget(budget_s, lambda *_: None))


def test_prompts_that_show_nothing_do_not_make_up_the_sample(bundle):
    model = Answering(bundle, "Hm.")
    unlabelled = model.sample(5)
    labelled = [replace(each, answers=["47"]) for each in unlabelled]
    found = fit(model, [*unlabelled, *labelled[:3]])
    assert found.fit.policy.routing == Routing(threshold=0.2, min_keep=None)
    assert (found.labels.total(), sorted((+found.left_out).values())) == (3, [2, 3])
    with pytest.raises(LazyLLMError, match=r"at least 3 .* at most 2 .*3 in which no passage"):
        fit(model, [*unlabelled[2:], *labelled[:2]])
    with pytest.raises(LazyLLMError, match="none of the 3 usable prompts has a passage"):
        fit(model, [model.record(chat(each)) for each in "abc"])


def test_evidence_that_no_threshold_keeps_stops_passages_from_being_dropped(bundle):
    model = Answering(bundle)
    table = json.dumps({f"key-{n:04}": f"value-{n:04}" for n in range(40)}, indent=0)
    prompts = [chat(f"{table}\n\nWhat is the value of key-{n:04}?") for n in range(3)]
    found = fit(model, [model.record(each, evidence=["value-0030"]) for each in prompts])
    assert (found.fit.policy.routing, found.prefill_work) == (Routing(None), 1)


def test_the_time_budget_may_shorten_the_sample_but_not_below_the_fewest(bundle, monkeypatch):
    model = Answering(bundle, "47")
    monkeypatch.setattr("lazyllm_tools.calibration.budget.perf_counter", lambda: 10 * model.runs)
    found = fit(model, model.sample(9), 65)
    assert (found.labels.total(), found.left_out["beyond the time budget"]) == (5, 4)
    with pytest.raises(OutOfTimeError):
        fit(model, model.sample(9), 15)


@pytest.mark.parametrize(
    ("numbers", "options", "cause"),
    [
        (range(48), {"recall": 0.98}, "at least 49 .* at most 48"),
        ([*range(8)] * 2, {"recall": 0.9}, "at least 9 .* at most 8 .*8 that repeat"),
        *((range(9), {"recall": each}, "--recall must be") for each in (0, 1, 98, -0.5, float("nan"))),
        (range(9), {"recall": 0.9, "max_loss": 2}, "one of them"),
        (range(9), {"recall": 0.9, "time_budget": 0}, "--time-budget"),
        ((), {"recall": 0.9}, "with --prompts"),
    ],
)
def test_refusals_come_before_any_download_or_model(roomy_bundle, tmp_path, monkeypatch, numbers, options, cause):
    monkeypatch.setattr(calibrate_command, "with_chosen_reranker", lambda *_: pytest.fail("it came too far"))
    with pytest.raises(LazyLLMError, match=cause):
        calibrate_bundle(roomy_bundle, traffic(tmp_path / "mine.jsonl", numbers) if numbers else None, **options)


def test_the_command_stores_the_threshold_on_top_of_the_default_cuts(roomy_bundle, tmp_path):
    store_reranker(folder := shutil.copytree(roomy_bundle, tmp_path / "engines"), None)
    default = Policy([Cut(2, 0.5)], min_prompt_tokens=768, routing=Routing())
    store(Bundle(folder), {"default": Fit(default)}, "probes")
    prompts = traffic(tmp_path / "mine.jsonl", [*range(9), 1])
    status, printed, _ = command("lazyllm-calibrate", folder, "--prompts", prompts, "--recall", "0.9")
    stored = named_policy("custom", Bundle(folder).manifest)
    assert (status, replace(stored, routing=replace(stored.routing, threshold=None))) == (0, default)
    threshold = f"threshold of {stored.routing.threshold:.3g}"
    for words in threshold, "8 labelled by a passage", "1 that repeat", "least 0.9", "Not promised", "--policy custom":
        assert words in printed
    llm = LLM(folder)
    assert ["Blue slate" in llm.preview(asking(), name).text for name in ("custom", "default")] == [True, False]
