import numpy as np
import pytest

from lazyllm_runtime.engine.sampling import Sampler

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
