"""lazyllm-export"""

import sys
from typing import Annotated

from typer import Option

from lazyllm_runtime.errors import needing_extra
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
    with needing_extra("export"):
        from lazyllm_export import export

    with progress_bar() as progress:
        export(model, out, target=target, dtype=dtype, max_context=max_context, force=force, progress=progress)
    print(f"Exported {model} to {out}", file=sys.stderr)


def main() -> None:
    run_command(export_bundle)
