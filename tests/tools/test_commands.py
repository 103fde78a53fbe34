import json
import subprocess
import sys
from pathlib import Path

import pytest

from lazyllm_runtime import LLM
from tests.commands import command


def test_export_then_run(checkpoint, tmp_path):
    out = tmp_path / "engines"
    options = "--no-calibrate", "--target", "onnxruntime"
    status, _, progress = command("lazyllm-export", "--model", checkpoint, "--out", out, *options)
    assert status == 0
    assert "[2/14] Layer 0\n" in progress
    assert "[14/14] Checksums\n" in progress
    status, printed, notes = command("lazyllm-run", out, "--chat", "--prompt", "Hello", "--max-new-tokens", "9")
    assert (status, printed) == (0, LLM(out).generate([{"role": "user", "content": "Hello"}], 9).text + "\n")
    assert "prunes nothing" in notes


def test_files_and_standard_input_give_the_same_prompt_however_saved(llm, bundle, tmp_path):
    saved = "\ufeff\r\n  Rifé\r\n\r\n模型\r\n \r\n".encode()
    (tmp_path / "prompt.txt").write_bytes(saved)
    expected = llm.generate("  Rifé\n\n模型", 32, "paper", temperature=1, seed=3)
    for source in ["--prompt-file", tmp_path / "prompt.txt"], []:
        options = "--json", "--policy", "paper", "--temperature", "1", "--seed", "3"
        status, printed, notes = command("lazyllm-run", bundle, *options, *source, stdin=saved)
        result = json.loads(printed)
        assert (status, notes) == (0, "")
        assert list(result) == ["text", "token_ids", "finish_reason", "stats"]
        assert result["token_ids"] == expected.token_ids
        assert result["stats"]["prompt_tokens"] == expected.stats.prompt_tokens


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ([], b"\n", "empty"),
        ([], "text".encode("utf-16"), "save it as UTF-8"),
        ([], "text".encode("utf-16-le"), "save it as UTF-8"),
        pytest.param([], b"x" * 2**21, "limit of 1048576", id="huge"),
        (["--prompt-file", "missing.txt"], b"", "missing.txt"),
        (["--prompt", "a", "--prompt-file", "b"], b"", "not both"),
        (["--prompt", "a", "--policy", "fast"], b"", "'fast'"),
        (["--prompt", "a", "--max-new-tokens", "many"], b"", "--max-new-tokens"),
    ],
)
def test_errors_are_one_line(bundle, arguments, stdin, cause):
    status, printed, errors = command("lazyllm-run", bundle, *arguments, stdin=stdin)
    assert status != 0
    assert printed == ""
    assert errors.startswith("error: ")
    assert errors.count("\n") == 1
    assert cause in errors


@pytest.mark.parametrize(
    ("line", "status", "cause"),
    [
        ('PYTHONIOENCODING=ascii "$@" --prompt a', 0, ""),
        ('"$@" --prompt a | true', 0, ""),
        ('"$@" --prompt a > /dev/full', 1, "No space left"),
        ('"$@" <&-', 1, "give a prompt"),
    ],
)
def test_awkward_standard_streams_give_no_traceback(bundle, line, status, cause):
    run = [Path(sys.executable).with_name("lazyllm-run"), bundle, "--policy", "dense"]
    done = subprocess.run(["sh", "-c", line, "sh", *run], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (status, status)
    assert cause in done.stderr


def test_a_missing_model_is_one_line(tmp_path):
    status, _, errors = command("lazyllm-export", "--model", tmp_path / "missing", "--out", tmp_path / "out")
    assert (status, errors.count("\n")) == (1, 1)
    assert "missing" in errors
    assert not list(tmp_path.iterdir())
