"""Choose how a model's keys and values are held."""

import logging

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_plugins.cache import read_cached, write_cached
from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.bundle.additions import weights_digest
from lazyllm_runtime.cache.kv_pool import KVPool
from lazyllm_runtime.engine.forward import ForwardPass, in_chunks
from lazyllm_runtime.engine.observer import UNOBSERVED
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.runner import Runner, Task
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.settings import AUTO
from lazyllm_runtime.engine.work import Computation
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.pruning.plan import make_plan
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.version import __version__

logger = logging.getLogger("lazyllm_runtime")

_MOST_ADDED_KL = 0.012
_PROBE_TOKENS = 128
_PROBE = """The harbour office opens at seven, and Marta Olsen keeps its log. On 14 March she wrote down three ships:
the Heron, with timber; the Linnet, with salt; and the Osprey, which came in late.

def late_ships(log, hour):
    return [ship.name for ship in log if ship.arrived > hour]

User: Who keeps the log, and which ship was late?
Assistant: Marta Olsen keeps it. The Osprey was late, and late_ships(log, 7) would return its name."""


def set_cache_dtype(backend: Backend, dtype: str, tokenizer: Tokenizer | None) -> None:
    """Before any cache exists."""
    exact, offered = backend.manifest.dtype, backend.cache_dtypes
    if dtype == AUTO and backend.manifest.quantisation and len(offered) > 1:
        dtype = _smallest_safe(backend, tokenizer)
        logger.info("keys and values are held as %s", dtype)
    elif dtype == AUTO:
        dtype = exact
    if dtype not in offered:
        raise LazyLLMError(
            f"kv_cache_dtype {dtype} is not supported here, where keys and values can only be {' or '.join(offered)}; "
            "use auto. Narrower ones need the onnxruntime back end with our CPU operators, a bundle whose --dtype is "
            "float32, and attention with no soft cap"
        )
    backend.hold_caches_as(dtype)


def _smallest_safe(backend: Backend, tokenizer: Tokenizer | None) -> str:
    """Some models have keys that eight bits cannot hold, so each bundle is tried once."""
    manifest = backend.manifest
    name = f"kv-cache-dtype-{weights_digest(manifest)}-{__version__}"
    if (dtype := read_cached(name).decode(errors="replace")) not in backend.cache_dtypes:
        token_ids = tokenizer.encode(_PROBE).ids if tokenizer else list(_PROBE.encode())
        probe = np.array(token_ids[: min(_PROBE_TOKENS, manifest.shape.max_context)]) % manifest.shape.vocab_size
        write_cached(name, (dtype := _measure(backend, probe)).encode())
    return dtype


def _measure(backend: Backend, token_ids: Indices) -> str:
    exact = _log_probabilities(backend, "float32", token_ids)
    with np.errstate(all="ignore"):
        halves, codes = (
            (np.exp(exact) * (exact - _log_probabilities(backend, dtype, token_ids))).sum(1).mean()
            for dtype in ("float16", "int8")
        )
    if not np.isfinite(halves):
        return "int8" if codes <= _MOST_ADDED_KL else "float32"
    # Any change at all makes quantised matmuls round afresh. That is no harm, and it is all that float16 shows.
    return "int8" if codes - halves <= _MOST_ADDED_KL else "float16"


def _log_probabilities(backend: Backend, dtype: str, token_ids: Indices) -> NDArray[np.float32]:
    """[tokens, vocab] After each token of the second half."""
    backend.hold_caches_as(dtype)
    plan, pool = make_plan(Policy(), backend.manifest.shape.layers, len(token_ids), 0), KVPool(backend, None)
    pool.reserve(caches := pool.allocate(plan), plan.prefill_slots())
    sequence = Sequence(PlannedPrompt(token_ids, plan), backend, caches, None, UNOBSERVED)
    task, runner = Task(_logits(sequence, ForwardPass(backend, token_ids)), backend), Runner(backend)
    while task.work:
        runner.advance(task, [])
    pool.release(caches)
    if task.error:
        raise task.error
    with np.errstate(all="ignore"):
        shifted = task.result - task.result.max(1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))


def _logits(sequence: Sequence, forward: ForwardPass) -> Computation[NDArray[np.float32]]:
    yield from sequence.step(forward)
    found = []
    for tokens in in_chunks(np.arange(sequence.length // 2, sequence.length), sequence.backend.head_rows):
        found.append((yield from forward.logits(sequence.states(tokens))))
    return np.concatenate(found)
