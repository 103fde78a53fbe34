"""The kernels' own source, compiled for the CPU. Run as a module, it checks a sanitized build against numpy."""

import ctypes
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from lazyllm_plugins.cuda_kernels import kernel_source
from lazyllm_plugins.operations import Buffer, TopK
from lazyllm_runtime.backends.memory import Memory
from lazyllm_runtime.backends.paged.decode import KernelAttention
from tests.plugins.attention_cases import check_attention
from tests.plugins.kernel_cases import CASES, CHECKS

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g", "-O0"]


def kernel_names(source):
    plain = re.findall(r"__global__ void (?:__launch_bounds__\(\w+\) )?([a-z]\w+)\(", source)
    return [*plain, *(f"attend_{heads}_{packs}" for heads, packs in re.findall(r"ATTEND\((\d), (\d)\)", source))]


def build_library(folder, dtype, flags=()):
    source = kernel_source(dtype)
    shim = Path(__file__).with_name("host_shim.h").read_text()
    library = Path(folder, f"{dtype}.so")
    command = ["g++", "-std=c++17", "-O1", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", library]
    subprocess.run(
        command,
        input="\n".join([shim, source, *(f"EXPORT({name})" for name in kernel_names(source))]),
        text=True,
        check=True,
    )
    return library


def emulated_launcher(library, backwards=False):
    loaded = ctypes.CDLL(str(library))

    def launcher(launch, stream):
        function = getattr(loaded, f"launch_{launch.kernel}")
        function.restype = ctypes.c_bool
        sizes = (ctypes.c_int * 32)(*map(ctypes.sizeof, launch.arguments))
        assert function(*launch.blocks, launch.threads, launch.argument_pointers(), sizes, backwards), launch

    return launcher


def host_runner(launcher):
    """A `run` for kernel_cases."""

    def run(operation, inputs, outputs):
        sources, targets = ([Buffer(array.ctypes.data, array.shape) for array in side] for side in (inputs, outputs))
        for launch in operation.launches(sources, targets):
            launcher(launch, 0)

    return run


if __name__ == "__main__":
    library, dtype, check = sys.argv[1:]
    if check == "overrun":
        short = np.lib.stride_tricks.as_strided(np.empty(299, np.int64), (300,))
        host_runner(emulated_launcher(library))(TopK(), [np.ones(300, np.float32), short], [short])
    else:
        for launcher in emulated_launcher(library), emulated_launcher(library, backwards=True):
            check_attention(Memory(), KernelAttention(Memory(), launcher, spare_parts=5), dtype)
            for name in [name for name, own_dtype in CASES if own_dtype == dtype]:
                CHECKS[name](host_runner(launcher), dtype)
