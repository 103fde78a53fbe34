"""First token, decode rate and peak memory on the CPU, side by side with transformers."""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import compare, time_ours, time_transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import DTYPES, Bundle

# Without these, torch can spend half its time in page faults, and the comparison is unfair to it.
MALLOC_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": "4000000000", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
MEMORY_PROBE = """
import json, pathlib, sys
from lazyllm_runtime import LLM
LLM(sys.argv[1], threads=int(sys.argv[2])).generate(json.load(sys.stdin), 16, sys.argv[3])
print(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


def report_memory(bundle: Bundle, prompt: list[int], threads: int) -> None:
    manifest, shape = bundle.manifest, bundle.manifest.shape
    weights = sum(file.size for file in manifest.files.values() if file.name.endswith(".safetensors")) / 1e6
    per_token = 2 * shape.layers * shape.kv_heads * shape.head_size + shape.hidden_size
    caches = len(prompt) * per_token * DTYPES[manifest.dtype].itemsize / 1e6
    print(f"\nPeak memory at {len(prompt)} tokens; weights {weights:.0f} MB, caches {caches:.0f} MB")
    environment = {name: value for name, value in os.environ.items() if name not in MALLOC_SETTINGS}
    for policy in "dense", "paper":
        command = [sys.executable, "-c", MEMORY_PROBE, str(bundle.folder), str(threads), policy]
        peak = int(subprocess.check_output(command, input=str(prompt), text=True, env=environment)) * 1024 / 1e6
        print(f"{policy}: {peak:.0f} MB; 1.3 x weights + caches + 400 MB is {1.3 * weights + caches + 400:.0f} MB")


def main() -> None:
    if not MALLOC_SETTINGS.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | MALLOC_SETTINGS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="a float32 bundle exported from a Hub id or an alias")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "samples" / "long.txt")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    bundle = Bundle(options.bundle)
    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(
        bundle.manifest.source, dtype=torch.float32, attn_implementation="sdpa"
    )
    text = options.text.read_text(encoding="utf-8")[:100_000]
    tokens = np.resize(AutoTokenizer.from_pretrained(bundle.manifest.source)(text).input_ids, 8000).tolist()
    llm = LLM(options.bundle, device="cpu", threads=options.threads)
    engines = {"transformers": partial(time_transformers, model), "dense": partial(time_ours, llm, "dense")}

    with torch.inference_mode():
        expected = model(torch.tensor([tokens[:4096]]), logits_to_keep=1).logits.flatten().numpy()
    print(f"Largest logit error at 4096 tokens: {abs(llm.next_logits(tokens[:4096], 'dense') - expected).max():.1e}")
    compare(engines, tokens[:64], 64, options.rounds)
    compare(engines | {"paper": partial(time_ours, llm, "paper")}, tokens[:4096], 32, options.rounds)
    report_memory(bundle, tokens, options.threads)


if __name__ == "__main__":
    main()
