"""lazyllm-calibrate"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime import LazyLLMError, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import require_number
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy_names import DENSE, PAPER
from lazyllm_tools.calibration.budget import DEFAULT_BUDGET_S, Budget
from lazyllm_tools.calibration.calibrator import Calibrator
from lazyllm_tools.calibration.search import Fit
from lazyllm_tools.calibration.storage import require_writable, store
from lazyllm_tools.command_line import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    TasksOption,
    ThreadsOption,
    print_table,
    progress_bar,
    run_command,
)
from lazyllm_tools.evaluation.records import read_data
from lazyllm_tools.evaluation.report import difference_text

_DEFAULT_MAX_LOSS = 2.0
_RESERVED_NAMES = DENSE, PAPER, "random", "static", "critiprefill"


def calibrate_bundle(
    folder: BundleArgument,
    prompts: Annotated[Path | None, Option(help="Fit one policy to these JSONL records, not two to probes.")] = None,
    max_loss: Annotated[
        float | None, Option(min=0, max=100, help="With --prompts: the points, of 100, that it may lose. Default: 2.")
    ] = None,
    name: Annotated[
        str | None, Option(help="With --prompts: the policy's name; 'default' makes it the default. Default: custom.")
    ] = None,
    tasks: TasksOption = None,
    time_budget: Annotated[float, Option(min=0, help="The most seconds to take.")] = DEFAULT_BUDGET_S,
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Fit pruning policies to a bundle's model, and store them in it."""
    if prompts is None and (max_loss, name, tasks) != (None, None, None):
        raise LazyLLMError("--max-loss, --name and --tasks go with --prompts")
    name = "custom" if name is None else name
    if name in _RESERVED_NAMES:
        raise LazyLLMError(f"--name cannot be {name!r}, which is reserved")
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise LazyLLMError("--name takes up to 64 letters, digits, - and _")
    max_loss = require_number("--max-loss", _DEFAULT_MAX_LOSS if max_loss is None else max_loss)
    bundle = Bundle(folder)
    require_writable(bundle)
    load = partial(Model.load, folder, EngineSettings(backend, device, threads))
    on_cpu = device == "cpu" if device else (backend or bundle.manifest.target) != "tensorrt"
    with progress_bar() as progress:
        budget = Budget(require_number("--time-budget", time_budget), progress)
        calibrator = Calibrator(bundle, load, on_cpu, budget)
        if prompts is None:
            fits = calibrator.fit_to_probes()
        else:
            records = read_data(bundle, [prompts], tasks, None, need_answers=False).records
            fits = {name: calibrator.fit_to_records(name, records, max_loss)}
    store(bundle, fits, prompts.name if prompts else "probes")
    _print_fits(fits)
    print(f"Stored {' and '.join(map(repr, fits))} in {folder} after {budget.spent_s:.0f} s; choose with --policy.")


def _print_fits(fits: Mapping[str, Fit]) -> None:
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


def main() -> None:
    run_command(calibrate_bundle)
