"""Scores on drawn_pictures.py's records, of ways to go on with as few visual tokens as there are registers."""

import argparse
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from lazyllm_runtime import Cut, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.plan import fixed_plan
from lazyllm_runtime.vision.registers import visual_layers
from lazyllm_runtime.vision.visual_prompt import VisualPrompt
from lazyllm_tools.evaluation.records import read_data


def generations(model: Model, prompt: VisualPrompt, new_tokens: int) -> dict:
    """For a prompt with one tile."""
    (tile,), layers, kept = prompt.tiles, model.manifest.shape.layers, len(model.registers.vectors)
    share = (len(prompt) - len(tile.tokens) + kept - 0.5) / len(prompt)
    after = len(prompt) - tile.tokens.stop
    attention = Policy([Cut(visual_layers(layers) - 1, share)], protect_first=tile.tokens.start, protect_last=after)
    policies = {"dense": "dense", "attention": replace(attention, revive=0), "attention, with revival": attention}
    policies |= {"registers": "registers", "evenly spread": "dense"}
    found = {name: model.generation(prompt, new_tokens, policy) for name, policy in policies.items()}
    passing, side = np.ones(len(prompt), np.bool_), int(len(tile.tokens) ** 0.5)
    passing[tile.tokens] = False
    # A lattice, since every nth token would all lie in one column.
    passing[[tile.tokens[row * side // kept * side + (3 * row + 1) % side] for row in range(kept)]] = True
    plan = fixed_plan(passing, visual_layers(layers), layers, new_tokens - 1, "cuts")
    found["evenly spread"].prompt = replace(found["evenly spread"].prompt, plan=plan)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path, help="with registers")
    parser.add_argument("records", type=Path)
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()
    model, scores = Model.load(options.bundle, EngineSettings(threads=options.threads)), defaultdict(dict)
    features = {}
    for record in read_data(Bundle(options.bundle), [options.records], None, None, True).records:
        prompt = record.read_with_images()
        (tile,) = prompt.tiles
        if tile.digest not in features:
            features[tile.digest] = model.engine.scheduler.backend.encode_tile(tile.pixels)
        prompt.tiles = [replace(tile, features=features[tile.digest])]
        runs = generations(model, prompt, record.task.max_new_tokens)
        for name, out in zip(runs, model.complete_all(list(runs.values())), strict=True):
            scores[name].setdefault(record.dataset, []).append(record.score(out.text))
    for name, by_kind in scores.items():
        print(
            f"{name}: "
            + ", ".join(f"{kind} {np.mean(each):.0f} ({len(each)} records)" for kind, each in by_kind.items())
        )


if __name__ == "__main__":
    main()
