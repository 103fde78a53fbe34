"""Run the GPU tests, then the GPU benchmark whatever they gave, and keep one JSON report. It installs nothing.

The report is rewritten after each test and each figure, so a run that is stopped keeps what it had.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
_REPORT = "LAZYLLM_GPU_REPORT"


def update_report(path: Path, part: str, **fields: object) -> None:
    report = json.loads(path.read_text()) if path.exists() else {}
    report.setdefault(part, {}).update(fields)
    (partial := path.with_name(f"{path.name}.partial")).write_text(json.dumps(report, indent=1))
    partial.replace(path)


def pytest_runtest_logreport(report: Any) -> None:
    """pytest loads this file as a plugin."""
    if report.when == "call" or not report.passed:
        outcome = {"outcome": report.outcome, **({} if report.passed else {"reason": report.longreprtext[-2000:]})}
        update_report(Path(os.environ[_REPORT]), "tests", **{report.nodeid: outcome})


def run(report: Path, *arguments: str | Path) -> int:
    sources = [str(ROOT / folder) for folder in ("runtime", "exporter", "plugins", "tools", "")]
    search_path = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": search_path, "PYTHONUNBUFFERED": "1", _REPORT: str(report)}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to benchmarks/gpu.py.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", choices=["tests", "benchmark"], help="for a machine with a time limit")
    options, others = parser.parse_known_args()
    (report := options.out.resolve()).unlink(missing_ok=True)
    commands = {
        "tests": ["-m", "pytest", "tests/gpu", "-q", "-rs", "-p", "benchmarks.gpu_check"],
        "benchmark": ["benchmarks/gpu.py", "--out", report, *others],
    }
    statuses = dict.fromkeys([options.only] if options.only else commands)
    update_report(report, "exit_status", **statuses)  # Null until that part has ended.
    for part in statuses:
        statuses[part] = run(report, *commands[part])
        update_report(report, "exit_status", **statuses)
    print(f"Wrote {options.out}")
    sys.exit(any(statuses.values()))


if __name__ == "__main__":
    main()
