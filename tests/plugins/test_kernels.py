import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from lazyllm_plugins import cuda_kernels
from tests.plugins.emulation import SANITIZERS, build_library, kernel_names
from tests.plugins.kernel_cases import DTYPES


@pytest.mark.parametrize(
    ("dtype", "architecture"), [("float16", 80), ("float32", 89), ("bfloat16", 90), ("float16", 120)]
)
def test_kernels_compile(dtype, architecture):
    code = cuda_kernels.compile_kernels(dtype, architecture)
    assert code.startswith(b"\x7fELF")
    for kernel in kernel_names(cuda_kernels.kernel_source(dtype)):
        assert f".text.{kernel}\0".encode() in code


def test_compiled_kernels_are_cached_by_source(monkeypatch):
    code = cuda_kernels.compile_kernels("float16", 80)
    monkeypatch.setattr(cuda_kernels, "_compile", lambda *_: b"compiled again")
    assert cuda_kernels.compile_kernels("float16", 80) == code
    monkeypatch.setattr(cuda_kernels, "kernel_source", lambda dtype: "// edited")
    assert cuda_kernels.compile_kernels("float16", 80) == b"compiled again"


def test_a_compiler_error_is_reported():
    with pytest.raises(RuntimeError, match=r"NVRTC.*architecture"):
        cuda_kernels.compile_kernels("float16", 1)


@pytest.fixture(scope="module")
def run_sanitized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sanitized")
    library = cache(lambda dtype: build_library(folder, dtype, SANITIZERS))
    sanitizer = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    # Loaded first, the sanitizer also guards the arrays that numpy allocates.
    environment = os.environ | {"LD_PRELOAD": sanitizer, "ASAN_OPTIONS": "detect_leaks=0"}

    def run(check, dtype):
        command = [sys.executable, "-m", "tests.plugins.emulation", library(dtype), dtype, check]
        return subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    return run


@pytest.mark.parametrize("dtype", DTYPES)
def test_kernel_source_matches_numpy_under_sanitizers(run_sanitized, dtype):
    done = run_sanitized("all", dtype)
    assert done.returncode == 0, done.stderr


def test_the_sanitizer_would_catch_an_overrun(run_sanitized):
    done = run_sanitized("overrun", "float32")
    assert done.returncode != 0
    assert "heap-buffer-overflow" in done.stderr
    assert "top_k" in done.stderr
