"""Input past a stated limit is refused after reading little of it. The files are sparse past their first megabytes."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

from lazyllm_runtime import LazyLLMError
from lazyllm_runtime.files import MAX_NESTING, parse_json

HUGE = 5 * 2**30


def with_2_gb(name, *arguments):
    done = subprocess.run(
        [Path(sys.executable).with_name(name), *arguments],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stderr


@pytest.fixture(scope="module")
def huge_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("huge") / "huge.jsonl"
    with path.open("wb") as file:
        file.write(b"[" * (2**24 + 2**16))
        file.truncate(HUGE)
    return path


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("lazyllm-run", ["--prompt-file"], f"has {HUGE} bytes, and is longer than the limit of 1048576"),
        ("lazyllm-run", ["--prompt", "a", "--policy"], f"has {HUGE} bytes, and is longer than the limit of 1048576"),
        ("lazyllm-eval", ["--data"], "line 1 is longer than the limit of 16777216"),
        ("lazyllm-calibrate", ["--prompts"], "line 1 is longer than the limit of 16777216"),
    ],
)
def test_a_huge_file_is_refused_in_2_gb(bundle, huge_file, name, flags, message):
    status, errors = with_2_gb(name, bundle, *flags, huge_file)
    assert (status, errors.count("\n")) == (1, 1)
    assert message in errors


@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_nesting_is_allowed_up_to_its_limit(opening, closing):
    assert parse_json(opening * MAX_NESTING + "1" + closing * MAX_NESTING, "it")
    with pytest.raises(LazyLLMError, match=f"the limit is {MAX_NESTING} levels"):
        parse_json(opening * (MAX_NESTING + 1) + "1" + closing * (MAX_NESTING + 1), "it")
