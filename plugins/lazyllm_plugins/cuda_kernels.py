"""Compile the kernels with NVRTC at first use, and launch them through the CUDA driver."""

import ctypes
import hashlib
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import driver, nvrtc

from lazyllm_plugins.cache import read_cached, write_cached
from lazyllm_plugins.operations import Launch, Launcher

_FOLDER = Path(__file__).with_name("kernels")


def kernel_source(dtype: str) -> str:
    paths = [_FOLDER / "common.cuh", *sorted(_FOLDER.glob("*.cu"))]
    parts = (f'#line 1 "{path.name}"\n{path.read_text(encoding="utf-8")}' for path in paths)
    return "\n".join([f"#define LAZY_{dtype.upper()}", *parts])


def compile_kernels(dtype: str, architecture: int) -> bytes:
    """Machine code for sm_`architecture`. Unlike PTX, it loads on a driver older than the compiler."""
    source, options = kernel_source(dtype).encode(), [b"--gpu-architecture=sm_%d" % architecture, b"--std=c++17"]
    digest = hashlib.sha256(repr((source, options, _checked(nvrtc.nvrtcVersion()))).encode()).hexdigest()[:24]
    name = f"kernels-{digest}.cubin"
    if not (code := read_cached(name)):
        code = _compile(source, options)
        write_cached(name, code)
    return code


def current_launcher(dtype: str) -> Launcher:
    """The kernels, loaded once into the calling thread's CUDA context."""
    (context,) = _checked(driver.cuCtxGetCurrent())
    return _load(dtype, int(context))


@cache
def _load(dtype: str, context: int) -> Launcher:
    (device,) = _checked(driver.cuCtxGetDevice())
    attribute = driver.CUdevice_attribute
    (major,) = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device))
    (minor,) = _checked(driver.cuDeviceGetAttribute(attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device))
    (module,) = _checked(driver.cuModuleLoadData(compile_kernels(dtype, 10 * major + minor)))

    @cache
    def function(name: str) -> Any:
        return _checked(driver.cuModuleGetFunction(module, name.encode()))[0]

    def enqueue(launch: Launch, stream: int) -> None:
        pointers, grid, block = launch.argument_pointers(), (*launch.blocks, 1), (launch.threads, 1, 1)
        _checked(
            driver.cuLaunchKernel(function(launch.kernel), *grid, *block, 0, stream, ctypes.addressof(pointers), 0)
        )

    return enqueue


def _compile(source: bytes, options: list[bytes]) -> bytes:
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source, b"lazyllm.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytes(*_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC cannot compile the kernels: {log.decode().strip(chr(0)).strip()}")
        code = bytes(*_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return code
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise RuntimeError(f"CUDA reported {result[0].name}")
    return result[1:]
