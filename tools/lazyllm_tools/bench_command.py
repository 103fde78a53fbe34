"""lazyllm-bench"""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from lazyllm_plugins.scratch import scratch_folder
from lazyllm_runtime.backends.choice import choose_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import MOST_SEQUENCES, EngineSettings
from lazyllm_runtime.errors import LazyLLMError, needing_extra
from lazyllm_runtime.pruning.policy import policy_to_json
from lazyllm_runtime.pruning.policy_names import DENSE, example_policy, resolve_policy
from lazyllm_runtime.writing import replace_text
from lazyllm_tools.bench import load, report, workloads
from lazyllm_tools.bench.engines import Ours
from lazyllm_tools.bench.peers import PACKAGES, Peers
from lazyllm_tools.bench.race import Entrant, Race
from lazyllm_tools.command_line import (
    BackendOption,
    BundleArgument,
    DeviceOption,
    KvCacheDtypeOption,
    TasksOption,
    print_table,
    progress_bar,
    require_report_path,
    run_command,
)
from lazyllm_tools.evaluation.records import read_data

logger = logging.getLogger("lazyllm_tools")

_NO_PEERS = "none"


def bench_bundle(
    folder: BundleArgument,
    lengths: Annotated[
        str | None, Option(help="Prompt lengths in tokens, with commas. Default without --data: 512,2048,4096.")
    ] = None,
    data: Annotated[
        list[Path] | None, Option(help="Take prompts from these JSONL records, one a round. May be repeated.")
    ] = None,
    tasks: TasksOption = None,
    new_tokens: Annotated[int, Option(min=2, help="Tokens that every engine generates.")] = 32,
    rounds: Annotated[int, Option(min=1, max=1000, help="Timed runs of each engine on each prompt length.")] = 3,
    policy: Annotated[
        list[str] | None, Option(help="A policy to time beside dense. May be repeated. Default: the bundle's own.")
    ] = None,
    peer: Annotated[
        list[str] | None, Option(help=f"{', '.join(PACKAGES)} or {_NO_PEERS}. May be repeated. Default: all.")
    ] = None,
    model: Annotated[
        str | None, Option(help="The checkpoint for the peers. Default: the Hub commit that the bundle came from.")
    ] = None,
    gguf: Annotated[Path | None, Option(help="The same model at the same precision, for llama.cpp.")] = None,
    profile: Annotated[bool, Option("--profile", help="Also show where our time to the first token goes.")] = False,
    out: Annotated[Path, Option(help="The report. The plot goes beside it.")] = Path("bench.json"),
    backend: BackendOption = None,
    device: DeviceOption = None,
    threads: Annotated[int | None, Option(min=1, help="CPU threads of every engine. Default: one a core.")] = None,
    openvino: Annotated[
        list[Path] | None, Option(help="The same model, as optimum-cli converts it for OpenVINO. May be repeated.")
    ] = None,
    clients: Annotated[
        int | None,
        Option(min=1, max=MOST_SEQUENCES, help="Measure throughput and latency with this many clients at once."),
    ] = None,
    requests: Annotated[
        int | None, Option(min=1, max=10_000, help="With --clients: requests a round. Default: twice the clients.")
    ] = None,
    speculate: Annotated[
        bool, Option("--speculate", help="Also run each engine with its speculative decoding, if it has one.")
    ] = False,
    kv_cache_dtype: KvCacheDtypeOption = "auto",
) -> None:
    """Measure speed and memory beside the other engines that are installed."""
    # Every worker imports this file again, and would be charged for these libraries' memory.
    with needing_extra("tools"):
        from lazyllm_tools.bench.plot import plot
        from lazyllm_tools.bench.profile import profile_requests

    if sys.platform != "linux":
        raise LazyLLMError("lazyllm-bench needs Linux, to count cores and to measure memory")
    bundle = Bundle(folder)
    manifest, threads = bundle.manifest, threads or len(os.sched_getaffinity(0))
    backend, device = choose_backend(manifest, backend, device)
    settings = EngineSettings(backend, device, threads, max_sequences=clients or 1, kv_cache_dtype=kv_cache_dtype)
    if profile and (manifest.target == "tensorrt" or (backend, device) != ("onnxruntime", "cpu")):
        raise LazyLLMError("--profile needs a bundle for the onnxruntime target, run by ONNX Runtime on the CPU")
    if (requests and not clients) or (profile and clients):
        raise LazyLLMError("--requests needs --clients, and --profile is for one request at a time")
    requests = requests or (2 * clients if clients else 1)
    if clients and requests < clients:
        raise LazyLLMError(f"--requests is {requests}, too few for {clients} clients")
    names = dict.fromkeys([DENSE, *(policy or manifest.policies or [example_policy(manifest)])])
    policies = {name: resolve_policy(name, manifest) for name in names}
    peer_names = _peer_names(peer)
    loads = _workloads(bundle, lengths, data or [], tasks, new_tokens, rounds * requests)
    require_report_path(out, report.FORMAT_NAME)

    with scratch_folder() as scratch, progress_bar() as progress:
        peers = Peers(manifest, model, gguf, device, scratch, openvino or ())
        peer_names = peers.entrant_names(peer_names)
        race, ours = Race(loads, new_tokens, threads, progress), Ours(folder, settings)
        race.entrants += [Entrant(name, ours, each) for name, each in policies.items()]
        for index, name in enumerate(peer_names):
            progress(f"Preparing {name}", index, len(peer_names))
            with race.skipping_on_failure(name):
                race.entrants.append(Entrant(name, peers.prepare(name, batching=bool(clients))))
        for each in race.entrants.copy() if speculate else ():
            if drafting := each.engine.with_lookup():
                race.entrants.append(Entrant(f"{each.name} + drafts", drafting, each.policy))
        rows, profiled = [], []
        if clients:
            race.measure_load(clients, rounds)
        else:
            _measure_divergence(race, ours if manifest.precision == "float32" else None, peers)
            race.measure_memory()
            race.measure_speed()
            rows = list(report.summarise(loads, race.entrants, manifest.end_token_ids))
        if profile:
            progress("Profiling", 0, 1)
            asked = [(each.prompts[0], chosen) for each in loads for chosen in policies.values()]
            own_rows = [row for row in rows if not row.is_peer and row.engine in policies]
            profiled = list(zip(own_rows, profile_requests(folder, settings, scratch, asked), strict=True))

    setup = {
        "model": manifest.source,
        "precision": manifest.precision,
        "backend": backend,
        "device": device,
        "threads": threads,
        "kv_cache_dtype": kv_cache_dtype,
        "new_tokens": new_tokens,
        "policies": {name: policy_to_json(each) for name, each in policies.items()},
        "versions": {each.engine.modules[0]: each.version for each in race.entrants},
        "skipped": race.skipped,
    }
    title = f"{manifest.source}, {manifest.precision}, {f'{threads} threads' if device == 'cpu' else device}"
    if clients:
        load_rows = list(load.summarise(loads, race.entrants))
        replace_text(out, load.to_json(setup | {"clients": clients}, load_rows))
        print(f"{title}, {clients} clients, {rounds} rounds of {requests} requests for {new_tokens} new tokens\n")
        print_table(load.table(load_rows))
        print(f"Wrote {out}. lazyllm-eval measures what pruning costs.", file=sys.stderr)
        return
    replace_text(out, report.to_json(setup, rows, profiled))
    plot(rows, title, out.with_suffix(".png"))
    print(f"{title}, {new_tokens} new tokens; the median (range) of {rounds} rounds")
    tables = report.profile_table(profiled), report.bandwidth_table(profiled)
    for table in report.times_table(rows), report.speedup_table(rows), *tables:
        if len(table) > 1:
            print()
            print_table(table)
    print(f"Wrote {out} and {out.with_suffix('.png')}. lazyllm-eval measures what pruning costs.", file=sys.stderr)


def _measure_divergence(race: Race, own_float32: Ours | None, peers: Peers) -> None:
    try:
        race.measure_divergence(own_float32 or peers.float32_reference())
    except LazyLLMError as error:
        logger.warning("no KL divergence was measured: %s", error)


def _peer_names(asked: list[str] | None) -> list[str]:
    for name in asked or ():
        if name not in (*PACKAGES, _NO_PEERS):
            raise LazyLLMError(f"--peer must be one of {', '.join(PACKAGES)} or {_NO_PEERS}, not {name!r}")
    return [name for name in PACKAGES if not asked or name in asked]


def _workloads(
    bundle: Bundle, lengths: str | None, data: list[Path], tasks: Path | None, new_tokens: int, count: int
) -> list[workloads.Workload]:
    """Shortest first."""
    context, loads = bundle.manifest.shape.max_context, []
    if lengths is not None or not data:
        loads += workloads.of_lengths(bundle, workloads.parse_lengths(lengths, context, new_tokens), count)
    if data:
        records = read_data(bundle, list(dict.fromkeys(data)), tasks, count, need_answers=False).records
        for record in records:
            record.require_text("lazyllm-bench")
        loads += workloads.of_records(records, context, new_tokens, count)
    return sorted(loads, key=lambda each: len(each.prompts[0]))


def main() -> None:
    run_command(bench_bundle, "lazyllm-bench engines/ --lengths 512,2048 --profile")
