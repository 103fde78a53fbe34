import numpy as np
import pytest

from lazyllm_runtime.decoding.sampling import Sampler

PROBABILITIES = np.array([0.1, 0.5, 0.15, 0.25])


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "weights"),
    [
        (None, None, None, [0, 1, 0, 0]),
        (1e-320, None, None, [0, 1, 0, 0]),
        (1, None, None, PROBABILITIES),
        (0.5, None, None, PROBABILITIES**2),
        (1, None, 3, [0, 0.5, 0.15, 0.25]),
        (1, None, 99, PROBABILITIES),
        (1, 0.7, None, [0, 0.5, 0, 0.25]),
        (1, 0.01, None, [0, 1, 0, 0]),
        (1, 0.6, 2, [0, 1, 0, 0]),  # top-p counts within the top k
    ],
)
def test_tokens_come_with_the_right_frequencies(temperature, top_p, top_k, weights):
    sampler, logits = Sampler(temperature, top_p, top_k, seed=0), np.log(PROBABILITIES, dtype=np.float32)
    frequencies = np.bincount([sampler(logits) for _ in range(4000)], minlength=4) / 4000
    np.testing.assert_allclose(frequencies, np.divide(weights, sum(weights)), rtol=0.12)


def test_min_p_keeps_what_is_near_the_best():
    for top_p in None, 0.99:
        sampler = Sampler(1, top_p, None, 0, min_p=0.4)
        assert {sampler(np.log(PROBABILITIES, dtype=np.float32)) for _ in range(200)} == {1, 3}


def by_sorting_everything(logits, temperature, top_p, top_k, draw):
    tokens = np.argsort(-logits, kind="stable")[:top_k]
    cumulative = np.cumsum(np.exp((logits[tokens].astype(np.float64) - logits.max()) / temperature))
    nucleus = cumulative[np.searchsorted(cumulative, top_p * cumulative[-1])]
    return tokens[np.searchsorted(cumulative, draw * nucleus, side="right")]


@pytest.mark.parametrize("seed", range(12))
def test_a_seed_gives_the_tokens_that_sorting_the_whole_vocabulary_does(seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(0, [0.1, 1, 4][seed % 3], 9000).astype([np.float32, np.float16][seed % 2])
    logits[generator.random(9000) < seed % 4 / 3.01] = -np.inf  # As under a grammar.
    settings = generator.choice([0.3, 1, 2]), generator.choice([0.05, 0.9, 0.999]), [None, None, 40, 700][seed // 3]
    sampler, draws = Sampler(*settings, seed), np.random.default_rng(seed).random(40)
    logits = logits.astype(np.float32)
    assert [sampler(logits) for _ in draws] == [by_sorting_everything(logits, *settings, draw) for draw in draws]
