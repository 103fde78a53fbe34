"""Pruning schedules, and the check that an LLM follows the reference on one."""

import random

import numpy as np

from tests.checkpoints import LAYERS, byte_tokenizer, random_prompt
from tests.engines import Recorder, watching
from tests.reference import AnyFamilyReference, Reference


def cuts(*pairs):
    return [{"layer": layer, "keep": keep} for layer, keep in pairs]


def random_cuts(seed):
    generator = random.Random(seed)
    layers = sorted(generator.sample(range(LAYERS), generator.randint(1, 4)))
    return cuts(*zip(layers, sorted((generator.randint(1, 100) / 100 for _ in layers), reverse=True), strict=True))


EDGE_SCHEDULES = {
    "first layer": cuts((0, 0.4)),
    "adjacent layers": cuts((1, 0.6), (2, 0.4), (3, 0.2)),
    "last layer": cuts((2, 0.5), (LAYERS - 1, 0.1)),
    "every layer": cuts(*((layer, 0.9 - 0.15 * layer) for layer in range(LAYERS))),
    "equal shares": cuts((0, 0.3), (3, 0.3)),
    "rounds to one token": cuts((1, 1e-9)),
    "chosen heads, no revival": {
        "cuts": cuts((1, 0.6), (3, 0.35)),
        "scorers": [
            {"heads": [[0, 1]], "window": 6, "pool": 7, "shift": 2},
            {"heads": [[2, 0], [3, 3]], "window": 4, "pool": 3, "weight": 0.5},
        ],
        "protect_first": 2,
        "protect_last": 6,
        "revive": 0,
    },
    "revival budget": {
        "cuts": cuts((2, 0.5), (4, 0.2)),
        "scorers": [{"heads": [[1, 0], [1, 2], [3, 1]]}, {"window": 8, "pool": 5, "weight": 0.3}],
        "protect_last": 3,
        "revive": 3,
    },
}


def random_policy(seed):
    generator = random.Random(seed)
    scorers = [{"kind": "overlap", "window": generator.randint(5, 12), "pool": 5}] if seed % 2 else []
    for _ in range(generator.randint(0, 3)):
        heads = [[layer, generator.randrange(4)] for layer in [0, *generator.sample(range(1, LAYERS), 2)]]
        pool = generator.choice([1, 3, 9, 201])
        scorer = {"window": generator.choice([1, 1, 2, 8]), "pool": pool, "shift": generator.randint(0, pool // 8)}
        scorers.append(scorer | {"heads": heads[: generator.randint(0, 3)], "weight": generator.choice([0.2, 1])})
    counts = {name: generator.choice([0, 0, 2, 7]) for name in ("protect_first", "protect_last", "min_keep")}
    counts["taper_from"] = 12 if seed % 3 == 0 else 0
    return {"cuts": random_cuts(seed), "scorers": scorers, "revive": generator.choice([None, 0, 1, 4, 20]), **counts}


def observe(llm, prompt, steps, policy):
    """Generate; also return, for each step, the tokens that each layer computed and the logits."""
    with watching(llm, Recorder()) as recorder:
        return llm.generate(prompt, steps, policy), recorder.latest.computed, recorder.latest.logits


def assert_follows_reference(llm, model, schedule, length=45, steps=16, seed=0):
    """Returns the number of rows revived."""
    prompt = random_prompt(length, seed)
    policy = schedule if isinstance(schedule, dict) else {"cuts": schedule}
    spellings = None
    if any(scorer.get("kind") == "overlap" for scorer in policy.get("scorers", [])):
        prompt[-6:] = prompt[seed % 7 :][:6]  # Something for it to find.
        spellings = [
            byte_tokenizer().id_to_token(token).lower().replace("ġ", " ").replace("ċ", " ") for token in prompt
        ]
    reference = (Reference if model.config.model_type == "llama" else AnyFamilyReference)(
        model, policy, prompt, spellings
    )
    expected_tokens = reference.generate(steps)
    completion, computed, logits = observe(llm, prompt, steps, policy)

    assert computed == reference.computed
    assert completion.token_ids == expected_tokens
    np.testing.assert_allclose(logits, reference.logits, atol=1e-3, rtol=0)
    prefill = [len(todo) for todo in reference.computed[0]]
    assert completion.stats.prefill_tokens_per_layer == prefill
    assert completion.stats.prompt_computed == sum(reference.depth[:length]) / (length * len(prefill))
    return sum(reference.depth[:length]) - sum(prefill)
