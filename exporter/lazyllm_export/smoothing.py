"""Fit W8A8's smoothing in one pass over a short text, and find the matrices that rounding would harm."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.delegated_experts import stack_names
from lazyllm_export.streamed_model import streamed_model
from lazyllm_export.w8a8_matmuls import Matrix
from lazyllm_runtime.backends.torch.weightless_model import find_layers, has_experts
from lazyllm_runtime.bundle import w8a8
from lazyllm_runtime.bundle.manifest import ModelShape

MOST_ERROR = 0.06
"""Of a token's output, on average."""

_SINK_SIZE = 20
"""A matrix makes the attention sink if its output for the first token is this many times the usual."""
_MOST_TOKENS = 512
_JUDGED_OUTPUTS = 512
_LEAST_WEIGHT_PEAK, _LEAST_INPUT_PEAK = 1e-3, 0.25
"""Of the median channel's. An input that this text leaves quiet may be loud in another, so it gains little."""


class Smoothing:
    def __init__(self) -> None:
        self.factors: dict[str, Tensor] = {}
        """By matrix, for those to be quantised."""
        self.harmed: dict[str, float] = {}
        """Of the others, those with too large an error."""
        self.sink_makers: list[str] = []
        """And those that stay for a vision model's sake. Its answers move several times as far if they are rounded."""
        self._keeps_sinks = False

    @torch.no_grad()
    def fit(
        self,
        checkpoint: Checkpoint,
        shape: ModelShape,
        groups: Sequence[Sequence[Matrix]],
        weight: Callable[[str], Tensor],
        report: Callable[[str], None],
    ) -> None:
        """The matrices of a group have the same input, and so the same smoothing."""
        model, self._keeps_sinks = streamed_model(checkpoint.config, weight), checkpoint.has_vision
        for index, layer in enumerate(find_layers(model)[1]):
            layer.register_forward_pre_hook(lambda *_, index=index: report(f"Smoothing layer {index}"))
        self.watch(model, groups, model.get_parameter)
        for name, module in model.named_modules():
            if has_experts(module):
                module.register_forward_pre_hook(partial(self._fit_experts, name), with_kwargs=True)
        model(_token_ids(checkpoint, shape)[None], use_cache=False)

    def watch(self, model: Any, groups: Sequence[Sequence[Matrix]], weight: Callable[[str], Tensor]) -> None:
        """Fit each group when the model reaches it."""
        for group in groups:
            module = model.get_submodule(group[0].name.rpartition(".")[0])
            module.register_forward_pre_hook(partial(self._fit_group, weight, group))

    def _fit_experts(self, prefix: str, module: Any, arguments: tuple[Tensor, ...], options: dict[str, Any]) -> None:
        """They share their input. Past it each has channels of its own, and too few rows to smooth them by."""
        rows, names = arguments[0] if arguments else options["hidden_states"], stack_names(module)
        up, down = (getattr(module, name).mT if module.is_transposed else getattr(module, name) for name in names)
        weight_peaks = _peaks(torch.cat([up.amax(1), up.amin(1)]), _LEAST_WEIGHT_PEAK)
        factors = (weight_peaks / _peaks(rows[len(rows) > 1 :], _LEAST_INPUT_PEAK)).sqrt(), torch.ones(down.shape[2])
        self.factors |= {f"{prefix}.{name}": each[None] for name, each in zip(names, factors, strict=True)}

    def _fit_group(
        self, matrix: Callable[[str], Tensor], group: Sequence[Matrix], _: Any, arguments: tuple[Tensor, ...]
    ) -> None:
        rows = arguments[0].flatten(0, -2)
        weights = {each: matrix(each.name) for each in group}
        weights = {each: weight.T if each.transposed else weight for each, weight in weights.items()}
        for each in [each for each in weights if self._keeps_sinks and _makes_sink(rows, weights[each])]:
            self.sink_makers.append(each.name)
            del weights[each]
        rows = rows[len(rows) > 1 :]  # The first token's states can be a thousand times the size of the rest.
        while weights:
            weight_peaks = torch.stack([_peaks(weight, _LEAST_WEIGHT_PEAK) for weight in weights.values()]).amax(0)
            factors = (weight_peaks / _peaks(rows, _LEAST_INPUT_PEAK)).sqrt()[None]
            errors = {each: _error(rows, weight, factors) for each, weight in weights.items()}
            worst = max(errors, key=errors.__getitem__)
            if errors[worst] <= MOST_ERROR:
                self.factors |= {each.name: factors.T if each.transposed else factors for each in weights}
                return
            self.harmed[worst.name] = errors[worst]
            del weights[worst]


def _token_ids(checkpoint: Checkpoint, shape: ModelShape) -> Tensor:
    count, tokenizer = min(_MOST_TOKENS, shape.max_context), checkpoint.tokenizer()
    if tokenizer is None:
        return torch.randint(shape.vocab_size, (count,), generator=torch.Generator().manual_seed(0))
    text = files("lazyllm_export").joinpath("smoothing_text.txt").read_text(encoding="utf-8")
    return torch.tensor(tokenizer.backend_tokenizer.encode(text).ids[:count]) % shape.vocab_size


def _makes_sink(rows: Tensor, weight: Tensor) -> bool:
    sizes = (rows[:32] @ weight.T).norm(dim=1)
    return bool(sizes[0] > _SINK_SIZE * sizes.median())


def _peaks(rows: Tensor, least: float) -> Tensor:
    """By channel."""
    peaks = torch.maximum(rows.amax(0), -rows.amin(0))
    return peaks.clamp(max(1e-10, least * float(peaks.median())))


def _error(rows: Tensor, weight: Tensor, factors: Tensor) -> float:
    sample = weight[:: max(1, len(weight) // _JUDGED_OUTPUTS)]
    rounded = w8a8.dequantise(w8a8.quantise(sample, factors) | {w8a8.SMOOTHING: factors})
    exact = rows @ sample.T
    moved = w8a8.rounded_input(rows, factors) @ rounded.T - exact
    return float((moved.norm(dim=-1) / exact.norm(dim=-1).clamp(1e-20)).mean())
