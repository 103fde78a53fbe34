"""Train a bundle's streams on its own answers, see whether they pay, and store them."""

import gc
import random
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import Tensors
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_tools.training.learning import learn, resumed_adapters
from lazyllm_tools.training.run import TrainingRun
from lazyllm_tools.training.storage import as_arrays, store_addition
from lazyllm_tools.training.stream_model import StreamModel

STREAMS, ANSWER_TOKENS = 4, 128
RANK, _LEARNING_RATE = 64, 1.2e-2
"""With a rank of 8, or a third of this rate, they learn even ten answers slowly."""
_HELD_OUT, _BATCH = 6, 16
_ANSWERING, _LEARNING = 0.35, 0.92
"""Where each ends, as a share of the budget. Measuring has the rest."""
_COUNTS = 1, 1, 1, 2, 2, STREAMS
"""How many streams a step trains. The first matter most, and do not depend on the later ones."""
_LEAST_SPEEDUP = 1.05

Prompts = Sequence[list[int]]


def train_streams(
    bundle: Bundle,
    load: Callable[[], Model],
    device: torch.device,
    prompts: Prompts,
    budget_s: float,
    progress: Callable[[str, int, int], None],
) -> dict[str, Any]:
    """Returns what was measured."""
    refuse_if_hybrid(bundle.manifest, "streams", "use prompt lookup, which needs no training")
    if bundle.manifest.shape.layers < 2 or bundle.manifest.head_rows == 1:
        raise LazyLLMError("streams need a model of two or more layers, in a bundle of format 2; export it again")
    held_out = min(_HELD_OUT, len(prompts) // 4)
    with TrainingRun(bundle, "streams", prompts, budget_s, progress) as run:
        if "parameters" not in run.state:
            _answer(load(), prompts[held_out:], run)
        gc.collect()  # The engine and the trainer each hold the whole model.
        tensors = _learn(StreamModel(bundle, device), prompts[held_out:], device, run)
        gc.collect()
        measured = _measure(load(), tensors, prompts[:held_out], run)
        store_addition(bundle, "streams", tensors, measured)
    return measured


def _answer(model: Model, prompts: Prompts, run: TrainingRun) -> None:
    answers = run.state.setdefault("answers", [])
    while len(answers) < len(prompts) and (not answers or run.share_spent < _ANSWERING):
        run.tick(f"Answering prompts ({len(answers)} so far)")
        batch = [model.generation(each, ANSWER_TOKENS, Policy()) for each in prompts[len(answers) :][:_BATCH]]
        answers += [completion.token_ids for completion in model.complete_all(batch)]
    model.engine.close()


def _learn(model: StreamModel, prompts: Prompts, device: torch.device, run: TrainingRun) -> Tensors:
    texts = [(len(prompt), prompt + answer) for prompt, answer in zip(prompts, run.state["answers"], strict=False)]
    texts = [(start, text) for start, text in texts if len(text) - start > STREAMS + 1]
    if not texts:
        raise LazyLLMError(
            f"no answer has over {STREAMS + 1} tokens, so there is nothing to learn; give other --prompts"
        )
    states = cache(lambda index: model.frozen_states(texts[index][1]))
    streams = resumed_adapters(Streams, run, states(0)[1:], STREAMS, len(model.top) + 1, RANK, device)

    def loss_at(step: int) -> torch.Tensor:
        (start, text), streams_now = texts[step % len(texts)], random.Random(step).choice(_COUNTS)
        tokens = range(start, len(text) - 1 - streams_now)
        targets = torch.tensor(text[start + 2 :], device=device).unfold(0, streams_now, 1)
        logits = model.logits(streams(), states(step % len(texts)), tokens, streams_now)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    learn(run, loss_at, len(texts), (_ANSWERING, _LEARNING), _LEARNING_RATE)
    return as_arrays(streams())


def _measure(model: Model, tensors: Tensors, prompts: Prompts, run: TrainingRun) -> dict[str, Any]:
    """Against prompt lookup alone, which is what the bundle would use without them."""
    memory, kinds = model.engine.scheduler.backend.memory, ("lookup", "streams")
    with memory.active():
        model.streams = Streams(**tensors).on(memory)
    seconds, passes, tokens, used = dict.fromkeys(kinds, 0.0), dict.fromkeys(kinds, 0), dict.fromkeys(kinds, 0), 0
    model.complete(model.generation(prompts[0], 16, Policy(), speculate="streams"))
    while used < len(prompts) and (used < 2 or run.share_spent < 1):
        run.tick("Measuring")
        for kind in kinds[:: -1 if used % 2 else 1]:
            out = model.complete(model.generation(prompts[used], ANSWER_TOKENS, Policy(), speculate=kind))
            seconds[kind] += out.stats.total_s - out.stats.ttft_s
            tokens[kind] += len(out.token_ids) - 1
            passes[kind] += len(out.token_ids) - 1 - out.stats.accepted_tokens
        used += 1
    speedup = tokens["streams"] * seconds["lookup"] / (seconds["streams"] * max(1, tokens["lookup"]))
    return {
        "pays": speedup >= _LEAST_SPEEDUP,
        "speedup_over_lookup": speedup,
        "tokens_a_pass": {kind: tokens[kind] / max(1, passes[kind]) for kind in kinds},
        "held_out_prompts": used,
        "trained_tokens": sum(map(len, run.state["answers"])),
        "steps": run.state["steps"],
        "seconds": round(run.spent_s),
    }
