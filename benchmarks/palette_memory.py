"""What a training step keeps for its backward pass, with plain DKM and with eDKM, on a layer of Llama-2-7B's shape."""

import argparse
import resource
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

from lazyllm_export.fitting.dkm import edkm, k_means, plain_dkm

HIDDEN, INNER = 4096, 11008
SHAPES = [(HIDDEN, HIDDEN)] * 4 + [(INNER, HIDDEN)] * 2 + [(HIDDEN, INNER)]
MEGABYTE = 2**20


def step(method: Callable, bits: int, iterations: int, share: int) -> tuple[float, float]:
    """In MB: the tensors saved for the backward pass, and how far the process's peak rose."""
    matrices = [torch.randn(rows // share, columns).mul_(18).round_().clamp_(-64, 64) for rows, columns in SHAPES]
    tables, saved = [k_means(each, 2**bits) for each in matrices], {}
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        soft = [
            method(each.requires_grad_(), table, 20, iterations)[0]
            for each, table in zip(matrices, tables, strict=True)
        ]
    sum(each.sum() for each in soft).backward()
    return sum(saved.values()) / MEGABYTE, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bits", type=int, default=3)
    parser.add_argument("--iterations", type=int, default=1, help="of k-means in a step; the export takes 1")
    parser.add_argument("--share", type=int, default=8, help="take one row in this many, so that plain DKM fits")
    options = parser.parse_args()
    for method, share in (plain_dkm, options.share), (edkm, options.share), (edkm, 1):
        with ProcessPoolExecutor(1) as fresh:
            saved, peak = fresh.submit(step, method, options.bits, options.iterations, share).result()
        print(f"{method.__name__}, 1 row in {share}: saved {saved:,.0f} MB, and the peak rose by {peak:,.0f} MB")


if __name__ == "__main__":
    main()
