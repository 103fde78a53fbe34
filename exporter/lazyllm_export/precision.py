"""How each weight of an export is stored: as it is, rounded, or fitted to text."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.expert_nodes import never_quantised
from lazyllm_export.fitting.fit import Fit
from lazyllm_export.fitting.formats import Format, Int4Blocks, Palettes
from lazyllm_export.model_graphs import ModelGraphs, refusing_failures
from lazyllm_export.smoothing import Smoothing
from lazyllm_export.tracing import Traced
from lazyllm_export.w8a8_matmuls import matrix_groups, with_w8a8_matmuls
from lazyllm_export.weights import Weight, rounded_weight
from lazyllm_runtime.backends.torch.weightless_model import stored_names
from lazyllm_runtime.bundle.manifest import FITTED, PALETTE_BITS, QUANTISED_BITS, W8A8, Quantisation
from lazyllm_runtime.bundle.palettes import COLUMNS_A_BYTE
from lazyllm_runtime.bundle.weights import TRANSPOSED

logger = logging.getLogger("lazyllm_export")

Report = Callable[[str], None]


def block_bits(quantize: str | None) -> int | None:
    """Of weights that are stored in blocks."""
    runs_as = quantize and FITTED.get(quantize, quantize)
    return QUANTISED_BITS[runs_as] if runs_as and runs_as != W8A8 else None


class Precision:
    def __init__(
        self,
        checkpoint: Checkpoint,
        graphs: ModelGraphs,
        target: str,
        dtype: str,
        quantize: str | None,
        fit: Fit | None,
    ) -> None:
        self._checkpoint, self._graphs, self._dtype, self._quantize, self._fit = (
            checkpoint,
            graphs,
            dtype,
            quantize,
            fit,
        )
        self._symmetric, self._bits, self._smoothing = target == "tensorrt", block_bits(quantize), Smoothing()
        self._is_w8a8 = bool(quantize) and not self._bits
        self._stored_names: dict[str, str] = {}
        self._in_blocks: list[str] = []

    @property
    def steps(self) -> int:
        """How often `prepare` reports."""
        return self._graphs.shape.layers * (self._is_w8a8 + bool(self._fit)) + bool(self._fit)

    def find_weights(self) -> set[str]:
        """Returns the names in the checkpoint of those that are used."""
        self._stored_names = stored_names(self._graphs.skeleton.model, self._checkpoint.tensors)
        for name, stored in self._stored_names.items():
            self._checkpoint.require_tensor(stored, self._graphs.shape_of(name))
        return set(self._stored_names.values())

    def prepare(self, report: Report) -> Quantisation | None:
        if not self._quantize:
            return None
        graphs = self._graphs
        parts = [*map(graphs.layer, range(graphs.shape.layers)), (graphs.head, {})]
        if self._bits:
            names = ((name, own.get(name, name)) for traced, own in parts for name in traced.parameters)
            self._in_blocks = [own for traced_name, own in names if traced_name in graphs.quantised]
            quantisation = Quantisation(self._bits, graphs.kept)
        else:
            quantisation = self._smooth(parts, report)
        if self._fit:
            with refusing_failures(self._checkpoint.config, f"the fitting of {self._quantize}"):
                self._fit.run(self._format(), self.exact, report)
            quantisation = replace(quantisation, fitted=self._quantize)
        return quantisation

    def graph(self, traced: Traced, own_names: Mapping[str, str]) -> Traced:
        if not self._is_w8a8:
            return traced
        return with_w8a8_matmuls(traced, [name for name, own in own_names.items() if own in self._smoothing.factors])

    def weight(self, name: str) -> tuple[str, Weight]:
        """With the name to store it under. A quantised head no longer equals the embedding that it was tied to."""
        plain = self._plain(name)
        ending = TRANSPOSED * plain.transposed
        if self._fit and self._fit.covers(name):
            return name, replace(plain, fitted=self._fit.parts(name))
        if name in self._in_blocks:
            return name + ending, replace(plain, bits=self._bits, symmetric=self._symmetric)
        if name in self._smoothing.factors:
            return name + ending, replace(plain, smoothing=self._smoothing.factors[name])
        return plain.source + ending, plain

    def rounded(self, name: str) -> torch.Tensor:
        """In float32, with the values that are stored."""
        if self._fit and self._fit.covers(name):
            return self._fit.matrix(name)
        return rounded_weight(self._checkpoint, self.weight(name)[1], getattr(torch, self._dtype))

    def exact(self, name: str) -> torch.Tensor:
        """In float32, rounded only to the bundle's dtype."""
        return rounded_weight(self._checkpoint, self._plain(name), getattr(torch, self._dtype))

    def _plain(self, name: str) -> Weight:
        source, shape = self._stored_names[name], self._graphs.shape_of(name)
        if self._graphs.stacks.get(name):
            return Weight(source, (shape[0], shape[2], shape[1]), transposed=True)
        return Weight(source, shape)

    def _smooth(self, parts: list[tuple[Traced, dict[str, str]]], report: Report) -> Quantisation:
        graphs, smoothing = self._graphs, self._smoothing
        groups = [
            [replace(each, name=own_names.get(each.name, each.name)) for each in group]
            for traced, own_names in parts
            for group in matrix_groups(traced)
        ]
        with refusing_failures(self._checkpoint.config, "the fitting of W8A8"):
            smoothing.fit(self._checkpoint, graphs.shape, groups, self.exact, report)
        names = [
            own_names.get(name, name)
            for traced, own_names in parts
            for name in sorted({*traced.parameters} - never_quantised(traced), key=traced.parameters.index)
        ]
        kept = [name for name in names if len(graphs.shape_of(name)) > 1 and name not in smoothing.factors]
        for name in kept:
            error = smoothing.harmed.get(name)
            cause = "it is not a linear layer's" if error is None else f"int8 would move its output by {error:.0%}"
            cause = "it makes the attention sink" if name in smoothing.sink_makers else cause
            logger.warning("%s stays in %s: %s", name, self._dtype, cause)
        return Quantisation(8, kept, activation_bits=8)

    def _format(self) -> Format:
        graphs, dtype, factors = self._graphs, getattr(torch, self._dtype), self._smoothing.factors
        if self._bits:
            return Int4Blocks(self._in_blocks, None, dtype, self._symmetric)
        matrices = [name for name, each in factors.items() if each.numel() % COLUMNS_A_BYTE == 0]
        for name in [name for name in factors if name not in matrices][:1]:
            logger.warning(
                "%s and its like stay in int8: a palette needs a multiple of %d inputs", name, COLUMNS_A_BYTE
            )
        model = graphs.skeleton.model
        table = next(f"{name}.weight" for name, each in model.named_modules() if each is model.get_input_embeddings())
        # A head that stays in floating point shares the embedding's tensor, if it is tied to it.
        is_shared = any(
            self._stored_names[table] == self._stored_names[name]
            for name in graphs.head.parameters
            if name not in factors
        )
        embedding = None if is_shared or graphs.shape_of(table)[1] % COLUMNS_A_BYTE else table
        return Palettes(matrices, embedding, dtype, PALETTE_BITS[str(self._quantize)], factors, graphs.head.parameters)
