"""lazyllm-eval"""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import needing_extra
from lazyllm_runtime.model import Model
from lazyllm_tools.command_line import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    KvCacheDtypeOption,
    TasksOption,
    ThreadsOption,
    print_table,
    progress_bar,
    run_command,
)
from lazyllm_tools.evaluation.comparison import compare
from lazyllm_tools.evaluation.contenders import choose_contenders
from lazyllm_tools.evaluation.journal import Journal
from lazyllm_tools.evaluation.records import read_data
from lazyllm_tools.evaluation.report import ReportFiles, table, write_report
from lazyllm_tools.evaluation.summary import summarise, summarise_shapes
from lazyllm_tools.evaluation.superposed import LatestCache


def evaluate_bundle(
    folder: BundleArgument,
    data: Annotated[list[Path], Option(help="Records in LongBench's JSONL format. May be repeated.")],
    policy: Annotated[
        list[str] | None,
        Option(
            help="A policy to compare with dense: a name, a JSON file, JSON text, a baseline such as "
            "bm25:3 or rerank:3, "
            "random:0.5 or static:0.5, or superposition:K. May be repeated. Default: the bundle's own."
        ),
    ] = None,
    tasks: TasksOption = None,
    limit: Annotated[int | None, Option(min=1, help="Use only the first records of each data set.")] = None,
    out: Annotated[Path, Option(help="The report. The plot and the journal go beside it.")] = Path("eval.json"),
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: ThreadsOption = None,
    give_query: Annotated[bool, Option("--give-query", help="Tell the policies each record's 'query'.")] = False,
    no_kl: Annotated[bool, Option("--no-kl", help="Skip the KL divergence, which may take a second run.")] = False,
    kv_cache_dtype: KvCacheDtypeOption = "auto",
) -> None:
    """Compare policies' answers and times on the same records. Run it again to resume."""
    with needing_extra("tools"):
        from lazyllm_tools.evaluation.plot import plot

    bundle = Bundle(folder)
    manifest = bundle.manifest
    cache = LatestCache()
    contenders = choose_contenders(policy or [], manifest, cache, give_query)
    loaded = read_data(bundle, list(dict.fromkeys(data)), tasks, limit, need_answers=True)
    files = ReportFiles(out)
    model = Model.load(folder, EngineSettings(backend, device, threads, kv_cache_dtype=kv_cache_dtype))
    setup = {
        "model": manifest.source,
        "dtype": manifest.dtype,
        "precision": manifest.precision,
        "backend": backend or manifest.target,
        "device": device,
        "threads": threads,
        "kv_cache_dtype": model.engine.scheduler.backend.cache_rows.dtype,
    }
    with progress_bar() as progress, closing(cache):
        journal = Journal(files.journal)
        outcomes = compare(
            model, loaded.records, contenders, journal, repr((setup, manifest.files)), not no_kl, progress
        )
    names = [each.name for each in contenders]
    rows, shape_rows = summarise(loaded, outcomes, names), summarise_shapes(loaded, outcomes, names)
    write_report(files.report, setup, contenders, loaded, outcomes, rows, shape_rows)
    plot(rows, files.plot)
    print_table(table([*rows, *shape_rows]))
    print(f"Wrote {files.report} and {files.plot}", file=sys.stderr)


def main() -> None:
    run_command(evaluate_bundle, "lazyllm-eval engines/ --data samples/questions.jsonl")
