"""A needle in a haystack: a number is hidden in a long text, at each of several lengths and depths."""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tokenizers import Tokenizer

from lazyllm_runtime import LLM

PLACES = "lighthouse", "orchard", "bakery", "observatory", "boathouse"


def found(llm: LLM, tokenizer: Tokenizer, hay: list[int], depth: float, seed: int, policies: list[str]) -> list[bool]:
    generator = np.random.default_rng(seed)
    place, number = generator.choice(PLACES), str(generator.integers(10_000, 100_000))
    opening = f"\n\nThe secret number of the {place} is"
    needle, question = (tokenizer.encode(text).ids for text in (f"{opening} {number}.\n\n", opening))
    hay = hay[: len(hay) - len(needle) - len(question)]
    prompt = hay[: int(depth * len(hay))] + needle + hay[int(depth * len(hay)) :] + question
    return [number in llm.generate(prompt, 8, policy).text for policy in policies]


def plot(hits: np.ndarray, options: argparse.Namespace) -> None:
    figure = Figure(figsize=(3.4 * len(options.policies), 3.2), layout="constrained")
    for index, policy in enumerate(options.policies):
        axes, counts = figure.add_subplot(1, len(options.policies), index + 1), hits[..., index].sum(-1).T
        axes.imshow(counts, cmap="RdYlGn", vmin=0, vmax=options.needles, aspect="auto", alpha=0.7)
        for (row, column), count in np.ndenumerate(counts):
            axes.text(column, row, f"{count}/{options.needles}", ha="center", va="center")
        axes.set_xticks(range(len(options.lengths)), options.lengths)
        axes.set_yticks(range(len(options.depths)), [f"{depth:.0%}" for depth in options.depths])
        axes.set(title=policy, xlabel="prompt tokens", ylabel="depth of the needle")
    figure.savefig(options.out, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("text", type=Path, help="the haystack")
    parser.add_argument("--lengths", type=int, nargs="+", default=[4000, 5500, 7000, 8180])
    parser.add_argument("--depths", type=float, nargs="+", default=[0.1, 0.3, 0.5, 0.7, 0.9])
    parser.add_argument("--needles", type=int, default=2, help="in each cell")
    parser.add_argument("--policies", nargs="+", default=["dense", "critiprefill"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("needles.png"))
    parser.add_argument("--kv-cache-dtype", default="auto")
    options = parser.parse_args()
    # Nothing is timed here, and reuse changes no answer.
    llm = LLM(options.bundle, prefix_cache_mb=4096, kv_cache_dtype=options.kv_cache_dtype)
    tokenizer = Tokenizer.from_file(str(options.bundle / "tokenizer.json"))
    hay = tokenizer.encode(options.text.read_text(encoding="utf-8-sig")[: 10 * max(options.lengths)]).ids
    cases = list(product(options.lengths, options.depths, range(options.needles)))
    hits = []
    for seed, (length, depth, _) in enumerate(cases, options.seed):
        hits.append(found(llm, tokenizer, hay[:length], depth, seed, options.policies))
        print(length, depth, *hits[-1], flush=True)
    for policy, count in zip(options.policies, np.sum(hits, 0), strict=True):
        print(f"{policy}: {count} of {len(cases)}")
    plot(np.reshape(hits, (len(options.lengths), len(options.depths), options.needles, -1)), options)


if __name__ == "__main__":
    main()
