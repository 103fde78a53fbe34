"""lazyllm-calibrate"""

import re
from functools import cache, partial
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.backends.choice import MAX_THREADS, choose_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import require_integer, require_number
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy_names import DENSE, PAPER
from lazyllm_tools.calibration.budget import DEFAULT_BUDGET_S, Budget
from lazyllm_tools.calibration.calibrator import Calibrator
from lazyllm_tools.calibration.recall import Recall
from lazyllm_tools.calibration.report import describe_reranker, print_policies, print_promise
from lazyllm_tools.calibration.reranker_choice import with_chosen_reranker
from lazyllm_tools.calibration.storage import require_writable, store
from lazyllm_tools.command_line import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    RerankerOption,
    TasksOption,
    ThreadsOption,
    progress_bar,
    run_command,
)
from lazyllm_tools.evaluation.records import Data, read_data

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
    reranker: RerankerOption = None,
    recall: Annotated[
        float | None,
        Option(help="With --prompts: fit the threshold for passages, so that the evidence stays with this chance."),
    ] = None,
) -> None:
    """Fit pruning policies to a bundle's model, and store them in it."""
    if prompts is None and (max_loss, recall, name, tasks) != (None,) * 4:
        raise LazyLLMError("--max-loss, --recall, --name and --tasks go with --prompts")
    if recall is not None and max_loss is not None:
        raise LazyLLMError("--recall fits to evidence and --max-loss to answers; give one of them")
    wanted = None if recall is None else Recall(recall)
    name = "custom" if name is None else name
    if name in _RESERVED_NAMES:
        raise LazyLLMError(f"--name cannot be {name!r}, which is reserved")
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise LazyLLMError("--name takes up to 64 letters, digits, - and _")
    max_loss = require_number("--max-loss", _DEFAULT_MAX_LOSS if max_loss is None else max_loss)
    threads = None if threads is None else require_integer("threads", threads, 1, MAX_THREADS)
    bundle, settings = Bundle(folder), EngineSettings(backend, device, threads)
    require_writable(bundle)
    on_cpu = choose_backend(bundle.manifest, backend, device)[1] == "cpu"
    with progress_bar() as progress:
        budget = Budget(require_number("--time-budget", time_budget), progress)
        # Only when it is first needed, so that a calibration which is refused downloads nothing.
        chosen = cache(partial(with_chosen_reranker, bundle, reranker, threads, progress))
        calibrator = Calibrator(bundle, lambda: Model.open(chosen(), settings, replans=True), on_cpu, budget)
        data = read_data(bundle, [prompts], tasks, None, need_answers=False) if prompts else Data()
        promised, saw_images = None, False
        if prompts is None:
            fits = calibrator.fit_to_probes()
        elif wanted:
            promised = calibrator.fit_to_recall(wanted, data)
            fits = {name: promised.fit}
        else:
            fits = {name: calibrator.fit_to_records(name, data.records, max_loss)}
            saw_images = any(each.read_with_images for each in data.records)
        manifest = store(chosen(), fits, prompts.name if prompts else "probes", saw_images)
    print(f"reranker: {describe_reranker(manifest)}")
    print_policies(manifest, fits, folder)
    if promised:
        print_promise(promised, name, folder)
    print(f"Stored {' and '.join(map(repr, fits))} in {folder} after {budget.spent_s:.0f} s; choose with --policy.")


def main() -> None:
    run_command(calibrate_bundle, "lazyllm-calibrate engines/")
