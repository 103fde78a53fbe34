"""The speed part of lazyllm-bench alone, dense, for any mix of bundles and peers' models, whatever their precisions."""

import argparse
from pathlib import Path

from lazyllm_runtime import Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.manifest import Manifest
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_tools.bench import workloads
from lazyllm_tools.bench.engines import Engine, GenAi, LlamaCpp, Ours, Transformers
from lazyllm_tools.bench.openvino import OpenVino
from lazyllm_tools.bench.race import Entrant, Race
from lazyllm_tools.bench.report import Spread


def engine_of(name: str, manifest: Manifest) -> Engine:
    (kind, path), shape = name.split(":", 1), manifest.shape
    weights = "int8" if manifest.runs_as == "w8a8" else manifest.runs_as
    return {
        "lazyllm": Ours(Path(path), EngineSettings()),
        "openvino": OpenVino(Path(path)),
        "genai": GenAi(Path(path), weights),
        "llama.cpp": LlamaCpp(Path(path), weights, shape.layers, shape.hidden_size),
        "transformers": Transformers(Path(path), "float32", "cpu"),
    }[kind]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("others", nargs="+", help="KIND:PATH, for lazyllm, openvino, genai, llama.cpp or transformers")
    parser.add_argument("--lengths", type=int, nargs="+", default=[128, 3500])
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    bundle = Bundle(options.bundle)
    loads = workloads.of_lengths(bundle, options.lengths, options.rounds)
    race = Race(loads, options.new_tokens, options.threads, lambda *_: None)
    for name in f"lazyllm:{options.bundle}", *options.others:
        engine = engine_of(name, bundle.manifest)
        race.entrants.append(Entrant(name, engine, Policy() if isinstance(engine, Ours) else None))
    race.measure_speed()
    print("| Prompt tokens | Engine | First token, s | The bundle's lead | Decode, tokens/s | Its lead | Same tokens |")
    for index, length in enumerate(options.lengths):
        for entrant in race.entrants:
            pairs = list(zip(race.entrants[0].runs[index], entrant.runs[index], strict=True))
            columns = (
                [theirs.first_token_s for _, theirs in pairs],
                [theirs.first_token_s / ours.first_token_s for ours, theirs in pairs],
                [theirs.decode_rate for _, theirs in pairs],
                [ours.decode_rate / theirs.decode_rate for ours, theirs in pairs],
            )
            cells = " | ".join(Spread.of(column).text() for column in columns)
            same = sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)
            print(f"| {length} | {entrant.name} | {cells} | {same} of {len(pairs)} answers |")


if __name__ == "__main__":
    main()
