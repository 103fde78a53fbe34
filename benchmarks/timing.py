"""Interleaved timings in one process, for a model too large to load twice over."""

from collections.abc import Callable, Iterator

from lazyllm_runtime import LLM
from lazyllm_tools.bench.report import Spread
from lazyllm_tools.bench.worker import Run, timed

Engine = Callable[[list[int], int], Iterator[int]]


def our_tokens(llm: LLM, policy: str | dict, prompt: list[int], count: int) -> Iterator[int]:
    yield from (chunk.token_id for chunk in llm.stream(prompt, count, policy, speculate="off"))


def compare(engines: dict[str, Engine], prompt: list[int], new_tokens: int, rounds: int) -> dict[str, list[Run]]:
    """Print a table. The first engine is the peer."""
    timings: dict[str, list[Run]] = {name: [] for name in engines}
    for _ in range(rounds + 1):
        for name, engine in engines.items():
            timings[name].append(timed(engine(prompt, new_tokens)))
    timings = {name: runs[1:] for name, runs in timings.items()}
    peer = next(iter(timings.values()))
    print(f"\n{len(prompt)} prompt tokens, {new_tokens} new; median (range) of {rounds} rounds after a warm-up")
    print("| Engine | First token, s | Speed-up | Overall, s | Decode, tokens/s | Tokens equal to the peer's |")
    for name, runs in timings.items():
        columns = (
            [run.first_token_s for run in runs],
            [theirs.first_token_s / ours.first_token_s for theirs, ours in zip(peer, runs, strict=True)],
            [run.overall_s for run in runs],
            [run.decode_rate for run in runs],
        )
        same = sum(ours == theirs for ours, theirs in zip(runs[0].token_ids, peer[0].token_ids, strict=False))
        cells = " | ".join(Spread.of(column).text() for column in columns)
        print(f"| {name} | {cells} | {same} of {len(runs[0].token_ids)} |", flush=True)
    return timings
