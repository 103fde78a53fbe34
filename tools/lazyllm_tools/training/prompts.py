"""The prompts whose answers a bundle learns from."""

import os
import random
import tomllib
from itertools import product
from pathlib import Path

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.files import read_json_lines
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_runtime.vision.images import Picture
from lazyllm_tools.evaluation.records import read_data

FEWEST_PROMPTS = FEWEST_PICTURES = 8
_PICTURE_SUFFIXES = ".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp"


def training_prompts(bundle: Bundle, records: Path | None, tasks: Path | None) -> list[list[int]]:
    """Distinct, and shuffled alike in every run."""
    if records is None:
        encoder, parts = PromptEncoder(bundle), _own_prompts()
        texts = [request.format(subject) for request, subject in product(parts["requests"], parts["subjects"])]
        prompts = [
            encoder.encode([{"role": "user", "content": text}] if encoder.has_chat_template else text) for text in texts
        ]
    else:
        prompts = []
        for record in read_data(bundle, [records], tasks, None, need_answers=False).records:
            record.require_text("training streams")
            prompts.append(record.prompt.tolist())
    distinct = list(map(list, dict.fromkeys(map(tuple, prompts))))
    if len(distinct) < FEWEST_PROMPTS:
        raise LazyLLMError(
            f"training needs at least {FEWEST_PROMPTS} different prompts that fit, and there are {len(distinct)}"
        )
    return random.Random(0).sample(distinct, len(distinct))


def training_pictures(folder: Path) -> list[Path]:
    """Shuffled alike in every run. Each one's header is checked, so that a bad file stops the run before it starts."""
    if not os.path.isdir(folder):  # noqa: PTH112 - unlike Path.is_dir, it is False for an overlong name
        raise LazyLLMError(f"--images must be a folder of pictures, and {folder} is not")
    shown = (path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts))
    paths = sorted(path for path in shown if path.suffix.lower() in _PICTURE_SUFFIXES and path.is_file())
    if len(paths) < FEWEST_PICTURES:
        raise LazyLLMError(
            f"training needs at least {FEWEST_PICTURES} pictures ({', '.join(_PICTURE_SUFFIXES)}), "
            f"and {folder} has {len(paths)}"
        )
    for path in paths:
        Picture({"type": "image", "image": path}, str(path))
    return random.Random(0).sample(paths, len(paths))


def picture_questions(records: Path | None) -> list[str]:
    if records is None:
        return list(_own_prompts()["of_pictures"])
    questions = []
    for where, fields in read_json_lines(records):
        if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str) or not fields["prompt"].strip():
            raise LazyLLMError(f"{where}: a question on the pictures is an object with a 'prompt'")
        questions.append(fields["prompt"])
    if not questions:
        raise LazyLLMError(f"{records} holds no records")
    return list(dict.fromkeys(questions))


def _own_prompts() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
