"""lazyllm-train"""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from lazyllm_runtime.backends.choice import MAX_THREADS, open_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.stream_file import STREAMS_ROLE
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import LazyLLMError, needing_extra, require_integer, require_number
from lazyllm_runtime.model import Model
from lazyllm_tools.calibration.storage import require_writable
from lazyllm_tools.command_line import BundleArgument, TasksOption, ThreadsOption, progress_bar, run_command
from lazyllm_tools.training.prompts import training_prompts


class Addition(StrEnum):
    STREAMS = "streams"


def train_bundle(
    addition: Annotated[Addition, Argument(help="streams: they guess the next tokens, to speed up decoding.")],
    folder: BundleArgument,
    prompts: Annotated[Path | None, Option(help="JSONL records, which need no answers. Default: generated.")] = None,
    tasks: TasksOption = None,
    time_budget: Annotated[float, Option(min=1, help="About this many seconds, over all resumed runs.")] = 1800,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    threads: ThreadsOption = None,
) -> None:
    """Train a small addition to a bundle, from the model's own answers. Run it again to resume."""
    with needing_extra("torch"):
        import torch

        from lazyllm_runtime.backends.torch.memory import require_device
        from lazyllm_tools.training.streams import train_streams

    if tasks and not prompts:
        raise LazyLLMError("--tasks goes with --prompts")
    bundle, budget_s = Bundle(folder), require_number("--time-budget", time_budget)
    require_writable(bundle)
    learning_on = require_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # Earlier streams are about to be replaced, and may be the very thing that is wrong with the bundle.
    files = {role: file for role, file in bundle.manifest.files.items() if role != STREAMS_ROLE}
    bundle.manifest = replace(bundle.manifest, files=files, streams={})
    chosen = training_prompts(bundle, prompts, tasks)

    def load() -> Model:
        """Where the bundle usually runs, since that decides whether the streams pay."""
        running_on = "cpu" if bundle.manifest.target == "onnxruntime" else device
        return Model(bundle, open_backend(bundle, None, running_on, threads), EngineSettings())

    if threads is not None:
        torch.set_num_threads(require_integer("threads", threads, 1, MAX_THREADS))
    with progress_bar() as progress:
        measured = train_streams(bundle, load, learning_on, chosen, budget_s, progress)
    a_pass = measured["tokens_a_pass"]
    print(
        f"On {measured['held_out_prompts']} held-out prompts, the streams give {a_pass['streams']:.2f} tokens a pass "
        f"against prompt lookup's {a_pass['lookup']:.2f}, and decode {measured['speedup_over_lookup']:.2f}x as fast."
    )
    use = (
        "are now used by default" if measured["pays"] else "do not pay, so they are used only with speculate='streams'"
    )
    print(f"Stored them in {folder} after {measured['seconds']} s. They {use}.")


def main() -> None:
    run_command(train_bundle, "lazyllm-train streams engines/ --time-budget 1800")
