"""Bundles of one model side by side: size, memory, speed, and a score on questions with only two passages."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

from timing import compare, our_tokens

from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.evaluation.contenders import Contender
from lazyllm_tools.evaluation.records import read_data
from lazyllm_tools.evaluation.top_passages import BM25, TopPassages


def peak_and_score(bundle: Path, data: Path, limit: int, settings: dict) -> tuple[float, float]:
    """The peak is in MiB, after a prompt of 512 tokens."""
    llm = LLM(bundle, **settings)
    llm.generate(list(range(512)), 8, "dense")
    peak, records = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        read_data(Bundle(bundle), [data], None, limit, True).records,
    )
    two_passages = Contender("bm25:2", llm._model.policy("dense"), top_passages=TopPassages(BM25, 2))
    prompts = [two_passages.given(llm._model, each) for each in records]
    outs = llm.generate_batch(prompts, records[0].task.max_new_tokens, "dense")
    return peak, fmean(record.score(out.text) for record, out in zip(records, outs, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("bundles", type=Path, nargs="+", help="the floating-point one first")
    parser.add_argument("--limit", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kv-cache-dtype", default="auto")
    options = parser.parse_args()
    settings = {"threads": options.threads, "kv_cache_dtype": options.kv_cache_dtype}
    for bundle in options.bundles:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            peak, score = fresh.submit(peak_and_score, bundle, options.data, options.limit, settings).result()
        size = sum(each.size for each in Bundle(bundle).manifest.files.values()) / 2**20
        print(f"{bundle}: {size:.0f} MiB on disk, a peak of {peak:.0f}, and a score of {score:.1f}", flush=True)
    engines = {str(each): partial(our_tokens, LLM(each, **settings), "dense") for each in options.bundles}
    prompt = read_data(Bundle(options.bundles[0]), [options.data], None, 1, False).records[0].prompt.tolist()
    compare(engines, prompt, 24, options.rounds)


if __name__ == "__main__":
    main()
