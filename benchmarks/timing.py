"""Interleaved timings of our engines and transformers."""

import statistics
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from lazyllm_runtime import LLM


class Timing(NamedTuple):
    first_s: float
    overall_s: float
    tokens: list[int]

    @property
    def decode_rate(self) -> float:
        return (len(self.tokens) - 1) / (self.overall_s - self.first_s)


Engine = Callable[[list[int], int], Timing]


def time_ours(llm: LLM, policy: str | dict, prompt: list[int], new_tokens: int) -> Timing:
    completion = llm.generate(prompt, new_tokens, policy)
    return Timing(completion.stats.ttft_s, completion.stats.total_s, completion.token_ids)


@torch.inference_mode()
def time_transformers(model: PreTrainedModel, prompt: list[int], new_tokens: int) -> Timing:
    """A bare loop with logits for the last row only, which is faster than `generate`."""
    started, tokens, times, carried = perf_counter(), [], [], {}
    while len(tokens) < new_tokens:
        token_ids = torch.tensor([tokens[-1:] or prompt], device=model.device)
        output = model(token_ids, logits_to_keep=1, use_cache=True, **carried)
        carried = {name: value for name, value in output.items() if name in ("cache", "past_key_values")}
        tokens.append(int(output.logits.argmax()))
        times.append(perf_counter() - started)
    return Timing(times[0], times[-1], tokens)


def compare(engines: dict[str, Engine], prompt: list[int], new_tokens: int, rounds: int) -> dict[str, list[Timing]]:
    """Print a table. The first engine is the peer."""
    timings: dict[str, list[Timing]] = {name: [] for name in engines}
    for _ in range(rounds + 1):
        for name, engine in engines.items():
            timings[name].append(engine(prompt, new_tokens))
    timings = {name: runs[1:] for name, runs in timings.items()}
    peer = next(iter(timings.values()))
    print(f"\n{len(prompt)} prompt tokens, {new_tokens} new; median (range) of {rounds} rounds after a warm-up")
    print("| Engine | First token, s | Speed-up | Overall, s | Decode, tokens/s | Tokens equal to the peer's |")
    for name, runs in timings.items():
        speed_ups = [theirs.first_s / ours.first_s for theirs, ours in zip(peer, runs, strict=True)]
        columns = (
            [run.first_s for run in runs],
            speed_ups,
            [run.overall_s for run in runs],
            [run.decode_rate for run in runs],
        )
        same = sum(ours == theirs for ours, theirs in zip(runs[0].tokens, peer[0].tokens, strict=False))
        print(f"| {name} | {' | '.join(map(_spread, columns))} | {same} of {len(runs[0].tokens)} |", flush=True)
    return timings


def _spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g}-{max(values):.3g})"
