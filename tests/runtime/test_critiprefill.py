import random
from unittest.mock import patch

import numpy as np
import pytest

from lazyllm_runtime import LLM, CritiPrefill, LazyLLMError, Policy
from lazyllm_runtime.pruning.policy import policy_from_json, policy_to_json
from lazyllm_runtime.pruning.policy_names import resolve_policy
from tests.checkpoints import LAYERS, random_prompt
from tests.engines import backend_of
from tests.masked_reference import CritiPrefillMasks, masked_logits
from tests.methods import SETTINGS, assert_critiprefill_follows_reference
from tests.schedules import cuts, observe


def test_it_follows_the_reference_on_every_back_end(bundle, llm, as_stored, model):
    for each in llm, as_stored(bundle), LLM(bundle, backend="torch"):
        assert assert_critiprefill_follows_reference(each, model) > 0.01


@pytest.mark.parametrize("seed", range(12))
def test_it_follows_the_reference_on_random_settings(llm, model, seed):
    generator = random.Random(seed)
    block = generator.choice([1, 2, 5])
    settings = {
        "segment": block * generator.randint(2, 5),
        "block": block,
        "budget": block * generator.randint(2, 7),
        "threshold": generator.randint(0, 30),
        "blend": generator.choice([0.2, 0.75, 1]),
    }
    length, protected = generator.choice([40, 50, 51, 77]), generator.choice([0, 2])
    assert_critiprefill_follows_reference(llm, model, settings, length, seed, protect_first=protected)


@pytest.mark.parametrize("change", [{"threshold": 61}, {"budget": 64}, {"segment": 64}])
def test_it_is_dense_below_the_threshold_and_within_the_budget(llm, change):
    prompt = random_prompt(61)
    found = llm.next_logits(prompt, {"critiprefill": SETTINGS | change})
    np.testing.assert_array_equal(found, llm.next_logits(prompt, "dense"))


def test_a_block_sparse_layer_is_given_only_the_chosen_keys(llm):
    sizes, run = [], backend_of(llm)._run_gates

    def record(first_gate, last_gate, layers, batch):
        metadata = batch.segments[0].metadata
        sizes.append((layers.start, len(metadata.key_positions), metadata.masked))
        return run(first_gate, last_gate, layers, batch)

    with patch.object(backend_of(llm), "_run_gates", record):
        llm.next_logits(random_prompt(41), {"critiprefill": SETTINGS})
    sparse = [(layer, 12 + 8, False) for layer in range(1, LAYERS)]
    segments = [call for stop in (24, 32, 40) for call in [(0, stop, False), *sparse]]
    assert sizes == [(0, 16, False), *segments, (0, 41, False)]


@pytest.mark.parametrize("window", [1, 9])
def test_after_a_cut_it_thins_what_is_left(llm, model, window):
    prompt = random_prompt(90)
    scorers = [{"window": window}] if window > 1 else []
    policy = {"cuts": cuts((2, 0.6)), "critiprefill": SETTINGS, "scorers": scorers}
    _, (prefill,), (found,) = observe(llm, prompt, 1, policy)
    kept = set(prefill[-1])
    assert len(kept) == 54
    masks = CritiPrefillMasks(SETTINGS, 90, (2, sorted(kept)), asking=window)
    np.testing.assert_allclose(found, masked_logits(model, prompt, range(90), masks)[-1], atol=1e-3, rtol=0)
    if window == 1:  # The paper's scorer asks again in every step, so it revives.
        assert llm.generate(prompt, 8, policy).stats.prompt_computed > 0.8


def test_the_name_and_the_fields(llm):
    published = Policy(critiprefill=CritiPrefill(512, 32, 2048, 4096, 0.75))
    assert policy_from_json({"critiprefill": {}}) == published
    assert resolve_policy("critiprefill", llm._model.manifest).critiprefill == published.critiprefill
    custom = policy_from_json({"cuts": cuts((1, 0.5)), "critiprefill": SETTINGS})
    assert policy_from_json(policy_to_json(custom)) == custom


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"segment": 100}, r"segment \(100\) must be a multiple of block \(32\)"),
        ({"budget": 33}, "budget"),
        ({"segment": 4096}, "segment must be at most 1024"),
        ({"block": 0}, "block"),
        ({"threshold": -1}, "threshold"),
        ({"blend": 1.5}, "blend"),
        ({"alpha": 1}, "unknown field 'alpha'"),
        (True, "critiprefill must be an object"),
    ],
)
def test_a_bad_setting_is_named(llm, settings, message):
    with pytest.raises(LazyLLMError, match=message):
        llm.generate("Hello", 1, {"critiprefill": settings})
