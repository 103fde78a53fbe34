"""Log-probabilities of tokens, and of their likeliest rivals."""

import numpy as np
from numpy.typing import NDArray

from lazyllm_runtime.results import Logprob

MAX_TOP_LOGPROBS = 20


def logprob_of(token: int, logits: NDArray[np.float32], top: int) -> Logprob:
    shifted = logits - logits.max()
    log_total, top = np.log(np.exp(shifted).sum(dtype=np.float64)), min(top, len(logits))
    best = np.flatnonzero(shifted >= np.partition(shifted, -top)[-top]).tolist() if top else []
    ranked = sorted(best, key=lambda each: -shifted[each])[:top]
    return Logprob(
        token, float(shifted[token] - log_total), {each: float(shifted[each] - log_total) for each in ranked}
    )
