"""Peak memory of an export at Llama-2-7B's width, by number of layers. 32 layers need 41 GB of free disk."""

import argparse
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from random_checkpoint import write_llama2_7b

PROBE = """
import pathlib, sys
from lazyllm_export import export
export(sys.argv[1], sys.argv[2], target="onnxruntime", dtype="float32")
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", type=int, nargs="*", default=[2, 8, 32])
    for layers in parser.parse_args().layers:
        with TemporaryDirectory() as scratch:
            checkpoint = write_llama2_7b(Path(scratch, "checkpoint"), layers)
            started = perf_counter()
            kibibytes = subprocess.check_output([sys.executable, "-c", PROBE, checkpoint, Path(scratch, "bundle")])
            print(
                f"{layers} layers: {int(kibibytes) * 1024 / 1e6:.0f} MB, {perf_counter() - started:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
