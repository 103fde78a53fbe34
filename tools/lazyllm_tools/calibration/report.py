"""Policies, and what calibration measured, in words."""

from collections.abc import Mapping

from lazyllm_runtime import Policy
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.command_line import print_table
from lazyllm_tools.evaluation.report import difference_text


def print_fits(fits: Mapping[str, Fit]) -> None:
    cells = [["policy", "held out", "prompts", "dense", "score", "against dense", "first token", "overall"]]
    for name, fit in fits.items():
        print(f"{name}: " + "; ".join(filter(None, [_described(fit.policy), fit.note])))
        for warning in fit.warnings:
            print(f"warning: {warning}")
        for row in fit.held_out:
            scores = (
                f"{row.dense_score:.1f}",
                f"{row.score:.1f}",
                difference_text(row.score - row.dense_score, row.interval),
            )
            speeds = f"{row.first_token_speedup:.2f}x", f"{row.overall_speedup:.2f}x"
            cells.append([f"{name}, {row.route}" if row.route else name, row.kind, str(row.prompts), *scores, *speeds])
    if len(cells) > 1:
        print_table(cells)


def _described(policy: Policy) -> str:
    cuts = ", ".join(f"{cut.keep:.0%} after layer {cut.layer}" for cut in policy.cuts)
    if not policy.routing or policy.routing.least_chance is None:
        return cuts and f"keeps {cuts}"
    signs = "on weaker signs than the default" if policy.routing.trusting else "where it finds one"
    return f"keeps the passages that match the question, {signs}, and otherwise {cuts or 'everything'}"
