"""Policies, and what calibration measured, in words."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from lazyllm_runtime import Policy
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.cache.kv_pool import MEGABYTE
from lazyllm_tools.calibration.storage import had_another_reranker, stored_fit
from lazyllm_tools.command_line import print_table
from lazyllm_tools.evaluation.report import difference_text


def describe_reranker(manifest: Manifest) -> str:
    if not (reranker := manifest.reranker):
        return "none, so passages are chosen by their words"
    return f"{reranker.name} ({reranker.licence or 'no licence stated'}, {reranker.size / MEGABYTE:,.1f} MB)"


def print_policies(manifest: Manifest, names: Iterable[str], folder: Path) -> None:
    fits = {name: stored_fit(name, manifest) for name in names}
    cells = [["policy", "held out", "prompts", "dense", "score", "against dense", "prefill work"]]
    for name, fit in fits.items():
        print(f"{name}: " + "; ".join(filter(None, [_described(fit.policy), fit.note])))
        for row in fit.held_out:
            scores = (
                f"{row.dense_score:.1f}",
                f"{row.score:.1f}",
                difference_text(row.score - row.dense_score, row.interval),
            )
            work = "-" if row.prefill_work is None else f"{row.prefill_work:.0%}"
            cells.append([f"{name}, {row.route}" if row.route else name, row.kind, str(row.prompts), *scores, work])
    if len(cells) > 1:
        print_table(cells)
        doubt = "Some kinds of prompt may lose accuracy" if any(fit.warnings for fit in fits.values()) else None
        command = f"lazyllm-eval {shlex.quote(str(folder))} --data FILE"
        print(f"{doubt or 'These scores are rough'}; for accuracy and speed on your own prompts, run: {command}")
    for name, stored in manifest.policies.items():
        if stored.policy.get("routing") is not None and had_another_reranker(name, manifest):
            print(f"{name!r} was fitted before the reranker changed; run lazyllm-calibrate for it again")


def _described(policy: Policy) -> str:
    cuts = ", ".join(f"{cut.keep:.0%} after layer {cut.layer}" for cut in policy.cuts)
    if not policy.routing or policy.routing.least_chance is None:
        return cuts and f"keeps {cuts}"
    signs = "on weaker signs than the default" if policy.routing.trusting else "where it finds one"
    return f"keeps the passages that match the question, {signs}, and otherwise {cuts or 'everything'}"
