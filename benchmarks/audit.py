"""How well the audit's `used_dropped` finds requests that lost their evidence, and how often it is false."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lazyllm_runtime.audit.outcomes import OUTCOMES, USED_DROPPED, compare, said, seen_text
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.plan import PASSAGES_ROUTE
from lazyllm_tools.evaluation.records import Record, read_data

ONE_PASSAGE = '{"routing": {"threshold": 1, "trusting": true, "min_keep": null}}'
"""Misses are rare under the default. This keeps little but the best passage, and so makes many."""


class Answers:
    """Stored as they come, so that a second run computes none."""

    def __init__(self, model: Model, path: Path) -> None:
        self._model, self._path = model, path
        self._known = json.loads(path.read_text()) if path.exists() else {}

    def of(self, record: Record, policy: str) -> str:
        if (key := f"{record.where} {policy}") not in self._known:
            generation = self._model.generation(record.request, record.task.max_new_tokens, policy)
            self._known[key] = said(self._model.complete(generation))
            self._path.write_text(json.dumps(self._known))
        return self._known[key]


@dataclass(frozen=True)
class Audited:
    outcome: str
    lost_evidence: bool
    gain: float
    """Over dense's answer, by the data set's metric."""


def audited(answers: Answers, record: Record, policy: str, planned: PlannedPrompt) -> Audited:
    pruned, dense = answers.of(record, policy), answers.of(record, "dense")
    seen = seen_text(planned)
    lost_evidence = any(each not in seen for each in record.evidence_texts)
    gain = record.score(pruned) - record.score(dense)
    return Audited(compare(pruned, dense, planned.passages, seen).outcome, lost_evidence, gain)


def report(policy: str, found: Sequence[Audited]) -> None:
    groups = {
        "evidence lost, and the answer is worse": [each for each in found if each.lost_evidence and each.gain < 0],
        "evidence lost, and it is no worse": [each for each in found if each.lost_evidence and each.gain >= 0],
        "evidence kept": [each for each in found if not each.lost_evidence],
    }
    print(f"{policy}: {len(found)} requests dropped passages")
    for name, group in groups.items():
        counts = (f"{sum(each.outcome == outcome for each in group)} {outcome}" for outcome in OUTCOMES)
        print(f"  {name}: {len(group)}, of which {', '.join(counts)}")
    flagged = [each for each in found if each.outcome == USED_DROPPED]
    false = [each for each in flagged if not each.lost_evidence]
    misled = sum(each.gain > 0 for each in false)
    print(f"  {len(false)} of {len(flagged)} {USED_DROPPED} are false; in {misled}, dense did worse", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("data", type=Path, nargs="+", help="records with 'evidence'")
    parser.add_argument("--answers", type=Path, required=True, help="a JSON file that keeps this bundle's answers")
    parser.add_argument("--limit", type=int, help="records of each data set")
    parser.add_argument("--policy", action="append", help="default: the bundle's, and one that keeps one passage")
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    model = Model.open(bundle, EngineSettings(threads=1), replans=True)
    answers = Answers(model, options.answers)
    records = read_data(bundle, options.data, None, options.limit, need_answers=True).records
    for policy in options.policy or [ONE_PASSAGE, "default"]:
        plans = ((each, model.plan(each.request, policy, 0)) for each in records if each.evidence_texts)
        pruned = ((record, planned) for record, planned in plans if planned.plan.route == PASSAGES_ROUTE)
        report(policy, [audited(answers, record, policy, planned) for record, planned in pruned])


if __name__ == "__main__":
    main()
