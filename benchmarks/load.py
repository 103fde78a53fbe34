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
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import openai

from lazyllm_runtime import LLM
from lazyllm_tools.bench.report import Spread
from tests.servers import Server, replica_ids, running, wait_for

TEXT = (Path(__file__).parents[1] / "samples" / "long.txt").read_text(encoding="utf-8")
NEW_TOKENS, DISTINCT_PROMPTS = 6, 120
PATH = "/v1/completions"
MALFORMED = "{", '{"prompt": 5}', '{"prompt": "Hi", "n": 3}', json.dumps({"prompt": TEXT * 20}), " " * 2**23


def make_prompts() -> list[str]:
    """One in five is long. Each starts with its own number, so the prefix cache keeps filling."""
    return [f"{index}. {TEXT[37 * index :][: 120 if index % 5 else 4000]}" for index in range(DISTINCT_PROMPTS)]


def ask(server: Server, client: openai.OpenAI, prompt: str, stream: bool) -> str:
    reply = client.completions.create(
        model=server.model, prompt=prompt, max_tokens=NEW_TOKENS, temperature=0, stream=stream, timeout=300
    )
    return "".join(piece.choices[0].text for piece in (reply if stream else [reply]))


def one_request(server: Server, client: openai.OpenAI, expected: dict[str, str], seed: int) -> str:
    generator = random.Random(seed)
    kind, prompt, stream = generator.random(), generator.choice(list(expected)), generator.random() < 0.5
    if kind < 0.15:
        return f"malformed: {server.fetch(PATH, generator.choice(MALFORMED))[0]}"
    if kind < 0.3:
        connection = server.send(PATH, json.dumps({"prompt": prompt, "max_tokens": 2000, "stream": stream}))
        time.sleep(generator.uniform(0, 3))
        connection.close()
        return "abandoned"
    try:
        return "right answer" if ask(server, client, prompt, stream) == expected[prompt] else "WRONG ANSWER"
    except openai.RateLimitError as error:
        time.sleep(int(error.response.headers["Retry-After"]))
        return "429"
    except openai.APIError as error:
        return f"FAILED: {type(error).__name__}"


def mixed_load(server: Server, expected: dict[str, str], requests: int, clients: int) -> None:
    outcomes, memory = Counter(), []
    with ThreadPoolExecutor(clients) as pool:
        for outcome in pool.map(partial(one_request, server, server.client(), expected), range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % (requests // 10) == 0:
                memory.append(round(server.metric("process_resident_memory_bytes") / 1e6))
    wait_for(lambda: server.metric("lazyllm_requests_in_flight") == 0)
    print(dict(outcomes), f"; 500s: {server.metric('lazyllm_requests_total', status='500'):.0f}")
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


def killed_replica(server: Server, expected: dict[str, str], requests: int, clients: int) -> None:
    """The client makes no retries, so that every loss shows."""
    client, victim, prompts, killed_at = server.client(), replica_ids(server)[0], list(expected), []

    def checked(index: int) -> str:
        if index == requests // 4:
            os.kill(victim, signal.SIGKILL)
            killed_at.append(time.perf_counter())
        prompt = prompts[index % len(prompts)]
        try:
            return "right answer" if ask(server, client, prompt, False) == expected[prompt] else "WRONG ANSWER"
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
    parser.add_argument("--kill-a-replica", action="store_true", help="of two, on Ray Serve")
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # The client's, of /v1/completions.
    llm = LLM(options.bundle)
    expected = {prompt: llm.generate(prompt, NEW_TOKENS).text for prompt in make_prompts()}
    fewer_places_than_clients = "--max-sequences", "8", "--max-queue", "5"
    flags = ("--replicas", "2") if options.kill_a_replica else fewer_places_than_clients
    with TemporaryDirectory() as scratch, running(options.bundle, scratch, *flags) as server:
        if options.kill_a_replica:
            return killed_replica(server, expected, options.requests, options.clients)
        mixed_load(server, expected, options.requests, options.clients)
        for characters, rounds in (200, 30), (2000, 15), (8000, 9):
            added_time(server, llm, characters, rounds)


if __name__ == "__main__":
    main()
