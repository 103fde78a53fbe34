"""Pruning schedules, and the check that an LLM follows the reference on one."""

import random
from unittest.mock import patch

import numpy as np

from tests.checkpoints import LAYERS, random_prompt
from tests.reference import Reference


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
}


def observe(llm, prompt, steps, policy):
    """Generate; also return, for each step, the tokens that each layer computed and the logits."""
    executor = llm._executor
    run_layers, read_logits = executor.run_layers, executor.logits
    computed, logits = [], []

    def recording_run(layers, batch):
        if len(computed) == len(logits):
            computed.append([[] for _ in range(executor.shape.layers)])
        for layer in layers:
            computed[-1][layer] += batch.tokens.tolist()
        run_layers(layers, batch)

    def recording_logits():
        logits.append(read_logits())
        return logits[-1]

    with patch.object(executor, "run_layers", recording_run), patch.object(executor, "logits", recording_logits):
        return llm.generate(prompt, steps, policy), computed, logits


def assert_follows_reference(llm, model, schedule, length=45, steps=16, seed=0):
    """Returns the number of rows revived."""
    prompt = random_prompt(length, seed)
    reference = Reference(model, schedule, prompt)
    expected_tokens = reference.generate(steps)
    completion, computed, logits = observe(llm, prompt, steps, {"cuts": schedule})

    assert computed == reference.computed
    assert completion.token_ids == expected_tokens
    np.testing.assert_allclose(logits, reference.logits, atol=1e-3, rtol=0)
    prefill = [len(todo) for todo in reference.computed[0]]
    assert completion.stats.prefill_tokens_per_layer == prefill
    assert completion.stats.prompt_computed == sum(reference.depth[:length]) / (length * len(prefill))
    return sum(reference.depth[:length]) - sum(prefill)
