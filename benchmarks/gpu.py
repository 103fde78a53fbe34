"""Each installed GPU back end beside transformers, on random weights of Llama-2-7B's shape. No network."""

import argparse
import gc
import statistics
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import onnxruntime
import torch
from gpu_check import update_report
from random_checkpoint import write_llama2_7b
from timing import compare, our_tokens
from transformers import AutoModelForCausalLM

from lazyllm_export import export
from lazyllm_export.engines import runnable_package
from lazyllm_runtime import LLM
from lazyllm_runtime.engine.observer import Observer
from lazyllm_tools.bench.engines import transformers_tokens

Figures = dict[str, object]

NEW_TOKENS, BATCH, BATCH_STEPS = 33, 32, 128
BATCH_LENGTHS = np.linspace(32, 512, BATCH, dtype=int).tolist()
TARGETS = {
    "dense first token, against transformers": 1.0,
    "first token at 30% of the rows, against dense": 3.0,
    "dense decode, as a share of the copy bandwidth": 0.6,
    f"{BATCH} sequences' tokens a second, against one's": 16.0,
}
PREFILL, PRUNING, DECODE, BATCHING = TARGETS


def why_skipped(backend: str, dtype: str) -> str | None:
    if backend == "tensorrt" and not runnable_package():
        return "no TensorRT that runs on this GPU is installed"
    if backend == "onnxruntime" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        return "onnxruntime-gpu is not installed"
    return "ONNX Runtime cannot run bfloat16" if (backend, dtype) == ("onnxruntime", "bfloat16") else None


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


def judged(target: str, found: float) -> Figures:
    print(
        f"{'met' if (is_met := found >= TARGETS[target]) else 'MISSED'}: {target}: {found:.2f}, for {TARGETS[target]}"
    )
    return {target: {"found": found, "target": TARGETS[target], "met": is_met}}


def decode_rate(llm: LLM, prompts: list[list[int]]) -> float:
    """Tokens a second, with the prefills' time taken off. The first round captures the CUDA graphs."""
    run = partial(llm.generate_batch, prompts, policy="dense", speculate="off", ignore_eos=True)
    whole, prefills = (min(timed(partial(run, count)) for _ in range(3)) for count in (1 + BATCH_STEPS, 1))
    return len(prompts) * BATCH_STEPS / (whole - prefills)


def measure_batch(llm: LLM, vocab_size: int) -> Figures:
    """Prompts of mixed length together, against the middle one alone."""
    random = np.random.default_rng(0)
    prompts = [random.integers(vocab_size, size=length).tolist() for length in BATCH_LENGTHS]
    alone, together = decode_rate(llm, [prompts[BATCH // 2]]), decode_rate(llm, prompts)
    return {"tokens_a_second": {"1": alone, str(BATCH): together}, **judged(BATCHING, together / alone)}


def measure(llm: LLM, peer: torch.nn.Module, length: int, bandwidth: float) -> Figures:
    layers = peer.config.num_hidden_layers
    uncut = max(1, layers // 8)
    thirty_percent = {"cuts": [{"layer": uncut - 1, "keep": max(0.01, (0.3 * layers - uncut) / (layers - uncut))}]}
    policies = {name: name for name in ("dense", "paper", "critiprefill")} | {"30% of rows": thirty_percent}
    engines = {"transformers": partial(transformers_tokens, peer)}
    engines |= {name: partial(our_tokens, llm, policy) for name, policy in policies.items()}
    prompt = np.random.default_rng(0).integers(peer.config.vocab_size, size=length).tolist()
    timings = compare(engines, prompt, NEW_TOKENS, rounds=2)
    first_s = {name: statistics.median(run.first_token_s for run in runs) for name, runs in timings.items()}
    rates = {name: statistics.median(run.decode_rate for run in runs) for name, runs in timings.items()}
    step_bytes = 2 * peer.num_parameters(exclude_embeddings=True) + 4 * layers * length * peer.config.hidden_size
    selecting = selection_seconds(llm, prompt) / first_s["paper"]
    print(f"Selection takes at most {selecting:.1%} of paper's first token")
    return {
        "first_token_s": first_s,
        "decode_tokens_a_second": rates,
        "selection_share_at_most": selecting,
        **judged(PREFILL, first_s["transformers"] / first_s["dense"]),
        **judged(PRUNING, first_s["dense"] / first_s["30% of rows"]),
        **judged(DECODE, rates["dense"] * step_bytes / bandwidth),
    }


def benchmark(checkpoint: Path, backend: str, dtype: str, lengths: list[int], bandwidth: float) -> Iterator[Figures]:
    with TemporaryDirectory() as bundle:
        export(checkpoint, bundle, target=backend, dtype=dtype)
        peer = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, attn_implementation="sdpa").cuda()
        # No more than is needed, since transformers keeps its own cache on the same GPU.
        tokens = 1.02 * max(max(lengths) + NEW_TOKENS, sum(BATCH_LENGTHS) + BATCH * (BATCH_STEPS + 64)) + 64
        pool_mb = tokens * (2 * peer.config.num_hidden_layers + 1) * 2 * peer.config.hidden_size / 2**20
        with LLM(bundle, backend=backend, device="cuda", kv_cache_mb=pool_mb, max_sequences=BATCH) as llm:
            yield {"batch": measure_batch(llm, peer.config.vocab_size)}
            for length in lengths:
                yield {f"{length} tokens": measure(llm, peer, length, bandwidth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[4096, 16384, 32768])
    parser.add_argument("--layers", type=int, default=32, help="the targets are for the model's 32; fewer run sooner")
    parser.add_argument("--dtypes", nargs="+", default=["float16"])
    parser.add_argument("--out", type=Path, help="a JSON file for the figures")
    options, runs = parser.parse_args(), {}

    def save(**fields: object) -> None:
        if options.out:
            update_report(options.out, "benchmark", **fields)

    if not torch.cuda.is_available():
        print("SKIPPED every GPU benchmark: torch finds no CUDA GPU. Nothing ran on a GPU.")
        return save(gpu=None)
    gpu, bandwidth = torch.cuda.get_device_name(), copy_bandwidth()
    print(f"{gpu}, copying {bandwidth / 1e9:.0f} GB/s; {options.layers} of 32 layers")
    save(gpu=gpu, torch=torch.__version__, layers=options.layers, copy_bytes_a_second=bandwidth)
    with TemporaryDirectory() as scratch:
        context = max(max(options.lengths) + NEW_TOKENS, max(BATCH_LENGTHS) + BATCH_STEPS + 1)
        checkpoint = write_llama2_7b(Path(scratch), options.layers, context)
        for dtype, backend in product(options.dtypes, ["torch", "tensorrt", "onnxruntime"]):
            name, reason = f"{backend} {dtype}", why_skipped(backend, dtype)
            print(f"\nSKIPPED {name}: {reason}" if reason else f"\n{name}")
            runs[name] = {"skipped": reason} if reason else {}
            try:
                for figures in () if reason else benchmark(checkpoint, backend, dtype, options.lengths, bandwidth):
                    runs[name] |= figures
                    save(runs=runs)
            except Exception as error:  # The other back ends still get their turn.
                traceback.print_exc()
                runs[name]["failed"] = repr(error)
            save(runs=runs)
            gc.collect()
            torch.cuda.empty_cache()
    sys.exit(any("failed" in run for run in runs.values()))


if __name__ == "__main__":
    main()
