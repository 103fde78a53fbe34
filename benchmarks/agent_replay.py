"""Replay chats turn by turn with the prefix cache, and count the work against a cold start and against dense."""

import argparse
from pathlib import Path

from lazyllm_runtime import LLM
from lazyllm_runtime.files import read_json_lines


def replay(llm: LLM, messages: list[dict], policy: str, salt: str, waits: bool) -> list[tuple[float, float]]:
    """For each turn, the tokens' worth of prefill, and what it would be from cold."""
    replies = [index for index, each in enumerate(messages) if each["role"] == "assistant"]
    found = []
    for stop in [*replies, len(messages)]:
        stats = llm.generate(messages[:stop], 1, policy, cache_salt=salt).stats
        cold = llm.preview(messages[:stop], policy).computed_share * stats.prompt_tokens
        found.append((stats.prompt_computed * stats.prompt_tokens, cold))
        if waits:
            llm._model.engine.wait_until_idle()
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("data", type=Path, help="records with messages")
    parser.add_argument("--limit", type=int, default=8)
    options = parser.parse_args()
    llm = LLM(options.bundle, prefix_cache_mb=2048)
    chats = [fields["messages"] for _, fields in read_json_lines(options.data)][: options.limit]
    dense = [replay(llm, each, "dense", f"dense {index}", False) for index, each in enumerate(chats)]
    for name, waits in ("With idle time between turns", True), ("With none", False):
        own = [replay(llm, each, "default", f"{name} {index}", waits) for index, each in enumerate(chats)]
        turns = [turn for chat in own for turn in chat]
        shares = [sum(work for work, _ in a) / sum(work for work, _ in b) for a, b in zip(own, dense, strict=True)]
        print(
            f"{name}: the dearest of {len(turns)} turns did {max(work / cold for work, cold in turns):.0%} of its "
            f"work from cold, and {len(chats)} chats {min(shares):.0%} to {max(shares):.0%} of dense's",
            flush=True,
        )


if __name__ == "__main__":
    main()
