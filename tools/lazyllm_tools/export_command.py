"""lazyllm-export"""

import os
import sys
from typing import Annotated

from typer import Option

from lazyllm_tools.command_line import needing_extra, progress_bar, run_command


def export_bundle(
    model: Annotated[str, Option(help="A Hub id, a checkpoint folder, or an alias such as smollm2-135m.")],
    out: Annotated[str, Option(help="The folder to write the bundle to.")],
    target: Annotated[str | None, Option(help="onnxruntime.")] = None,
    dtype: Annotated[str | None, Option(help="float32 (the default) or float16.")] = None,
    max_context: Annotated[
        int | None, Option(help="Tokens that the caches hold, prompt and answer together. Default: the model's limit.")
    ] = None,
    no_calibrate: Annotated[
        bool, Option("--no-calibrate", help="Do not fit pruning policies to the model. This release never does.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Write into a folder that is not empty, replacing only the bundle in it.")
    ] = False,
) -> None:
    """Turn a Hugging Face checkpoint into a bundle of per-layer graphs."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with needing_extra("export"):
        from lazyllm_export import export

    with progress_bar() as progress:
        export(model, out, target=target, dtype=dtype, max_context=max_context, force=force, progress=progress)
    print(f"Exported {model} to {out}", file=sys.stderr)


def main() -> None:
    run_command(export_bundle)
