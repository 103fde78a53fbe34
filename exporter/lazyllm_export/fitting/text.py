"""The tokens that weights are fitted on: the user's text, or the model's own."""

import tomllib
from importlib.resources import files
from inspect import signature
from itertools import cycle, islice
from time import perf_counter
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from lazyllm_runtime.bundle.manifest import ModelShape
from lazyllm_runtime.errors import LazyLLMError, require_integer

_SEQUENCES, _LENGTH = 64, 128
_FEWEST_SEQUENCES, _LEAST_LENGTH = 8, 32
_MOST_SEQUENCES, _MOST_CACHE_BYTES = 1024, 2**31


def sequences_for(tokens: int | None) -> int:
    if tokens is None:
        return _SEQUENCES
    return require_integer("fit_tokens", tokens, _FEWEST_SEQUENCES * _LENGTH, _MOST_SEQUENCES * _LENGTH) // _LENGTH


def given_tokens(text: str, tokenizer: Any, shape: ModelShape, sequences: int) -> Tensor:
    """[sequences, tokens], spread evenly over the text."""
    if tokenizer is None:
        raise LazyLLMError("the checkpoint has no tokenizer, so it cannot be fitted to your text")
    encode, length = tokenizer.backend_tokenizer.encode, min(_LENGTH, shape.max_context)
    piece = max(16 * length, -(-len(text) // sequences))  # Only the start of each is read, however long the text.
    tokens = []
    for start in range(0, len(text), piece):
        tokens += encode(text[start : start + min(piece, 64 * length)], add_special_tokens=False).ids
    if (count := len(tokens) // length) < _FEWEST_SEQUENCES:
        raise LazyLLMError(
            f"the text to fit on has {len(tokens)} tokens, and needs at least {_FEWEST_SEQUENCES * length}; "
            f"up to {sequences * length} are used"
        )
    rows = torch.tensor(tokens[: count * length]).view(count, length)
    rows = rows[torch.linspace(0, count - 1, min(count, sequences)).round().long()]
    opening = torch.tensor(encode("").ids, dtype=torch.int64).expand(len(rows), -1)
    return torch.cat([opening, rows], 1)[:, :length] % shape.vocab_size


@torch.no_grad()
def sampled_tokens(model: Any, tokenizer: Any, shape: ModelShape, sequences: int, deadline: float) -> Tensor:
    """[sequences, tokens] The model continues varied openings. Past the deadline, they are fewer or shorter."""
    length, seeded = min(_LENGTH, shape.max_context), torch.Generator().manual_seed(0)
    openings = [*islice(cycle(_openings(tokenizer, shape)), sequences)]
    cache_bytes = 8 * shape.layers * shape.kv_heads * shape.head_size * length
    at_once, batches = max(_FEWEST_SEQUENCES, _MOST_CACHE_BYTES // cache_bytes), list[Tensor]()
    cache_name = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # It was renamed.
    for start in range(0, sequences, at_once):
        batch, cache = openings[start : start + at_once], None
        columns = [torch.tensor([opening[0] for opening in batch])]
        while len(columns) < length:
            if perf_counter() > deadline and batches:
                return torch.cat(batches)
            if perf_counter() > deadline and len(columns) >= _LEAST_LENGTH:
                break
            output = model(columns[-1][:, None], use_cache=True, **{cache_name: cache})
            cache, chances = output[cache_name], output.logits[:, -1].softmax(-1).cumsum(-1)
            draws = torch.rand(len(batch), 1, generator=seeded) * chances[:, -1:]
            drawn = torch.searchsorted(chances, draws)[:, 0].clamp(max=shape.vocab_size - 1).tolist()
            place = len(columns)
            columns.append(torch.tensor([[*own[place:], token][0] for own, token in zip(batch, drawn, strict=True)]))
        batches.append(torch.stack(columns, 1))
    return torch.cat(batches)


def _openings(tokenizer: Any, shape: ModelShape) -> list[list[int]]:
    if tokenizer is None:
        return [[token * shape.vocab_size // _SEQUENCES] for token in range(_SEQUENCES)]
    texts = tomllib.loads(files(__package__).joinpath("openings.toml").read_text(encoding="utf-8"))
    encode, openings = tokenizer.backend_tokenizer.encode, []
    for place, text in enumerate(texts["texts"]):
        openings.append(encode(text).ids)
        if place % 3 == 0:
            request = texts["requests"][place // 3 % len(texts["requests"])]
            try:
                chat = [{"role": "user", "content": request}]
                request = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            except (ValueError, TemplateError):  # It has no template that takes a plain turn.
                request += "\n"
            openings.append(encode(request, add_special_tokens=False).ids)
    return [[token % shape.vocab_size for token in opening] or [0] for opening in openings]
