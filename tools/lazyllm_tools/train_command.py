"""lazyllm-train"""

from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lazyllm_runtime.backends.choice import MAX_THREADS, open_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import REGISTERS, STREAMS, addition_role
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import LazyLLMError, needing_extra, require_integer, require_number
from lazyllm_runtime.model import Model
from lazyllm_tools.calibration.storage import require_writable
from lazyllm_tools.command_line import (
    BundleArgument,
    DetailOption,
    TasksOption,
    ThreadsOption,
    progress_bar,
    run_command,
)
from lazyllm_tools.training.prompts import picture_questions, training_pictures, training_prompts


class Addition(StrEnum):
    STREAMS = STREAMS
    REGISTERS = REGISTERS


def train_bundle(
    addition: Annotated[
        Addition, Argument(help="streams guess the next tokens, to speed up decoding. registers sum up a picture.")
    ],
    folder: BundleArgument,
    prompts: Annotated[
        Path | None,
        Option(help="JSONL records, which need no answers; for registers, each a 'prompt' to ask. Default: generated."),
    ] = None,
    tasks: TasksOption = None,
    time_budget: Annotated[float, Option(min=1, help="About this many seconds, over all resumed runs.")] = 1800,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
    threads: ThreadsOption = None,
    images: Annotated[Path | None, Option(help="For registers: a folder of pictures like those to come.")] = None,
    detail: DetailOption = None,
) -> None:
    """Train a small addition to a bundle, from the model's own answers. Run it again to resume."""
    with needing_extra("torch"):
        import torch

        from lazyllm_runtime.backends.torch.memory import require_device
        from lazyllm_tools.training.registers import train_registers
        from lazyllm_tools.training.streams import train_streams

    if tasks and (not prompts or addition == REGISTERS):
        raise LazyLLMError("--tasks goes with --prompts, for streams")
    if addition == REGISTERS and not images:
        raise LazyLLMError("registers need --images, a folder of pictures")
    if addition == STREAMS and (images or detail):
        raise LazyLLMError("--images and --detail are for registers, not streams")
    bundle, budget_s = Bundle(folder), require_number("--time-budget", time_budget)
    if images and not bundle.manifest.vision:
        raise LazyLLMError("registers are for pictures, and this bundle's model reads only text")
    require_writable(bundle)
    learning_on = require_device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    # Earlier ones are about to be replaced, and may be the very thing that is wrong with the bundle.
    files = {role: file for role, file in bundle.manifest.files.items() if not role.endswith(addition_role(""))}
    bundle.manifest = replace(bundle.manifest, files=files, streams={}, registers={})

    def load() -> Model:
        """Where the bundle usually runs, since that decides whether streams pay."""
        running_on = "cpu" if bundle.manifest.target == "onnxruntime" else device
        return Model(bundle, open_backend(bundle, None, running_on, threads), EngineSettings())

    if threads is not None:
        torch.set_num_threads(require_integer("threads", threads, 1, MAX_THREADS))
    with progress_bar() as progress:
        if images:
            pictures, questions = training_pictures(images), picture_questions(prompts)
            measured = train_registers(bundle, load, learning_on, pictures, questions, detail, budget_s, progress)
        else:
            measured = train_streams(
                bundle, load, learning_on, training_prompts(bundle, prompts, tasks), budget_s, progress
            )
    found, use = _of_registers(measured) if images else _of_streams(measured)
    print(f"{found}\nStored them in {folder} after {measured['seconds']} s. {use}")


def _of_streams(measured: dict[str, Any]) -> tuple[str, str]:
    a_pass, pays = measured["tokens_a_pass"], measured["pays"]
    return (
        f"On {measured['held_out_prompts']} held-out prompts, the streams give {a_pass['streams']:.2f} tokens a pass "
        f"against prompt lookup's {a_pass['lookup']:.2f}, and decode {measured['speedup_over_lookup']:.2f}x as fast.",
        "They are now used by default." if pays else "They do not pay, so they are used only with --speculate streams.",
    )


def _of_registers(measured: dict[str, Any]) -> tuple[str, str]:
    return (
        f"Trained on {measured['trained_pictures']} pictures. On {measured['held_out_pictures']} held out, "
        f"the registers give dense's answer to {measured['same_answers']} of {measured['held_out_answers']} questions, "
        f"with a KL divergence of {measured['divergence']:.2f} a token.",
        "They are used only with --policy registers; check that with lazyllm-eval first.",
    )


def main() -> None:
    run_command(train_bundle, "lazyllm-train streams engines/ --time-budget 1800")
