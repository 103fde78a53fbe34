"""What batching gives: eight chats against one, and a short request that arrives during a long prefill."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from lazyllm_runtime import LLM
from lazyllm_tools.bench.report import Spread

SUBJECTS = "tides", "bread", "glaciers", "chess", "bees", "railways", "volcanoes", "libraries"
CHATS = [[{"role": "user", "content": f"Write a long essay about {subject}."}] for subject in SUBJECTS]
NEW_TOKENS, LONG_PROMPT = 64, 3500


def tokens_a_second(llm: LLM, chats: list) -> float:
    """A thread a chat. The time includes their prefills."""
    started = time.perf_counter()
    with ThreadPoolExecutor(len(chats)) as pool:
        completions = list(pool.map(lambda chat: llm.generate(chat, NEW_TOKENS), chats))
    return sum(len(each.token_ids) for each in completions) / (time.perf_counter() - started)


def eight_chats(llm: LLM, rounds: int) -> None:
    rates = np.array([(tokens_a_second(llm, CHATS[:1]), tokens_a_second(llm, CHATS)) for _ in range(rounds)])
    one, eight, ratio = (Spread.of(list(each)).text() for each in (*rates.T, rates[:, 1] / rates[:, 0]))
    print(f"Tokens a second: one chat {one}, eight {eight}, {ratio} times as many", flush=True)


def short_during_long(llm: LLM, policy: str, rounds: int) -> None:
    prompt = np.random.default_rng(0).integers(100, 30_000, LONG_PROMPT).tolist()
    prefill_s, waits = llm.generate(prompt, 1, policy).stats.ttft_s, []
    with ThreadPoolExecutor(1) as pool:
        for share in np.linspace(0.1, 0.8, rounds):
            long = pool.submit(llm.generate, prompt, 1, policy)
            time.sleep(share * prefill_s)
            waits.append(llm.generate(CHATS[0], 1).stats.ttft_s)
            assert not long.done(), "the long prefill ended first"
            long.result()
    shares = Spread.of([100 * wait / prefill_s for wait in waits]).text("%")
    print(f"During a {policy} prefill of {prefill_s:.1f} s: first token in {Spread.of(waits).text()} s, {shares} of it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="calibrated")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    llm = LLM(options.bundle, threads=options.threads)
    llm.generate_batch(CHATS, 2)
    eight_chats(llm, options.rounds)
    for policy in "dense", "retrieval":
        short_during_long(llm, policy, options.rounds)


if __name__ == "__main__":
    main()
