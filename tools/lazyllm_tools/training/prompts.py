"""The prompts whose answers a bundle learns from."""

import random
import tomllib
from itertools import product
from pathlib import Path

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_tools.evaluation.records import read_data

FEWEST_PROMPTS = 8


def training_prompts(bundle: Bundle, records: Path | None, tasks: Path | None) -> list[list[int]]:
    """Distinct, and shuffled alike in every run."""
    if records is None:
        encoder, parts = PromptEncoder(bundle), tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
        texts = [request.format(subject) for request, subject in product(parts["requests"], parts["subjects"])]
        prompts = [
            encoder.encode([{"role": "user", "content": text}] if encoder.has_chat_template else text) for text in texts
        ]
    else:
        prompts = [
            each.prompt.tolist() for each in read_data(bundle, [records], tasks, None, need_answers=False).records
        ]
    distinct = list(map(list, dict.fromkeys(map(tuple, prompts))))
    if len(distinct) < FEWEST_PROMPTS:
        raise LazyLLMError(
            f"training needs at least {FEWEST_PROMPTS} different prompts that fit, and there are {len(distinct)}"
        )
    return random.Random(0).sample(distinct, len(distinct))
