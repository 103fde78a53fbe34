"""Policies, and what calibration measured, in words."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from lazyllm_runtime import Policy
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.cache.kv_pool import MEGABYTE
from lazyllm_runtime.pruning.policy_names import DEFAULT
from lazyllm_tools.calibration.recall import RecallFit, listed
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


def print_promise(found: RecallFit, name: str, folder: Path) -> None:
    bundle, flag = shlex.quote(str(folder)), f" --policy {name}" * (name != DEFAULT)
    print(f"Used {found.labels.total()} prompts: {listed(found.labels)}.")
    print(f"Left out: {listed(found.left_out) or 'none'}.")
    print(
        f"Promised: on traffic like the prompts used, a prompt's evidence is among the passages that stay with a "
        f"chance of at least {found.recall}. That is an average over samples; this one may be a little above or below."
    )
    print(
        "Not promised: right answers, what the cuts then keep, other traffic, prompts that could not be labelled, "
        "requests with a query, or another reranker."
    )
    print(f"On these prompts it leaves {found.prefill_work:.0%} of dense's prefill work, besides scoring passages.")
    print(f"Use it: lazyllm-run {bundle}{flag} --prompt TEXT")
    print(f"Check its answers on other prompts: lazyllm-eval {bundle} --policy {name} --data FILE")


def _described(policy: Policy) -> str:
    cuts = ", ".join(f"{cut.keep:.0%} after layer {cut.layer}" for cut in policy.cuts)
    if not policy.routing or policy.routing.least_chance is None:
        return cuts and f"keeps {cuts}"
    signs = "on weaker signs than the default" if policy.routing.trusting else "where it finds one"
    if policy.routing.threshold is not None:
        signs = f"at a threshold of {policy.routing.threshold:.3g} (the best always stays)"
    then = ""
    if cuts and (least := policy.routing.min_keep) is not None:
        least, shortest = max(policy.min_keep, least), policy.routing.shortest_to_cut
        then = f", and cuts what is left to {least} tokens or more if it has {shortest}"
    return f"keeps the passages that match the question, {signs}{then}; of other prompts, {cuts or 'everything'}"
