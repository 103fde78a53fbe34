"""lazyllm-diff"""

from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime.errors import LazyLLMError, needing_extra
from lazyllm_tools.command_line import BackendOption, BundleArgument, DeviceOption, ThreadsOption, run_command


def diff_bundle(
    folder: BundleArgument,
    model: Annotated[str | None, Option(help="The checkpoint to compare with. Default: the bundle's source.")] = None,
    prompt: Annotated[
        str | None, Option(help="The text to take activations from. Default: a short built-in one.")
    ] = None,
    policy: Annotated[
        str | None, Option(help="The policy of the pruned run. Default: paper, or the nearest that the model can run.")
    ] = None,
    backend: BackendOption = None,
    device: DeviceOption = None,
    save_inputs: Annotated[
        Path | None, Option(help="Instead of comparing, write one layer's inputs to this new file, for polygraphy run.")
    ] = None,
    layer: Annotated[int, Option(help="The layer whose inputs to save.")] = 0,
    threads: ThreadsOption = None,
) -> None:
    """Compare a bundle with transformers, layer by layer and end to end, dense and pruned."""
    with needing_extra("tools"):
        from lazyllm_tools.diff import Diff

    diff = Diff(folder, model, backend, device, threads)
    if save_inputs:
        diff.save_inputs(prompt, layer, save_inputs)
        return
    report = diff.compare(prompt, policy)
    print(f"Reference: {report.reference}\n\n{'Largest error':<14}{'dense':>10}{'pruned':>10}")
    failed = {fault.stage for fault in report.faults}
    for stage, dense in report.errors["dense"].items():
        print(
            f"{stage:<14}{dense:>10.1e}{report.errors['pruned'][stage]:>10.1e}  {'FAIL' if stage in failed else 'ok'}"
        )
    print()
    for kind, findings in ("near-tie, not a fault", report.near_ties), ("fault", report.faults):
        for finding in findings:
            print(f"{kind}: {finding.stage}: {finding.description}")
    if report.faults:
        raise LazyLLMError(f"the bundle first diverges at {report.faults[0].stage}: {report.faults[0].description}")
    print("The bundle matches.")


def main() -> None:
    run_command(diff_bundle, "lazyllm-diff engines/")
