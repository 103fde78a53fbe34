"""Decoding with and without drafts, in turns, on answers that rewrite their prompts and on your own records."""

import argparse
from pathlib import Path

from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.evaluation.records import read_data

PARAGRAPHS = (Path(__file__).parents[1] / "samples" / "long.txt").read_text().split("\n\n")
EDITS = "Fix any spelling mistakes in this text", "Rewrite this text in the past tense", "Repeat this text exactly"
FREE = "tide pools", "a first job interview", "repairing a bicycle", "the history of tea", "glaciers", "moving house"


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--limit", type=int, default=6)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    passages = sorted(PARAGRAPHS, key=len, reverse=True)[: options.limit]
    sets = {
        "rewriting": [chat(f"{EDITS[index % 3]}:\n\n{text}") for index, text in enumerate(passages)],
        "free writing": [chat(f"Write a few paragraphs about {subject}.") for subject in FREE[: options.limit]],
    }
    for path in options.data:
        sets[path.name] = [
            each.prompt for each in read_data(Bundle(options.bundle), [path], None, options.limit, False).records
        ]
    # With the prefix cache, both runs of a prompt start from the same prefill.
    llm = LLM(options.bundle, threads=options.threads, prefix_cache_mb=1024)
    llm.generate(sets["rewriting"][0], 16, "dense")
    print("| Prompts | Count | Tokens | Off, tokens/s | Lookup | Slowest prompt | Accepted | Same answer |")
    for name, prompts in sets.items():
        runs = {"off": [], "lookup": []}
        for index, prompt in enumerate(prompts):
            llm.generate(prompt, 1, "dense")
            for kind in sorted(runs, reverse=bool(index % 2)):
                runs[kind].append(llm.generate(prompt, options.new_tokens, "dense", speculate=kind))
        off, on = (
            [(len(out.token_ids) - 1, out.stats.total_s - out.stats.ttft_s) for out in each] for each in runs.values()
        )
        off_rate, on_rate = (
            sum(count for count, _ in each) / sum(seconds for _, seconds in each) for each in (off, on)
        )
        slowest = min(
            ours[0] / ours[1] * plain[1] / plain[0] for plain, ours in zip(off, on, strict=True) if plain[0] > 8
        )
        drafted, accepted = (
            sum(getattr(out.stats, f"{kind}_tokens") for out in runs["lookup"]) for kind in ("drafted", "accepted")
        )
        same = sum(one.token_ids == other.token_ids for one, other in zip(*runs.values(), strict=True))
        print(
            f"| {name} | {len(prompts)} | {sum(count for count, _ in off)} | {off_rate:.1f} "
            f"| {on_rate / off_rate:.2f}x | {slowest:.2f}x | {accepted} of {drafted} | {same} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
