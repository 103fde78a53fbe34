"""Fit the threshold for passages to the user's prompts, by split conformal prediction."""

import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from lazyllm_runtime.errors import LazyLLMError, require_number
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy import Policy, Routing
from lazyllm_tools.calibration.budget import Budget
from lazyllm_tools.calibration.evidence import Label, ScoredRecord
from lazyllm_tools.calibration.ladders import SHORTEST_ROUTED_PROMPT
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.evaluation.records import Data, Record

_NO_LABEL, _NO_TIME = "in which no passage could be told to be the evidence", "beyond the time budget"
_SHARE_TO_COUNT_WORK = 0.05


class Recall:
    def __init__(self, value: float) -> None:
        self.value = require_number("--recall", value)
        if not 0 < self.value < 1:
            raise LazyLLMError(f"--recall must be above 0 and under 1, such as 0.98, not {value}")
        # In decimal, as the user wrote it: in floating point, 1 - 0.9 is under a tenth.
        self._miss_rate = 1 - Fraction(str(self.value))
        self.fewest_prompts = math.ceil(1 / self._miss_rate) - 1

    def threshold(self, largest: Sequence[float]) -> float:
        """From the largest that keeps each prompt's evidence. A new prompt's is as likely to take any rank."""
        self.require(len(largest), Counter())
        return sorted(largest)[math.floor(self._miss_rate * (len(largest) + 1)) - 1]

    def require(self, prompts: int, left_out: Counter[str]) -> None:
        if prompts < self.fewest_prompts:
            raise LazyLLMError(
                f"a recall of {self.value} needs at least {self.fewest_prompts} usable prompts, and there are at most "
                f"{prompts}" + f" (left out: {listed(left_out)})" * bool(+left_out) + "; give more, or a lower --recall"
            )


@dataclass(frozen=True)
class RecallFit:
    fit: Fit
    recall: float
    labels: Counter[str]
    left_out: Counter[str]
    prefill_work: float
    """On the sample, as a share of dense's tokens x layers."""


def listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {what}" for what, count in counts.most_common() if count)


def fit_threshold(recall: Recall, data: Data, default: Policy, load: Callable[[], Model], budget: Budget) -> RecallFit:
    """On top of the cuts of `default`."""
    records, left_out = _usable(data)
    recall.require(len(records), left_out)
    budget.require(0)
    model, policy = load(), _with_threshold(default, 1)
    labels, largest, used, slowest_s = Counter[str](), list[float](), list[Record](), 0.0
    budget.expect(len(records))
    for done, record in enumerate(random.Random(0).sample(records, len(records))):
        if len(used) >= recall.fewest_prompts and budget.left_s < 2 * slowest_s + _SHARE_TO_COUNT_WORK * budget.spent_s:
            left_out[_NO_TIME] = len(records) - done
            break
        budget.step("Finding the evidence")
        started_s = budget.spent_s
        if found := ScoredRecord(model, record, policy).largest_threshold():
            labels[found[0].value] += 1
            largest.append(found[1])
            used.append(record)
        else:
            left_out[_NO_LABEL] += 1
            recall.require(len(records) - left_out[_NO_LABEL], left_out)
        slowest_s = max(slowest_s, budget.spent_s - started_s)
    if labels[Label.NOT_NEEDED.value] == len(used):
        raise LazyLLMError(
            f"none of the {len(used)} usable prompts has a passage that could be dropped, so they cannot fit a "
            f"threshold; a prompt needs {policy.min_prompt_tokens} tokens, several passages and a question"
        )
    policy = _with_threshold(default, threshold := recall.threshold(largest))
    note = f"fitted for a recall of {recall.value} on {len(used)} prompts"
    note += ", of which too many lose their evidence at any threshold, so no passage is dropped" * (not threshold)
    return RecallFit(Fit(policy, note=note), recall.value, labels, left_out, _work(model, used, policy, budget))


def _usable(data: Data) -> tuple[list[Record], Counter[str]]:
    """Copies of a prompt are one draw from the traffic, and the best labelled stands for them."""
    texts, distinct = [each for each in data.records if each.source], dict[bytes, Record]()
    for record in sorted(texts, key=lambda each: (not each.evidence_texts, not each.answers)):
        distinct.setdefault(record.prompt.tobytes(), record)
    left_out = {
        "that repeat another": len(texts) - len(distinct),
        "with images": len(data.records) - len(texts),
        "too long for the context": sum(map(len, data.too_long.values())),
    }
    return list(distinct.values()), Counter(left_out)


def _with_threshold(default: Policy, threshold: float) -> Policy:
    """Cuts follow the passages only if they do so by default, since nothing here shows that to be safe."""
    usual = default.routing
    min_keep = usual.min_keep if usual and usual.least_chance is not None and default.cuts else None
    routing = Routing(threshold=threshold, min_keep=min_keep) if threshold else Routing(None)
    base = default if default.cuts else Policy(min_prompt_tokens=SHORTEST_ROUTED_PROMPT)
    return replace(base, routing=routing)


def _work(model: Model, records: Sequence[Record], policy: Policy, budget: Budget) -> float:
    work = tokens = 0
    for record in records:
        work, tokens = work + model.plan(record.request, policy, 0).plan.prefill_work, tokens + len(record.prompt)
        if budget.left_s <= 0:  # The fit is done, and those so far are a random sample.
            break
    return work / (tokens * model.manifest.shape.layers)
