import json
import os
import subprocess
import sys
from pathlib import Path

CASES = """
import os, pytest
def test_passes(): pass
def test_is_skipped(): pytest.skip("no GPU")
def test_fails(): assert 1 == 2
def test_meets_the_time_limit(): os._exit(9)
"""


def test_a_run_that_is_killed_keeps_the_outcomes_so_far(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    environment = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "LAZYLLM_GPU_REPORT": str(report := tmp_path / "report.json"),
    }
    command = [sys.executable, "-m", "pytest", "-p", "benchmarks.gpu_check"]
    assert subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True).returncode == 9
    passed, skipped, failed = json.loads(report.read_text())["tests"].values()
    assert (passed, skipped["outcome"], failed["outcome"]) == ({"outcome": "passed"}, "skipped", "failed")
    assert "no GPU" in skipped["reason"]
    assert "1 == 2" in failed["reason"]
