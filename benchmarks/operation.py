"""A restart with --prefix-cache-dir, and the cost of --audit. From the checkout: python -m benchmarks.operation"""

import argparse
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from lazyllm_runtime.audit.outcomes import OUTCOMES
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.text.prompts import PromptEncoder
from tests.servers import Server, running, wait_for

SYSTEM_TOKENS = 4000
CLIENTS, REQUESTS, PROMPT_CHARACTERS, NEW_TOKENS = 8, 48, 1600, 16
TURN_S = 0.5


def first_token(server: Server, system: str, question: str) -> tuple[float, str]:
    """The seconds, and what the server did."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    started = time.perf_counter()
    _, reply = server.fetch("/v1/chat/completions", json.dumps({"messages": messages, "max_tokens": 1}))
    seconds, usage = time.perf_counter() - started, json.loads(reply)["usage"]
    details = usage["prompt_tokens_details"]
    return seconds, f"{details['route']}, {details['cached_tokens']} of {usage['prompt_tokens']} tokens cached"


def drop_from_the_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(bundle: Path, text: str, policy: str) -> None:
    """Each question is new."""
    tokenizer = PromptEncoder(Bundle(bundle)).tokenizer
    system = tokenizer.decode(tokenizer.encode(text[: 8 * SYSTEM_TOKENS]).ids[:SYSTEM_TOKENS])
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "prefixes")
        flags = "--policy", policy, "--prefix-cache-dir", str(folder)
        with running(bundle, scratch, *flags) as server:
            cold_s, done = first_token(server, system, "Who is speaking?")
        print(f"{policy}, from cold: {cold_s:.2f} s ({done})")

        def report(when: str, server: Server, question: str) -> None:
            seconds, done = first_token(server, system, question)
            print(f"{policy}, {when}: {seconds:.2f} s, {cold_s / seconds:.1f}x sooner ({done})", flush=True)

        with running(bundle, scratch, *flags) as server:
            report("after one request and a restart", server, "Where does it happen?")
            first_token(server, system, "What is the mood?")
            time.sleep(0.5)  # A prefix that comes twice gets its other layers in idle time.
            wait_for(lambda: not server.metric("lazyllm_kv_cache_used_bytes"))
        with running(bundle, scratch, *flags) as server:
            report("after three and a restart", server, "Name one person in it.")
        drop_from_the_page_cache(folder)
        with running(bundle, scratch, *flags) as server:
            report("likewise, with the files not in memory", server, "Is it a comedy?")


def audit_cost(bundle: Path, text: str, policy: str) -> None:
    """Two saturated servers get the same requests, and take short turns on the processor, so that drift cancels."""
    prompts = [text[index * PROMPT_CHARACTERS :][:PROMPT_CHARACTERS] for index in range(REQUESTS)]
    asked = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "temperature": 0}
    with ExitStack() as stack:
        servers, pending, seconds = [], [], [0.0, 0.0]
        for flags in (), ("--audit", "1", "--audit-file", "audits.jsonl"):
            scratch = stack.enter_context(TemporaryDirectory())
            servers.append(server := stack.enter_context(running(bundle, scratch, "--policy", policy, *flags)))
            server.process.send_signal(signal.SIGSTOP)
        for server in servers:
            pool = stack.enter_context(ThreadPoolExecutor(CLIENTS))
            stack.callback(server.process.send_signal, signal.SIGCONT)
            bodies = (json.dumps({"prompt": each, **asked}) for each in prompts)
            pending.append([pool.submit(server.fetch, "/v1/completions", body) for body in bodies])
        while unfinished := [index for index, own in enumerate(pending) if not all(each.done() for each in own)]:
            for index in unfinished:
                servers[index].process.send_signal(signal.SIGCONT)
                started = time.perf_counter()
                wait(pending[index], TURN_S)
                seconds[index] += time.perf_counter() - started
                servers[index].process.send_signal(signal.SIGSTOP)
        assert {each.result()[0] for own in pending for each in own} == {200}
        servers[1].process.send_signal(signal.SIGCONT)
        done = sum(servers[1].metric("lazyllm_audits_total", outcome=each) for each in OUTCOMES)
        skipped = servers[1].metric("lazyllm_skipped_audits_total")
    rates = f"{REQUESTS / seconds[0]:.3f} requests/s without the audit, {REQUESTS / seconds[1]:.3f} with it"
    print(f"{policy}: {rates}, {seconds[0] / seconds[1]:.3f}x; {done:.0f} audits ran, {skipped:.0f} were skipped")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["restart", "audit"])
    parser.add_argument("bundle", type=Path)
    parser.add_argument("text", type=Path, help="of at least 80,000 characters")
    parser.add_argument("--policy", action="append", required=True)
    options = parser.parse_args()
    for policy in options.policy:
        (restart if options.what == "restart" else audit_cost)(options.bundle, options.text.read_text("utf-8"), policy)


if __name__ == "__main__":
    main()
