"""What every command shares: one-line errors, messages on standard error, and a progress bar."""

import io
import json
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from pathlib import Path
from time import monotonic
from typing import Annotated, Any, NoReturn

import typer
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from lazyllm_runtime import Completion, LazyLLMError, Preview, __version__
from lazyllm_runtime.bundle.hub import refuse_checkpoint

_MOST_SILENCE_S = 30


def _not_a_checkpoint(folder: Path) -> Path:
    refuse_checkpoint(str(folder), folder)
    return folder


BundleArgument = Annotated[
    Path, typer.Argument(callback=_not_a_checkpoint, metavar="DIR", help="A bundle made by lazyllm-export.")
]
BundleOrHubArgument = Annotated[
    Path, typer.Argument(metavar="DIR", help="A bundle made by lazyllm-export: its folder, or its id on the Hub.")
]
SpecialTokensOption = Annotated[
    bool,
    typer.Option(
        "--special-tokens-in-messages",
        help="Read special tokens that a message or document spells. Whoever writes one can then forge a turn.",
    ),
]
BackendOption = Annotated[
    str | None, typer.Option(help="onnxruntime, tensorrt or torch. Default: the bundle's target.")
]
DeviceOption = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. Default: cuda for a GPU's bundle, else cpu.")
]
KvCacheDtypeOption = Annotated[
    str,
    typer.Option(help="float32, float16 or int8. auto is exact, or for a quantised bundle the smallest that is safe."),
]
DetailOption = Annotated[
    str | None,
    typer.Option(help="low gives a model that splits pictures one tile of each. Default: the checkpoint's way."),
]
ThreadsOption = Annotated[int | None, typer.Option(help="CPU threads. Default: one a core.")]
RerankerOption = Annotated[
    str | None,
    typer.Option(
        metavar="ID|FOLDER|none",
        help="The cross-encoder that scores passages. Default: the bundle's own, or calibration adds one of 124 MB.",
    ),
]
TasksOption = Annotated[
    Path | None,
    typer.Option(help="A JSON file with each data set's template and metric. Default: tasks.json beside the records."),
]


def run_command(command: Callable[..., None], example: str, notes: str = "") -> None:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    epilog = f"{notes}\n\n\b\nExample:\n  {example}".lstrip("\n")  # \b keeps the example on one line.
    app.command(context_settings={"help_option_names": ["-h", "--help"]}, epilog=epilog)(command)
    parser = typer.main.get_command(app)
    parser.params.append(_version_option())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model can say what a terminal cannot show.
    logging.basicConfig(format="note: %(message)s")
    logging.getLogger("lazyllm_export").setLevel(logging.INFO)  # It says what it chose.
    warnings.filterwarnings("ignore", module="PIL")  # Of odd metadata, and of sizes that we go on to refuse.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so that clean-up runs.
    try:
        sys.exit(parser(standalone_mode=False))
    except (LazyLLMError, OSError) as error:
        _fail(str(error), 1)
    except typer.TyperException as error:
        _fail(f"{error.format_message()} (see --help)", 2)


class _ProgressLog:
    """Prints the first step of each kind, the last step, and others only to show that the work goes on."""

    def __init__(self) -> None:
        self._kinds: set[str] = set()
        self._printed_at = monotonic()

    def __call__(self, description: str, done: int, total: int) -> None:
        kind = re.sub(r"\d+|,.*", "", description)
        if kind not in self._kinds or done + 1 == total or monotonic() > self._printed_at + _MOST_SILENCE_S:
            print(f"[{done + 1}/{total}] {description}", file=sys.stderr)
            self._kinds.add(kind)
            self._printed_at = monotonic()


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on a terminal, and a few lines in a log."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield _ProgressLog()
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("")

    def update(description: str, done: int, total: int) -> None:
        bar.update(task, description=description, completed=done, total=total)
        bar.start()  # Not before the first step: a download draws its own bar.

    try:
        yield update
    finally:
        bar.stop()


def require_replaceable(flag: str, path: Path, mark: str) -> None:
    """Before any work is done: `path` can be written, and is new or has `mark` near its start, as our own files do."""
    if os.path.lexists(path):
        ours = False
        if path.is_file():
            with path.open("rb") as file:
                ours = mark.encode() in file.read(300)
        if not ours:
            raise LazyLLMError(f"{path} is not a {mark} and will not be replaced; move it, or change {flag}")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise LazyLLMError(f"cannot write {path}: its folder is read-only")


def require_report_path(out: Path, mark: str) -> None:
    """A JSON report, and the plot beside it."""
    if out.suffix != ".json":
        raise LazyLLMError(f"--out must name a .json file, not {out}")
    for path in out, out.with_suffix(".png"):
        require_replaceable("--out", path, mark)


def as_json_line(completion: Completion | Preview) -> str:
    """Calls and log-probabilities are left out unless there are some."""
    shown = asdict(completion)
    names = (each.name for each in fields(completion) if not each.kw_only or shown[each.name])
    return json.dumps({name: shown[name] for name in names})


def shortened(name: str) -> str:
    """JSON text or a long path would stretch every row of a table."""
    return name if len(name) <= 48 else f"{name[:22]}...{name[-23:]}"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first row is the heading. Cells are plain text, and are never wrapped or cut."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(set_cell_size, row, widths)).rstrip())


def _version_option() -> Any:
    """Made as any option is, but never passed to the command."""

    def show(wanted: bool) -> None:
        if wanted:
            print(f"lazyllm-trt {__version__}")
            raise typer.Exit

    def owner(
        version: Annotated[
            bool, typer.Option("--version", is_eager=True, callback=show, help="Show the version.")
        ] = False,
    ) -> None:
        pass

    app = typer.Typer(add_completion=False)
    app.command()(owner)
    option = typer.main.get_command(app).params[0]
    option.expose_value = False
    return option


def _fail(message: str, status: int) -> NoReturn:
    print("error:", " ".join(line.strip() for line in message.splitlines()), file=sys.stderr)
    try:
        print(end="", flush=True)
    except OSError:
        sys.stdout = None  # Or Python would try again as it exits, and report the failure a second time.
    sys.exit(status)
