"""Decoding with two sources of drafts, in turns. The prompts are your records, or else rewriting and free writing."""

import argparse
from pathlib import Path

from lazyllm_runtime import LLM, Completion
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.evaluation.records import read_data

PARAGRAPHS = (Path(__file__).parents[1] / "samples" / "long.txt").read_text().split("\n\n")
EDITS = "Fix any spelling mistakes in this text", "Rewrite this text in the past tense", "Repeat this text exactly"
FREE = "tide pools", "a first job interview", "repairing a bicycle", "the history of tea", "glaciers", "moving house"


def chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def own_prompts(limit: int) -> dict[str, list]:
    passages = sorted(PARAGRAPHS, key=len, reverse=True)[:limit]
    return {
        "rewriting": [chat(f"{EDITS[index % 3]}:\n\n{text}") for index, text in enumerate(passages)],
        "free writing": [chat(f"Write a few paragraphs about {subject}.") for subject in FREE[:limit]],
    }


def decoded_tokens(*outs: Completion) -> int:
    return sum(len(out.token_ids) - 1 for out in outs)


def tokens_a_second(*outs: Completion) -> float:
    return decoded_tokens(*outs) / sum(out.stats.total_s - out.stats.ttft_s for out in outs)


def tokens_a_pass(*outs: Completion) -> float:
    return decoded_tokens(*outs) / (decoded_tokens(*outs) - sum(out.stats.accepted_tokens for out in outs))


def comparison(baseline: list[Completion], tried: list[Completion]) -> str:
    pairs = list(zip(baseline, tried, strict=True))
    gains = [tokens_a_second(new) / tokens_a_second(old) for old, new in pairs if decoded_tokens(old) > 8]
    return (
        f"{len(pairs)} | {decoded_tokens(*baseline)} | {tokens_a_second(*baseline):.1f} "
        f"| {tokens_a_second(*tried) / tokens_a_second(*baseline):.2f}x | {min(gains):.2f}x "
        f"| {tokens_a_pass(*baseline):.2f}, {tokens_a_pass(*tried):.2f} "
        f"| {sum(out.stats.accepted_tokens for out in tried)} of {sum(out.stats.drafted_tokens for out in tried)} "
        f"| {sum(old.token_ids == new.token_ids for old, new in pairs)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("data", type=Path, nargs="*")
    parser.add_argument("--speculate", nargs=2, default=["off", "lookup"], help="the baseline first")
    parser.add_argument("--limit", type=int, default=6)
    parser.add_argument("--new-tokens", type=int, default=96)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    records = {
        path.name: [
            each.prompt for each in read_data(Bundle(options.bundle), [path], None, options.limit, False).records
        ]
        for path in options.data
    }
    # With the prefix cache, both runs of a prompt start from the same prefill.
    llm, kinds = LLM(options.bundle, threads=options.threads, prefix_cache_mb=1024), options.speculate
    llm.generate(chat(PARAGRAPHS[0]), 16, "dense", speculate=kinds[1])
    speeds = f"{kinds[0]}, tokens/s | {kinds[1]} | Slowest"
    print(f"| Prompts | Count | Tokens | {speeds} | Tokens a pass | Accepted | Same answer |")
    for name, prompts in (records or own_prompts(options.limit)).items():
        runs = {kind: [] for kind in kinds}
        for index, prompt in enumerate(prompts):
            llm.generate(prompt, 1, "dense")
            for kind in kinds[:: -1 if index % 2 else 1]:
                runs[kind].append(llm.generate(prompt, options.new_tokens, "dense", speculate=kind))
        print(f"| {name} | {comparison(*runs.values())} |", flush=True)


if __name__ == "__main__":
    main()
