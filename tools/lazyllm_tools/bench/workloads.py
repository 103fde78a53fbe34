"""The prompts that every engine is given."""

import random
from dataclasses import dataclass
from statistics import fmean

from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_tools.calibration import probes
from lazyllm_tools.evaluation.records import Record

_USUAL_LENGTHS = 512, 2048, 4096
_PROBE_CHARACTERS = 4000


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[list[int]]
    """One for each request."""

    @property
    def mean_tokens(self) -> int:
        return round(fmean(map(len, self.prompts)))


def parse_lengths(text: str | None, context: int, new_tokens: int) -> list[int]:
    room = context - new_tokens
    if room < 1:
        raise LazyLLMError(f"{new_tokens} new tokens leave no room for a prompt in a context of {context}")
    if text is None:
        return [length for length in _USUAL_LENGTHS if length <= room] or [room]
    try:
        lengths = sorted({int(part) for part in text.split(",") if part.strip()})
    except ValueError:
        lengths = []
    if not lengths or lengths[0] < 1:
        raise LazyLLMError(f"--lengths takes numbers of tokens above 0, as in 512,2048, not {text!r}")
    if lengths[-1] > room:
        raise LazyLLMError(f"{lengths[-1]} prompt tokens and {new_tokens} new do not fit in a context of {context}")
    return lengths


def of_lengths(bundle: Bundle, lengths: list[int], count: int) -> list[Workload]:
    """Prose that ends in a question, since what is revived depends on the text. Random tokens with no tokenizer."""
    tokenizer, texts = PromptEncoder(bundle).tokenizer, []
    for seed in range(count):
        generator = random.Random(seed)
        tokens = [] if tokenizer else generator.choices(range(bundle.manifest.shape.vocab_size), k=max(lengths))
        while tokenizer and len(tokens) < max(lengths):
            tokens += tokenizer.encode(
                probes.question(probes.ASKED_LAST, generator, _PROBE_CHARACTERS).text, add_special_tokens=False
            ).ids
        texts.append(tokens)
    return [Workload("", [tokens[-length:] for tokens in texts]) for length in lengths]


def of_records(records: list[Record], context: int, new_tokens: int, count: int) -> list[Workload]:
    """Each data set's first records, over again if they are few."""
    by_dataset: dict[str, list[list[int]]] = {}
    for record in records:
        if len(record.prompt) + new_tokens > context:
            raise LazyLLMError(
                f"{record.where}: {len(record.prompt)} tokens and {new_tokens} new do not fit in a context of {context}"
            )
        by_dataset.setdefault(record.dataset, []).append(record.prompt.tolist())
    return [Workload(name, (prompts * count)[:count]) for name, prompts in by_dataset.items()]
