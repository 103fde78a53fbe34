"""What a killed process leaves, and a cache that is missing, read-only or full."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lazyllm_export.fitting.store import FitStore
from lazyllm_plugins import scratch
from lazyllm_plugins.cache import read_cached, resumable_folder, write_cached
from lazyllm_plugins.scratch import remove_abandoned, scratch_folder
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.training.run import TrainingRun

ROOT = Path(__file__).parents[2]
PALETTES = ROOT / "tests" / "fixtures" / "palette3"
KILLED_LOAD = """
import os, sys
from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import folder
expand = folder.expand
folder.expand = lambda *given: (expand(*given), os.kill(os.getpid(), 9))
LLM(sys.argv[1])
"""
KILLED_WRITE = """
import os
from lazyllm_plugins.cache import write_cached
os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
write_cached("kernel", b"code")
"""


def killed(script, *arguments, **environment):
    process = subprocess.run([sys.executable, "-c", script, *arguments], env=os.environ | environment)
    assert process.returncode == -signal.SIGKILL


def test_the_next_load_removes_the_palettes_that_a_killed_one_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (mine := tmp_path / "lazyllm-mine.partial").mkdir()
    with scratch_folder() as in_use:
        killed(KILLED_LOAD, PALETTES, TMPDIR=str(tmp_path), LAZYLLM_NATIVE="0")
        assert list(tmp_path.glob("*/*.expanded"))
        LLM(PALETTES)
        assert set(tmp_path.glob("*lazyllm*")) == {mine, in_use}


def test_palettes_with_no_temporary_folder_are_refused_with_advice(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(LazyLLMError, match="set TMPDIR"), Bundle(PALETTES).readable_weights([]):
        pass


def test_a_folder_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    locked = scratch.locked

    def overtaken(path):
        monkeypatch.setattr(scratch, "locked", locked)
        remove_abandoned(tmp_path)
        assert not path.exists()
        return locked(path)

    monkeypatch.setattr(scratch, "locked", overtaken)
    with scratch_folder(tmp_path) as folder:
        assert list(tmp_path.iterdir()) == [folder]
    assert not list(tmp_path.iterdir())


def test_no_module_makes_temporary_files_that_a_kill_would_leave():
    sources = [
        path for package in ("exporter", "plugins", "runtime", "tools") for path in (ROOT / package).rglob("*.py")
    ]
    makers = "TemporaryDirectory(", "NamedTemporaryFile(", "mkdtemp(", "mkstemp("
    assert sources and not [path for path in sources if any(maker in path.read_text() for maker in makers)]


def test_the_next_read_removes_what_a_killed_write_left_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYLLM_CACHE", str(tmp_path))
    killed(KILLED_WRITE)
    assert len(list(tmp_path.iterdir())) == 1
    assert read_cached("kernel") == b""
    assert not list(tmp_path.iterdir())


def test_work_that_nobody_resumes_is_removed_in_time(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYLLM_CACHE", str(tmp_path))
    old, resumed, recent = (resumable_folder("fitting", digit * 64) for digit in "abc")
    (mine := tmp_path / "fitting" / "mine").mkdir()
    for folder in old, resumed, mine:
        (folder / "state").touch()
        os.utime(folder, (0, 0))
    assert (resumable_folder("fitting", "b" * 64) / "state").exists()
    assert set(mine.parent.iterdir()) == {resumed, recent, mine}


@pytest.fixture
def homeless(monkeypatch):
    def no_such_user(uid):
        raise KeyError(uid)

    monkeypatch.setattr("pwd.getpwuid", no_such_user)
    for name in "HOME", "XDG_CACHE_HOME", "LAZYLLM_CACHE":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize("variable", ["LAZYLLM_CACHE", "XDG_CACHE_HOME"])
def test_a_cache_that_is_named_needs_no_home_folder(homeless, variable, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, str(tmp_path))
    write_cached("kernel", b"code")
    assert read_cached("kernel") == b"code"


@pytest.mark.parametrize("trouble", ["no home folder", "Not a directory", "No space left"])
def test_a_cache_that_cannot_be_written(homeless, trouble, tmp_path, monkeypatch, caplog):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if trouble == "Not a directory":  # Root could write to a folder that is only read-only.
        monkeypatch.setenv("LAZYLLM_CACHE", str(PALETTES / "manifest.json" / "cache"))
    elif trouble == "No space left":
        monkeypatch.setenv("LAZYLLM_CACHE", str(tmp_path))
        monkeypatch.setattr(os, "fsync", no_space)
    write_cached("kernel", b"code")
    assert read_cached("kernel") == b""
    with pytest.raises(LazyLLMError, match=f"{trouble}.*set LAZYLLM_CACHE"):
        FitStore("a" * 64).save({"matrix": {}})
    with TrainingRun(Bundle(PALETTES), "streams", [], 1, print) as run:
        run.save()
        run.save()
    assert caplog.text.count("cannot be resumed") == 1 and trouble in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
