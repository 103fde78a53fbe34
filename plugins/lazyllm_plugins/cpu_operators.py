"""Compile the operators in cpu/ for this processor, at first use. Without them, ONNX Runtime's own kernels run."""

import ctypes
import hashlib
import logging
import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from lazyllm_plugins.cache import read_cached, write_cached
from lazyllm_plugins.scratch import scratch_folder

logger = logging.getLogger("lazyllm_runtime")

DOMAIN = "lazyllm.cpu"
ROTATION_BLOCK = 64
"""The only one that QuantiseRows has."""
EXPERT_OUTPUTS, EXPERT_INPUTS, MOST_EXPERT_INPUTS = 16, 16, 2**15
"""The expert operators take multiples of the first two. For W8A8, the inputs are a multiple of ROTATION_BLOCK."""
RECURRENT_COLUMNS, MOST_TAPS, MOST_KEY_SIZE = 16, 16, 512
"""Convolve takes a multiple of the first as its channels, and Scan as its value size."""

_FOLDER = Path(__file__).with_name("cpu")
_PROCESSORS = {
    "cascadelake": ["AVX512_SKX", "AVX512VNNI"],
    "skylake-avx512": ["AVX512_SKX"],
    "haswell": ["AVX2", "FMA3"],
}
_OPTIONS = "-std=c++17", "-O3", "-ffp-contract=fast", "-shared", "-fPIC", "-fvisibility=hidden"
_MEMFD_CREATE, _MFD_CLOEXEC = 319, 1
"""On x86-64 Linux, the only place where the operators run."""


def operator_library(head_size: int, domain: str = DOMAIN) -> Path | None:
    """For ONNX Runtime to register. A session needs another domain for each further head size."""
    wanted = os.environ.get("LAZYLLM_NATIVE") != "0" and head_size % 16 == 0 and head_size <= 512
    # Not -march=native: under an emulator, this process has fewer instructions than the compiler's.
    processor = next((name for name, needs in _PROCESSORS.items() if all(map(__cpu_features__.get, needs))), None)
    return build(head_size, processor, domain) if wanted and processor and platform.system() == "Linux" else None


@cache
def build(head_size: int, processor: str, domain: str = DOMAIN) -> Path | None:
    options = [*_OPTIONS, f"-march={processor}", f"-DHEAD_SIZE={head_size}", f'-DOPERATOR_DOMAIN="{domain}"']
    try:
        sources = [path.read_bytes() for path in sorted(_FOLDER.iterdir())]
        digest = hashlib.sha256(repr((sources, options, platform.libc_ver())).encode()).hexdigest()
        name = f"operators-{digest[:24]}.so"
        if not _is_whole(code := read_cached(name)):
            write_cached(name, code := _compile(options))
        return _load(code)
    except OSError as error:
        logger.warning("long prompts will be slower, without our CPU operators: %s", error)
        return None


def _compile(options: Sequence[str]) -> bytes:
    """With its checksum at the end: loading a library that was cut short would end the process."""
    if not shutil.which("g++"):
        raise OSError("install g++ to have them, or set LAZYLLM_NATIVE=0 to silence this")
    with scratch_folder() as scratch:
        library = scratch / "operators.so"
        environment = os.environ | {"TMPDIR": str(scratch)}  # For the compiler's own temporary files.
        command = ["g++", *options, str(_FOLDER / "operators.cpp"), "-o", str(library)]
        built = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        if built.returncode:
            raise OSError(next((line for line in built.stderr.splitlines() if "error" in line), "g++ failed"))
        code = library.read_bytes()
    return code + hashlib.sha256(code).digest()


def _is_whole(code: bytes) -> bool:
    return hashlib.sha256(code[:-32]).digest() == code[-32:]


def _load(code: bytes) -> Path:
    """From memory, so that no folder need be writable. It stays loaded for the life of the process."""
    libc = ctypes.CDLL(None, use_errno=True)  # A Python built for an old glibc, as conda's is, lacks os.memfd_create.
    if (descriptor := libc.syscall(_MEMFD_CREATE, b"lazyllm-operators", _MFD_CLOEXEC)) < 0:
        raise OSError(f"memfd_create failed: {os.strerror(ctypes.get_errno())}")
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(code)
    ctypes.CDLL(str(path))
    return path
