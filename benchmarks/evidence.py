"""How often the evidence reaches the model, for how much work, and how long choosing takes. No layer runs."""

import argparse
from collections import defaultdict
from pathlib import Path
from time import perf_counter

import numpy as np

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_tools.evaluation.contenders import choose_contenders, keeps_evidence
from lazyllm_tools.evaluation.records import read_data
from lazyllm_tools.evaluation.superposed import LatestCache


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--policy", action="append", required=True)
    options = parser.parse_args()
    bundle, model = Bundle(options.bundle), Model.load(options.bundle, EngineSettings())
    records = read_data(bundle, options.data, None, None, need_answers=False).records
    for contender in choose_contenders(options.policy, bundle.manifest, LatestCache(), takes_query=False)[1:]:
        found = defaultdict(list)
        for record in records:
            started = perf_counter()
            given = contender.given(model, record)
            planned = model.plan(given, contender.policy, 0)
            seconds = perf_counter() - started
            places = contender.places(record, given)[planned.sent_places[planned.sent_places >= 0]]
            kept = np.nan if record.evidence is None else keeps_evidence(record.evidence, places)
            work = planned.plan.prefill_work / (bundle.manifest.shape.layers * len(record.prompt))
            for group in {record.dataset, f"{record.dataset} {record.shape}".strip()}:
                found[group].append((kept, work, len(planned.token_ids) / len(record.prompt), seconds))
        for group, rows in sorted(found.items()):
            kept, work, text, seconds = np.mean(rows, 0)
            evidence = "no evidence is labelled in" if np.isnan(kept) else f"evidence in {kept:.1%} of"
            print(
                f"{contender.name}, {group}: {evidence} {len(rows)} records, {text:.1%} of the tokens, "
                f"{work:.1%} of the work, {1000 * seconds:.0f} ms to choose"
            )


if __name__ == "__main__":
    main()
