"""Each installed GPU back end beside transformers, on random float16 weights of Llama-2-7B's shape. No network."""

import argparse
import gc
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import onnxruntime
import torch
from random_checkpoint import write_llama2_7b
from timing import compare, our_tokens
from transformers import AutoModelForCausalLM

from lazyllm_export import export
from lazyllm_export.engines import runnable_package
from lazyllm_runtime import LLM
from lazyllm_runtime.engine.observer import Observer
from lazyllm_tools.bench.engines import transformers_tokens

NEW_TOKENS = 17


def installed_backends() -> list[str]:
    missing = {
        "tensorrt": None if runnable_package() else "no TensorRT that runs on this GPU is installed",
        "onnxruntime": None
        if "CUDAExecutionProvider" in onnxruntime.get_available_providers()
        else "onnxruntime-gpu is not installed",
        "torch": None,
    }
    for backend, reason in missing.items():
        if reason:
            print(f"SKIPPED the {backend} benchmark: {reason}")
    return [backend for backend, reason in missing.items() if not reason]


def timed(function: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = perf_counter()
    function()
    torch.cuda.synchronize()
    return perf_counter() - started


def copy_bandwidth() -> float:
    """Bytes read and written a second."""
    source, target = torch.zeros(2, 2**30, dtype=torch.uint8, device="cuda")
    return 2 * 2**30 / min(timed(lambda: target.copy_(source)) for _ in range(5))


class SelectionTimer(Observer):
    """Waiting for the device around each selection makes this an upper bound."""

    seconds = 0.0

    @contextmanager
    def selecting(self) -> Iterator[None]:
        torch.cuda.synchronize()
        started = perf_counter()
        yield
        torch.cuda.synchronize()
        self.seconds += perf_counter() - started


def selection_seconds(llm: LLM, prompt: list[int]) -> float:
    with llm._model.engine.observed_by(timer := SelectionTimer()):
        llm.next_logits(prompt, "paper")
    return timer.seconds


def benchmark(bundle: Path, backend: str, peer: torch.nn.Module, lengths: list[int], bandwidth: float) -> None:
    llm, layers = LLM(bundle, backend=backend, device="cuda"), peer.config.num_hidden_layers
    uncut = max(1, layers // 8)
    thirty_percent = {"cuts": [{"layer": uncut - 1, "keep": max(0.01, (0.3 * layers - uncut) / (layers - uncut))}]}
    engines = {"transformers": partial(transformers_tokens, peer)}
    policies = {name: name for name in ("dense", "paper", "critiprefill")} | {"30% of rows": thirty_percent}
    for name, policy in policies.items():
        engines[f"{backend} {name}"] = partial(our_tokens, llm, policy)
    weight_bytes = 2 * peer.num_parameters(exclude_embeddings=True)
    for length in lengths:
        prompt = np.random.default_rng(0).integers(peer.config.vocab_size, size=length).tolist()
        timings = compare(engines, prompt, NEW_TOKENS, rounds=2)
        decode_rate = statistics.median(run.decode_rate for run in timings[f"{backend} dense"])
        step_bytes = weight_bytes + 4 * layers * length * peer.config.hidden_size
        first_s = statistics.median(run.first_token_s for run in timings[f"{backend} paper"])
        print(f"Dense decode reads at {decode_rate * step_bytes / bandwidth:.0%} of the copy bandwidth")
        print(f"Selection takes at most {selection_seconds(llm, prompt) / first_s:.1%} of paper's first token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384, 32768])
    parser.add_argument("--layers", type=int, default=8, help="8 keeps the run short; the model has 32")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("SKIPPED every GPU benchmark: torch finds no CUDA GPU. Nothing ran on a GPU.")
        return
    backends, bandwidth = installed_backends(), copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}, copying {bandwidth / 1e9:.0f} GB/s; {options.layers} of 32 layers")
    with TemporaryDirectory() as scratch:
        checkpoint = write_llama2_7b(Path(scratch, "checkpoint"), options.layers, max(options.lengths) + NEW_TOKENS)
        peer = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float16, attn_implementation="sdpa").cuda()
        for backend in backends:
            bundle = Path(scratch, "tensorrt" if backend == "tensorrt" else "onnxruntime")
            if not bundle.exists():
                export(checkpoint, bundle, target=bundle.name, dtype="float16")
            benchmark(bundle, backend, peer, options.lengths, bandwidth)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
