"""Load on a real server, with every answer checked. From the checkout: python -m benchmarks.load engines/"""

import argparse
import json
import os
import random
import signal
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

from lazyllm_runtime import LLM
from lazyllm_runtime.cache.kv_pool import MEGABYTE
from lazyllm_runtime.pruning.plan import CACHED_ROUTE
from lazyllm_tools.bench.report import Spread
from tests.servers import Server, replica_ids, running, wait_for

TEXT = (Path(__file__).parents[1] / "samples" / "long.txt").read_text(encoding="utf-8")
NEW_TOKENS, DISTINCT_PROMPTS = 6, 120
LONG_ANSWER, PROMPTS_WITH_LONG_ANSWERS, ANSWERS_IN_A_SMALL_POOL = 200, 8, 3
NEAR_TIE = 0.25
"""In logprob. A batch rounds differently, and in a quantised bundle that can tip so small a gap."""
PATH = "/v1/completions"
MALFORMED = "{", '{"prompt": 5}', '{"prompt": "Hi", "n": 0}', json.dumps({"prompt": TEXT * 20}), " " * 2**23


class Answer:
    """The library's, to a request that ran alone."""

    def __init__(self, llm: LLM, prompt: str, new_tokens: int, policy: str | None) -> None:
        found = llm.generate(prompt, new_tokens, policy, ignore_eos=True, logprobs=5)
        self.text, self.route = found.text.lstrip(), found.stats.route
        self.near_ties = [
            llm._model.encoder.tokenizer.decode([*found.token_ids[:index], rival]).lstrip()
            for index, best in enumerate(found.logprobs)
            for rival, logprob in best.top.items()
            if rival != best.token_id and best.logprob - logprob < NEAR_TIE
        ]
        """Its starts, each with a close rival in place of its last token."""

    def verdict(self, text: str) -> str:
        pairs = enumerate(zip_longest(text.lstrip(), self.text))
        if (differs_at := next((index for index, (got, due) in pairs if got != due), None)) is None:
            return "right answer"
        is_tie = any(text.lstrip().startswith(each) and differs_at <= len(each) for each in self.near_ties)
        return "right up to a near tie" if is_tie else "WRONG ANSWER"


@dataclass(frozen=True)
class Case:
    prompt: str
    new_tokens: int
    answer: Answer
    dense_answer: Answer
    """Which the `cached` route gives."""
    abandoned_tokens: int
    """What a client asks for before it leaves."""


def make_case(llm: LLM, prompt: str, new_tokens: int, abandoned_tokens: int) -> Case:
    own = Answer(llm, prompt, new_tokens, None)
    dense = own if own.route == "dense" else Answer(llm, prompt, new_tokens, "dense")
    return Case(prompt, new_tokens, own, dense, abandoned_tokens)


def mixed_cases(llm: LLM, count: int) -> list[Case]:
    """One in five is long. Each starts with its own number, so the prefix cache keeps filling."""
    prompts = (f"{index}. {TEXT[37 * index :][: 120 if index % 5 else 4000]}" for index in range(count))
    return [make_case(llm, prompt, NEW_TOKENS, 2000) for prompt in prompts]


def long_answer_cases(llm: LLM) -> list[Case]:
    """Short prompts are all admitted, and then outgrow the pool."""
    prompts = (f"{index}. {TEXT[37 * index :][:40]}" for index in range(PROMPTS_WITH_LONG_ANSWERS))
    return [make_case(llm, prompt, LONG_ANSWER, LONG_ANSWER) for prompt in prompts]


def small_pool_mb(llm: LLM, cases: list[Case]) -> float:
    plans = (llm._model.generation(case.prompt, case.new_tokens, None).prompt.plan for case in cases)
    return ANSWERS_IN_A_SMALL_POOL * max(map(llm._model.engine.scheduler.pool.most_bytes, plans)) / MEGABYTE


def checked_answer(server: Server, client: openai.OpenAI, case: Case, stream: bool) -> str:
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = client.completions.create(
        model=server.model,
        prompt=case.prompt,
        max_tokens=case.new_tokens,
        temperature=0,
        extra_body={"ignore_eos": True},
        timeout=300,
        **streaming,
    )
    pieces = list(reply) if stream else [reply]
    text, usage = "".join(choice.text for piece in pieces for choice in piece.choices), pieces[-1].usage
    expected = case.dense_answer if usage.prompt_tokens_details.route == CACHED_ROUTE else case.answer
    return expected.verdict(text) if usage.completion_tokens == case.new_tokens else "WRONG LENGTH"


def one_request(server: Server, client: openai.OpenAI, cases: list[Case], seed: int) -> str:
    generator = random.Random(seed)
    kind, case, stream = generator.random(), generator.choice(cases), generator.random() < 0.5
    if kind < 0.15:
        return f"malformed: {server.fetch(PATH, generator.choice(MALFORMED))[0]}"
    if kind < 0.3:
        body = {"prompt": case.prompt, "max_tokens": case.abandoned_tokens, "stream": stream}
        connection = server.send(PATH, json.dumps(body))
        time.sleep(generator.uniform(0, 3))
        connection.close()
        return "abandoned"
    try:
        return checked_answer(server, client, case, stream)
    except openai.RateLimitError as error:
        time.sleep(int(error.response.headers["Retry-After"]))
        return "429"
    except openai.APIError as error:
        return f"FAILED: {type(error).__name__}"


def mixed_load(server: Server, cases: list[Case], requests: int, clients: int) -> None:
    outcomes, health, memory = Counter(), Counter(), []
    with ThreadPoolExecutor(clients) as pool:
        for outcome in pool.map(partial(one_request, server, server.client(), cases), range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % max(1, requests // 10) == 0:
                health[server.fetch("/health")[0]] += 1
                memory.append(round(server.metric("process_resident_memory_bytes") / 1e6))
    wait_for(lambda: server.metric("lazyllm_requests_in_flight") == 0)
    print(dict(outcomes), f"; 500s: {server.metric('lazyllm_requests_total', status='500'):.0f}")
    print(f"Preemptions: {server.metric('lazyllm_preemptions_total'):.0f}; /health: {dict(health)}")
    print("Resident MB after each tenth of the requests:", memory, flush=True)


def added_time(server: Server, llm: LLM, characters: int, rounds: int) -> None:
    """The server has its prefix cache on, and pays for filling it. No prompt repeats."""
    client, ours, ratios = server.client(), [], []
    for index in range(rounds + 1):
        prompt = f"{characters + index}: {TEXT[:characters]}"
        started = time.perf_counter()
        with client.completions.create(model=server.model, prompt=prompt, max_tokens=1, stream=True) as stream:
            next(stream)
            served = time.perf_counter() - started
        time.sleep(0.1)
        stats = llm.generate(prompt, 1).stats
        time.sleep(0.1)
        ours.append(stats.ttft_s), ratios.append(served / stats.ttft_s)
    library, ratio = Spread.of(ours[1:]), Spread.of(ratios[1:])
    print(f"{stats.prompt_tokens} tokens: library {library.text()} s; server {ratio.median:.3f} times that", flush=True)


def killed_replica(server: Server, cases: list[Case], requests: int, clients: int) -> None:
    """The client makes no retries, so that every loss shows."""
    client, victim, killed_at = server.client(), replica_ids(server)[0], []

    def checked(index: int) -> str:
        if index == requests // 4:
            os.kill(victim, signal.SIGKILL)
            killed_at.append(time.perf_counter())
        try:
            return checked_answer(server, client, cases[index % len(cases)], stream=False)
        except openai.APIStatusError as error:
            return f"{error.status_code}, {time.perf_counter() - killed_at[0]:.0f} s after the kill"

    with ThreadPoolExecutor(clients) as pool:
        print(dict(Counter(pool.map(checked, range(requests)))))
    print("Replicas at the end:", len(set(replica_ids(server)) - {victim}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=16)
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--kill-a-replica", action="store_true", help="of two, on Ray Serve")
    kinds.add_argument("--small-pool", action="store_true", help="long answers, in a KV pool that holds three")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client's, of /v1/completions.
    llm = LLM(options.bundle)
    if options.small_pool:
        cases = long_answer_cases(llm)
        flags = "--kv-cache-mb", str(small_pool_mb(llm, cases))
    else:
        cases = mixed_cases(llm, min(DISTINCT_PROMPTS, options.requests))
        fewer_places_than_clients = "--max-sequences", "8", "--max-queue", "5"
        flags = ("--replicas", "2") if options.kill_a_replica else fewer_places_than_clients
    with TemporaryDirectory() as scratch, running(options.bundle, scratch, *flags) as server:
        if options.kill_a_replica:
            return killed_replica(server, cases, options.requests, options.clients)
        mixed_load(server, cases, options.requests, options.clients)
        for characters, rounds in () if options.small_pool else ((200, 30), (2000, 15), (8000, 9)):
            added_time(server, llm, characters, rounds)


if __name__ == "__main__":
    main()
