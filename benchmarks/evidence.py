"""How often the evidence reaches the model, and for how much work. No layer runs, so a whole set takes seconds."""

import argparse
from collections import defaultdict
from pathlib import Path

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
        for record in (record for record in records if record.evidence is not None):
            tokens = contender.given_tokens(model, record)
            plan = model.plan(record.prompt[tokens].tolist(), contender.policy, 0).plan
            kept = keeps_evidence(record.evidence, tokens if plan.kept is None else tokens[plan.kept])
            for group in {record.dataset, f"{record.dataset} {record.shape}".strip()}:
                found[group].append((kept, plan.prefill_work / (bundle.manifest.shape.layers * len(record.prompt))))
        for group, rows in sorted(found.items()):
            kept, work = np.mean(rows, 0)
            print(f"{contender.name}, {group}: evidence in {kept:.1%} of {len(rows)} records, {work:.1%} of the work")


if __name__ == "__main__":
    main()
