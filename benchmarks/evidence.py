"""How often the evidence reaches the model, and for how much work. Layers run only on the records that are timed."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_tools.evaluation.contenders import Contender, choose_contenders, keeps_evidence
from lazyllm_tools.evaluation.records import Record, read_data
from lazyllm_tools.evaluation.superposed import LatestCache

TOGETHER = "all that are labelled"


def groups(record: Record) -> list[str]:
    return [record.dataset, *[TOGETHER] * (record.evidence is not None)]


def count(model: Model, contender: Contender, records: Sequence[Record]) -> None:
    found = defaultdict(list)
    for record in records:
        given = contender.given(model, record)
        planned = model.plan(given, contender.policy, 0)
        places = contender.places(record, given)[planned.sent_places[planned.sent_places >= 0]]
        kept = np.nan if record.evidence is None else keeps_evidence(record.evidence, places)
        work = planned.plan.prefill_work / (model.manifest.shape.layers * len(record.prompt))
        for group in groups(record):
            found[group].append((kept, work, len(planned.token_ids) / len(record.prompt)))
    for group, rows in sorted(found.items()):
        kept, work, text = np.mean(rows, 0)
        evidence = "no evidence is labelled in" if np.isnan(kept) else f"evidence in {kept:.1%} of"
        shares = f"{text:.1%} of the tokens, {work:.1%} of the work"
        print(f"{contender.name}, {group}: {evidence} {len(rows)} records, {shares}", flush=True)


def time(model: Model, contenders: Sequence[Contender], records: Sequence[Record]) -> None:
    """The contenders take turns on each record. The first is dense."""
    seconds, sizes = defaultdict(float), Counter(group for record in records for group in groups(record))
    for contender in contenders:
        contender.run(model, records[0], 1)
    for record in records:
        times = np.array([each.run(model, record, 1).outcome.ttft_s for each in contenders])
        for group in groups(record):
            seconds[group] += times
    for group, totals in sorted(seconds.items()):
        ratios = (f"{each.name} {totals[0] / own:.2f}x" for each, own in zip(contenders[1:], totals[1:], strict=True))
        print(f"{group}, {sizes[group]} records: dense takes {totals[0] / sizes[group]:.2f} s;", ", ".join(ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--policy", action="append", required=True)
    parser.add_argument("--time-every", type=int, metavar="N", help="time the first token on every Nth record instead")
    options = parser.parse_args()
    bundle, model = Bundle(options.bundle), Model.load(options.bundle, EngineSettings())
    records = read_data(bundle, options.data, None, None, need_answers=False).records
    contenders = choose_contenders(options.policy, bundle.manifest, LatestCache(), takes_query=False)
    if options.time_every:
        return time(model, contenders, records[:: options.time_every])
    for contender in contenders[1:]:
        count(model, contender, records)


if __name__ == "__main__":
    main()
