"""Train a bundle's streams on its own answers, see whether they pay, and store them."""

import gc
import hashlib
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import count
from typing import Any

import torch

from lazyllm_plugins.cache import cache_path
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.folder import describe_file
from lazyllm_runtime.bundle.manifest import MANIFEST_NAME
from lazyllm_runtime.bundle.stream_file import STREAMS_ROLE, Tensors, streams_bytes, weights_digest
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.writing import locked, replace_text, replacing
from lazyllm_tools.training.run import TrainingRun
from lazyllm_tools.training.stream_model import StreamModel

STREAMS, RANK, ANSWER_TOKENS = 4, 8, 128
_HELD_OUT, _BATCH = 6, 16
_ANSWERING, _LEARNING = 0.35, 0.92
"""Where each ends, as a share of the budget. Measuring has the rest."""
_MOST_EPOCHS, _LEARNING_RATE = 12, 4e-3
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
    if bundle.manifest.shape.layers < 2 or bundle.manifest.head_rows == 1:
        raise LazyLLMError("streams need a model of two or more layers, in a bundle of format 2; export it again")
    name = hashlib.sha256(repr((weights_digest(bundle.manifest), prompts)).encode()).hexdigest()[:32]
    run = TrainingRun(cache_path("streams") / name, budget_s, progress)
    held_out = min(_HELD_OUT, len(prompts) // 4)
    try:
        if "parameters" not in run.state:
            _answer(load(), prompts[held_out:], run)
        gc.collect()  # The engine and the trainer each hold the whole model.
        tensors = _learn(StreamModel(bundle, device), prompts[held_out:], device, run)
        gc.collect()
        measured = _measure(load(), tensors, prompts[:held_out], run)
        _store(bundle, tensors, measured)
    except BaseException:
        run.save()
        raise
    run.discard()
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
    size, width = float(states(0)[1:].float().square().mean(-1).sqrt().median()), states(0).shape[1]
    places, seeded = len(model.top) + 1, torch.Generator().manual_seed(0)
    down = torch.randn(places, width, RANK, generator=seeded)
    initial = run.state.get("parameters") or [torch.zeros(STREAMS, width), down, torch.zeros(places, RANK, width)]
    parameters = run.state["parameters"] = [each.detach().to(device).requires_grad_() for each in initial]
    optimiser = torch.optim.Adam(parameters, betas=(0.9, 0.99))
    if "optimiser" in run.state:
        optimiser.load_state_dict(run.state["optimiser"])

    def streams() -> Streams:
        """Scaled so that one learning rate suits them all, and any model."""
        vectors, down, up = parameters
        return Streams(4 * size * vectors, 4 * down / width, size * up / 2)

    began = run.state.setdefault("began", min(run.share_spent, _ANSWERING))
    for step in count(run.state.get("steps", 0)):
        done = max(step / _MOST_EPOCHS / len(texts), (run.share_spent - began) / (_LEARNING - began))
        if done >= 1 and step:
            break
        run.tick(f"Learning, in epoch {step // len(texts) + 1}")
        (start, text), streams_now = texts[step % len(texts)], random.Random(step).choice(_COUNTS)
        tokens = range(start, len(text) - 1 - streams_now)
        targets = torch.tensor(text[start + 2 :], device=device).unfold(0, streams_now, 1)
        logits = model.logits(streams(), states(step % len(texts)), tokens, streams_now)
        optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(1, (step + 1) / 10) * (1 + math.cos(math.pi * done)) / 2
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, error_if_nonfinite=True)
        optimiser.step()
        run.state |= {"steps": step + 1, "optimiser": optimiser.state_dict()}
    return {name: tensor.detach().cpu().numpy() for name, tensor in vars(streams()).items()}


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


def _store(bundle: Bundle, tensors: Tensors, measured: dict[str, Any]) -> None:
    """The file gets a name that is free, so that replacing the manifest is the one step that changes the bundle."""
    with locked(bundle.folder):
        current = Bundle(bundle.folder).manifest
        if weights_digest(current) != weights_digest(bundle.manifest):
            raise LazyLLMError(f"the bundle in {bundle.folder} was replaced during training; run it again")
        paths = (bundle.folder / (f"streams.{number}.weights" if number else STREAMS_ROLE) for number in count())
        path = next(path for path in paths if not path.is_symlink() and not path.exists())
        with replacing(path) as file:
            file.write(streams_bytes(tensors, current))
        files = current.files | {STREAMS_ROLE: describe_file(path)}
        replace_text(bundle.folder / MANIFEST_NAME, replace(current, files=files, streams=measured).to_json())
        if (old := current.files.get(STREAMS_ROLE)) and old.name != path.name:
            (bundle.folder / old.name).unlink(missing_ok=True)
