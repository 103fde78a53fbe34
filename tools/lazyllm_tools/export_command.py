"""lazyllm-export"""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from textwrap import fill
from typing import Annotated

from typer import Option

from lazyllm_runtime.aliases import ALIASES
from lazyllm_runtime.bundle.reranker_files import store_reranker
from lazyllm_runtime.errors import LazyLLMError, needing_extra
from lazyllm_runtime.files import read_text
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration.budget import DEFAULT_BUDGET_S, OutOfTimeError
from lazyllm_tools.calibration.reranker_choice import named_reranker
from lazyllm_tools.command_line import RerankerOption, ThreadsOption, progress_bar, run_command

_MOST_FIT_CHARACTERS = 2**26


def export_bundle(
    model: Annotated[str, Option(help="A Hub id, a folder or an alias. It may be a LoRA adapter, which is merged.")],
    out: Annotated[str, Option(help="The folder to write the bundle to.")],
    target: Annotated[
        str | None, Option(help="tensorrt, torch or onnxruntime. Default: the first that runs on this machine's GPU.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="float32, float16 or bfloat16. Default: half precision for a GPU, else float32.")
    ] = None,
    max_context: Annotated[
        int | None, Option(help="The most tokens in a prompt and answer together. Default: the model's limit.")
    ] = None,
    no_calibrate: Annotated[bool, Option("--no-calibrate", help="Do not fit pruning policies to the model.")] = False,
    force: Annotated[
        bool, Option("--force", help="Write into a folder that is not empty, replacing only the bundle in it.")
    ] = False,
    quantize: Annotated[
        str | None,
        Option(help="w8a8 for speed; int8, int4 or int4-fit for memory; palette4 or palette3 for disk. Default: none."),
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a model on the Hub.")] = None,
    threads: ThreadsOption = None,
    fit_text: Annotated[
        Path | None, Option(help="A text file to fit int4-fit or a palette on. Default: the model writes one.")
    ] = None,
    fit_tokens: Annotated[
        int | None, Option(help="Tokens of that text to fit on. More take more time and memory. Default: 8192.")
    ] = None,
    time_budget: Annotated[float | None, Option(help="About this many seconds for that fitting. Default: 600.")] = None,
    reranker: RerankerOption = None,
    text_only: Annotated[
        bool, Option("--text-only", help="Of a model that also takes images or sound, export the language model alone.")
    ] = False,
) -> None:
    """Turn a Hugging Face checkpoint into a bundle of per-layer graphs, and calibrate it."""
    with needing_extra("export"):
        from lazyllm_export import export

    with progress_bar() as progress:
        # First, so that one which is refused costs no export, and replaces no bundle.
        reranker_files = None if reranker is None else named_reranker(reranker, threads, progress)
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
            threads=threads,
            fit_text=read_text(fit_text, str(fit_text), _MOST_FIT_CHARACTERS) if fit_text else None,
            fit_tokens=fit_tokens,
            time_budget=time_budget,
            text_only=text_only,
        )
    if reranker is not None:
        store_reranker(Path(out), reranker_files)
    print(f"Exported {model} to {out}", file=sys.stderr)
    if not no_calibrate:
        _calibrate(out, threads)


def _calibrate(out: str, threads: int | None) -> None:
    """The bundle is whole already, so a calibration that cannot run does not fail the export."""
    command = f"lazyllm-calibrate {shlex.quote(out)}"
    print("Calibrating, which takes minutes on a CPU. Ctrl-C skips it and keeps the bundle.", file=sys.stderr)
    try:
        with redirect_stdout(sys.stderr):
            calibrate_bundle(Path(out), threads=threads)
        return
    except OutOfTimeError as error:
        cause, command = f"it would take over {DEFAULT_BUDGET_S} s here", f"{command} --time-budget {error.enough_s}"
    except LazyLLMError as error:
        cause = str(error)
    print(f"Not calibrated: {cause}. Nothing is pruned until you run: {command}", file=sys.stderr)


def main() -> None:
    aliases = f"\b\n{fill('Aliases: ' + ', '.join(ALIASES), 76, break_on_hyphens=False)}"
    run_command(export_bundle, "lazyllm-export --model smollm2-135m --out engines/", aliases)
