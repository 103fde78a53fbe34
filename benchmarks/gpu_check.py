"""Run the GPU tests, then the GPU benchmark whatever they gave, and write one JSON report. It installs nothing."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
_OUTCOMES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def run(*arguments: str | Path) -> int:
    sources = [str(ROOT / folder) for folder in ("runtime", "exporter", "plugins", "tools")]
    search_path = os.pathsep.join(filter(None, [*sources, os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | {"PYTHONPATH": search_path}
    ).returncode


def read_tests(junit: Path) -> list[dict[str, str]]:
    tests = []
    for case in ElementTree.parse(junit).iter("testcase") if junit.exists() else ():
        fault = next((child for child in case if child.tag in _OUTCOMES), None)
        outcome = {"outcome": "passed"}
        if fault is not None:
            outcome = {"outcome": _OUTCOMES[fault.tag], "reason": fault.get("message", "")}
        tests.append({"name": case.get("name", ""), **outcome})
    return tests


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to benchmarks/gpu.py.")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    options, others = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        junit, figures = Path(scratch, "tests.xml"), Path(scratch, "benchmark.json")
        tests_status = run("-m", "pytest", "tests/gpu", "-q", "-rs", f"--junitxml={junit}")
        benchmark_status = run("benchmarks/gpu.py", "--out", figures, *others)
        report = {
            "tests": {"status": tests_status, "cases": read_tests(junit)},
            "benchmark": {"status": benchmark_status, **(json.loads(figures.read_text()) if figures.exists() else {})},
        }
    options.out.write_text(json.dumps(report, indent=1))
    print(f"Wrote {options.out}")
    sys.exit(bool(tests_status or benchmark_status))


if __name__ == "__main__":
    main()
