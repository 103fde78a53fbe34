"""The base install, from a wheel and from a git URL, in an environment of its own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.network
ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_base_install_runs_a_bundle_without_torch(llm, bundle, tmp_path):
    source, scripts = tmp_path / "source", tmp_path / "environment" / "bin"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "engines", "build", "dist"))
    for step in ["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"]:
        run("git", *step, cwd=source)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", scripts.parent, cwd=tmp_path)
    pip = sys.executable, "-m", "pip", "--python", scripts / "python"

    for requirement in next(tmp_path.glob("*.whl")), f"git+{source.as_uri()}":
        run(*pip, "install", "--no-compile", requirement, cwd=tmp_path)
        installed = {package["name"] for package in json.loads(run(*pip, "list", "--format=json", cwd=tmp_path))}
        assert not installed & {"torch", "transformers"}
        printed = run(scripts / "lazyllm-run", bundle, "--chat", "--prompt", "Hello", "--json", cwd=tmp_path)
        assert json.loads(printed)["token_ids"] == llm.generate([{"role": "user", "content": "Hello"}]).token_ids

        export = [scripts / "lazyllm-export", "--model", "smollm2-135m", "--out", "out"]
        refused = subprocess.run(export, cwd=tmp_path, capture_output=True, text=True)
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "'export' extra" in refused.stderr
        run(*pip, "uninstall", "--yes", "lazyllm-trt", cwd=tmp_path)
