"""lazyllm-export"""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime.errors import LazyLLMError, needing_extra
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration.budget import DEFAULT_BUDGET_S, OutOfTimeError
from lazyllm_tools.command_line import progress_bar, run_command


def export_bundle(
    model: Annotated[str, Option(help="A Hub id, a checkpoint folder, or an alias such as smollm2-135m.")],
    out: Annotated[str, Option(help="The folder to write the bundle to.")],
    target: Annotated[
        str | None, Option(help="onnxruntime or tensorrt. Default: tensorrt if this machine can run it.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float32, float16 or bfloat16. Default: float16 for tensorrt, else float32.")
    ] = None,
    max_context: Annotated[
        int | None, Option(help="The most tokens in a prompt and answer together. Default: the model's limit.")
    ] = None,
    no_calibrate: Annotated[bool, Option("--no-calibrate", help="Do not fit pruning policies to the model.")] = False,
    force: Annotated[
        bool, Option("--force", help="Write into a folder that is not empty, replacing only the bundle in it.")
    ] = False,
    quantize: Annotated[
        str | None, Option(help="w8a8 for speed, int8 or int4 for size, each at some cost in accuracy. Default: none.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a model on the Hub.")] = None,
) -> None:
    """Turn a Hugging Face checkpoint into a bundle of per-layer graphs, and calibrate it."""
    with needing_extra("export"):
        from lazyllm_export import export

    with progress_bar() as progress:
        export(
            model,
            out,
            revision=revision,
            target=target,
            dtype=dtype,
            quantize=quantize,
            max_context=max_context,
            force=force,
            progress=progress,
        )
    print(f"Exported {model} to {out}", file=sys.stderr)
    if not no_calibrate:
        _calibrate(out)


def _calibrate(out: str) -> None:
    """The bundle is whole already, so a calibration that cannot run does not fail the export."""
    command = f"lazyllm-calibrate {shlex.quote(out)}"
    print("Calibrating, which takes minutes on a CPU. Ctrl-C skips it and keeps the bundle.", file=sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            calibrate_bundle(Path(out))
        return
    except OutOfTimeError as error:
        cause, command = f"it would take over {DEFAULT_BUDGET_S} s here", f"{command} --time-budget {error.enough_s}"
    except LazyLLMError as error:
        cause = str(error)
    print(f"Not calibrated: {cause}. The default policy is 'paper' until you run: {command}", file=sys.stderr)


def main() -> None:
    run_command(export_bundle)
