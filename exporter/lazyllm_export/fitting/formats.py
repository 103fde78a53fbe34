"""What a fitted matrix is stored as: int4 in blocks, or a palette."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lazyllm_export.fitting.error_feedback import InputStatistics
from lazyllm_export.fitting.palette import Palette, embedding_parts
from lazyllm_runtime.bundle import quantisation, w8a8
from lazyllm_runtime.bundle.palettes import INDICES, TABLE, looked_up
from lazyllm_runtime.bundle.quantisation import BLOCK, CODES, SCALES

Parts = dict[str, Tensor]
"""A matrix's stored tensors, each with a row for an output."""


@dataclass(frozen=True)
class Format(ABC):
    matrices: Collection[str]
    embedding: str | None
    dtype: torch.dtype

    @abstractmethod
    def fit(self, name: str, weight: Tensor, inputs: InputStatistics) -> tuple[Parts, Palette | None]:
        """`weight` is [outputs, inputs]. The palette, if there is one, can be trained further."""

    @abstractmethod
    def matrix(self, name: str, parts: Parts) -> Tensor:
        """In float32, and in the checkpoint's shape."""

    def fit_embedding(self, rows: Tensor) -> Parts:
        raise NotImplementedError  # Only a format that names an `embedding` is asked.

    def as_seen(self, name: str, rows: Tensor) -> Tensor:
        """The input as the stored matrix gets it."""
        return rows

    def by_outputs(self, name: str, weight: Tensor) -> Tensor:
        return weight

    def stored(self, name: str, parts: Parts) -> Parts:
        """With what the graphs need beside them."""
        return parts


@dataclass(frozen=True)
class Int4Blocks(Format):
    symmetric: bool

    def fit(self, name: str, weight: Tensor, inputs: InputStatistics) -> tuple[Parts, None]:
        weight = inputs.corrected(weight)
        scales, zeros = quantisation.fit_ranges(weight, 4, self.symmetric, inputs.loudness)
        scales = scales.to(self.dtype).clamp(torch.finfo(self.dtype).tiny)
        steps, lowest = scales.float().T.contiguous(), -zeros.float().T.contiguous()

        def nearest(column: int, values: Tensor) -> Tensor:
            step, low = steps[column // BLOCK], lowest[column // BLOCK]
            return (values / step).round_().clamp_(low, low + 15).mul_(step)

        levels = (torch.unflatten(inputs.rounded(weight, nearest)[0], 1, (-1, BLOCK)) / scales[..., None]).round()
        return quantisation.parts_of(levels, scales, zeros, 4, self.symmetric), None

    def matrix(self, name: str, parts: Parts) -> Tensor:
        return quantisation.dequantise(parts | {SCALES: parts[SCALES].float()})


@dataclass(frozen=True)
class Palettes(Format):
    bits: int
    smoothing: Mapping[str, Tensor]
    outer: Collection[str]

    def fit(self, name: str, weight: Tensor, inputs: InputStatistics) -> tuple[Parts, Palette]:
        bits = self.bits + (name in self.outer)  # The head's errors reach the logits undiluted.
        palette = Palette.fitted(weight, self.smoothing[name], inputs, bits)
        return palette.parts(), palette

    def fit_embedding(self, rows: Tensor) -> Parts:
        # A bit more, since nothing makes up for its errors. At four, they were half of palette4's KL on a small model.
        return embedding_parts(rows, self.bits + 1, self.dtype)

    def matrix(self, name: str, parts: Parts) -> Tensor:
        indices, table = parts[INDICES].numpy(), parts[TABLE]
        if name == self.embedding:
            return torch.from_numpy(looked_up(indices, table.float().numpy()))
        codes = torch.from_numpy(looked_up(indices, table.numpy())).T
        return w8a8.dequantise(self.stored(name, parts) | {CODES: codes})

    def as_seen(self, name: str, rows: Tensor) -> Tensor:
        return w8a8.rotate(rows * self.smoothing[name].flatten())

    def by_outputs(self, name: str, weight: Tensor) -> Tensor:
        return weight.T if w8a8.is_transposed(self.smoothing[name]) else weight

    def stored(self, name: str, parts: Parts) -> Parts:
        return parts if name == self.embedding else parts | {w8a8.SMOOTHING: self.smoothing[name]}
