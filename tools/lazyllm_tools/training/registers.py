"""Train a bundle's registers by distillation from its own dense answers on the user's pictures, and store them."""

import gc
import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import REGISTERS
from lazyllm_runtime.decoding.logprobs import MAX_TOP_LOGPROBS
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.model import Model
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.text.chat import split_off_images
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_runtime.vision.images import UnreadableImageError
from lazyllm_runtime.vision.visual_prompt import VisualPrompt, tiles_in
from lazyllm_tools.training.learning import learn, resumed_adapters
from lazyllm_tools.training.register_model import Example, RegisterModel
from lazyllm_tools.training.run import TrainingRun
from lazyllm_tools.training.storage import as_arrays, store_addition

logger = logging.getLogger("lazyllm_tools")

REGISTERS_A_TILE, RANK, ANSWER_TOKENS = 8, 16, 16
_QUESTIONS_A_PICTURE, _HELD_OUT = 3, 16
_ANY_QUESTION = "What is this?"
_LEARNING_RATE = 4e-3
_ANSWERING, _LEARNING = 0.5, 0.97
"""Where each ends, as a share of the budget."""


def train_registers(
    bundle: Bundle,
    load: Callable[[], Model],
    device: torch.device,
    pictures: Sequence[Path],
    questions: Sequence[str],
    detail: str | None,
    budget_s: float,
    progress: Callable[[str, int, int], None],
) -> dict[str, Any]:
    """Returns what was measured."""
    refuse_if_hybrid(bundle.manifest, "registers", "use cuts that revive nothing, or dense")
    if bundle.manifest.shape.layers < 2:
        raise LazyLLMError("registers need a model of two or more layers")
    data = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in pictures], questions, detail
    with TrainingRun(bundle, REGISTERS, data, budget_s, progress) as run:
        examples: list[Example] = run.state.setdefault("examples", [])
        if "parameters" not in run.state:
            _answer(load(), pictures, questions, detail, run)
        gc.collect()  # The engine and the trainer each hold the whole model.
        held_out, student = max(1, min(_HELD_OUT, len(examples) // 8)), RegisterModel(bundle, device)
        registers = _learn(student, examples[held_out:], bundle.manifest.shape.layers, device, run)
        measured = _measure(student, registers, examples[:held_out])
        measured |= {"trained_pictures": len(examples) - held_out, "detail": detail or "auto"}
        measured |= {"steps": run.state["steps"], "seconds": round(run.spent_s)}
        store_addition(bundle, REGISTERS, as_arrays(registers), measured)
    return measured


def _answer(
    model: Model, pictures: Sequence[Path], questions: Sequence[str], detail: str | None, run: TrainingRun
) -> None:
    examples = run.state["examples"]
    for index in range(run.state.get("pictures_read", 0), len(pictures)):
        if len(examples) >= 2 and run.share_spent >= _ANSWERING:
            break
        run.tick(f"Answering on pictures ({len(examples)} so far)")
        asked = random.Random(index).sample(questions, min(len(questions), _QUESTIONS_A_PICTURE))
        try:
            examples.append(_example(model, pictures[index], asked, detail))
        except UnreadableImageError as error:
            logger.warning("left out: %s", error)
        run.state["pictures_read"] = index + 1
    model.engine.close()
    if len(examples) < 2:
        raise LazyLLMError("fewer than two of the pictures can be read")


def _prompts(model: Model, picture: Path, questions: Sequence[str], detail: str | None) -> list[VisualPrompt]:
    """One for each question. They share the picture's tiles, so it is decoded once."""
    encoder, vision = model.encoder, model.manifest.vision
    assert vision

    def around_the_picture(question: str) -> tuple[list[int], list[int]]:
        chat, _ = split_off_images([user_message(question, [picture])], True)
        token_ids = encoder.template_piece(encoder.render(chat, {"add_generation_prompt": True}))
        place = token_ids.index(vision.token_id)
        return token_ids[:place], token_ids[place + 1 :]

    whole = encoder.encode([user_message(_ANY_QUESTION, [picture], detail)])
    (before, after), *asked = map(around_the_picture, [_ANY_QUESTION, *questions])
    if any(own_before != before for own_before, _ in asked):
        raise LazyLLMError("this model's chat template puts text before the image, which training does not support")
    opening = whole[: len(whole) - len(after)]
    return [VisualPrompt(encoder.encode(opening + own_after), tiles_in(whole)) for _, own_after in asked]


def _example(model: Model, picture: Path, questions: Sequence[str], detail: str | None) -> Example:
    prompts = _prompts(model, picture, questions, detail)
    backend = model.engine.scheduler.backend
    with backend.memory.active():
        tiles = [replace(tile, features=backend.encode_tile(tile.pixels)) for tile in prompts[0].tiles]
        features = torch.stack([torch.tensor(backend.memory.download(tile.features)) for tile in tiles])
    opening = prompts[0][: tiles[-1].tokens.stop]
    answers = model.complete_all(
        [
            model.generation(VisualPrompt(each, tiles), ANSWER_TOKENS, Policy(), logprobs=MAX_TOP_LOGPROBS)
            for each in prompts
        ]
    )
    predictions = [each.top for answer in answers for each in answer.logprobs or ()]
    return Example(
        opening=opening,
        tile_starts=[tile.tokens.start for tile in tiles],
        features=features.bfloat16(),
        branches=[(prompt[len(opening) :], answer.token_ids) for prompt, answer in zip(prompts, answers, strict=True)],
        likeliest=torch.tensor([list(each) for each in predictions]),
        chances=torch.tensor([list(each.values()) for each in predictions]).softmax(1),
    )


def _learn(
    student: RegisterModel, examples: Sequence[Example], layers: int, device: torch.device, run: TrainingRun
) -> Adapters:
    features = torch.cat([each["features"].flatten(0, 1) for each in examples[:_HELD_OUT]])
    registers = resumed_adapters(Adapters, run, features, REGISTERS_A_TILE, layers, RANK, device)

    def loss_at(step: int) -> Tensor:
        example = examples[step % len(examples)]
        return _divergence(student.logits(registers(), example), example).mean()

    learn(run, loss_at, len(examples), (_ANSWERING, _LEARNING), _LEARNING_RATE)
    return registers()


def _divergence(logits: Tensor, example: Example) -> Tensor:
    """[tokens] From the dense model's likeliest tokens."""
    likeliest, chances = example["likeliest"].to(logits.device), example["chances"].to(logits.device)
    return torch.nn.functional.kl_div(logits.log_softmax(1).gather(1, likeliest), chances, reduction="none").sum(1)


@torch.no_grad()
def _measure(student: RegisterModel, registers: Adapters, examples: Sequence[Example]) -> dict[str, Any]:
    divergences, same_answers = [], []
    for example in examples:
        logits = student.logits(registers, example).cpu()
        divergences.append(_divergence(logits, example))
        is_same = logits.argmax(1) == example["likeliest"][:, 0]
        same_answers += [bool(each.all()) for each in is_same.split([len(answer) for _, answer in example["branches"]])]
    return {
        "held_out_pictures": len(examples),
        "held_out_answers": len(same_answers),
        "same_answers": sum(same_answers),
        "divergence": float(torch.cat(divergences).mean()),
    }
