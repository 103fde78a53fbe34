"""A model's graphs for one target, from its settings alone. Their weights are still to be bound."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from transformers import PreTrainedConfig

from lazyllm_export.delegated_experts import IMPLEMENTATION, expert_stacks
from lazyllm_export.expert_nodes import describe_experts
from lazyllm_export.layer_kinds import layer_kinds
from lazyllm_export.lowering import attention_settings, lower_attention, tune
from lazyllm_export.quantised_matmuls import quantise_matmuls
from lazyllm_export.side_inputs import refuse_side_inputs
from lazyllm_export.tracing import Traced, trace_embedding, trace_head, trace_layer
from lazyllm_plugins.graphs import importance_graph, merge_graph, top_k_graph
from lazyllm_plugins.operations import Importance
from lazyllm_runtime.backends.torch.skeleton import Skeleton
from lazyllm_runtime.backends.torch.weightless_model import set_experts_implementation
from lazyllm_runtime.bundle.manifest import Attention, ModelShape, importance_names
from lazyllm_runtime.bundle.quantisation import BLOCK
from lazyllm_runtime.errors import LazyLLMError

logger = logging.getLogger("lazyllm_export")

_HEAD_SETTINGS = "heads", "kv_heads", "head_size"


class ModelGraphs:
    def __init__(self, config: PreTrainedConfig, target: str, dtype: str, bits: int | None, max_context: int) -> None:
        self._dtype = dtype
        with refusing_failures(config, "tracing"):
            self.skeleton = Skeleton(config, getattr(torch, dtype))
            set_experts_implementation(self.skeleton.model, IMPLEMENTATION)
            refuse_side_inputs(self.skeleton)
            self._kinds = layer_kinds(self.skeleton, max_context)
            self._layers = {kind: trace_layer(self.skeleton, kind.first_layer) for kind in dict.fromkeys(self._kinds)}
            self.embedding, self.head = trace_embedding(self.skeleton), trace_head(self.skeleton)

        settings = {kind: attention_settings(layer.model) for kind, layer in self._layers.items()}
        heads, *other_heads = {tuple(each[name] for name in _HEAD_SETTINGS) for each in settings.values()}
        if other_heads:
            raise LazyLLMError("layers that differ in the number or size of their attention heads are not supported")
        self.shape = ModelShape(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_context=max_context,
            **dict(zip(_HEAD_SETTINGS, heads, strict=True)),
        )
        self.attention = [
            Attention(float(settings[kind]["scale"]), float(settings[kind]["softcap"]), kind.sliding_window)
            for kind in self._kinds
        ]

        self.stacks = expert_stacks(self.skeleton.model)
        for layer in self._layers.values():
            for name in filter(self.stacks.get, layer.parameters):  # Every stack is stored by output.
                experts, inputs, outputs = self.shape_of(name)
                layer.weights[name].shape = ir.Shape([experts, outputs, inputs])
        self.experts = describe_experts([self._layers[kind].model for kind in self._kinds])

        self.quantised: list[str] = []
        self.kept: list[str] = []
        """The matrices that could not be quantised. The embedding is a look-up, and is neither."""
        if bits:
            self._quantise(bits, target)
        for traced in self.embedding, self.head, *self._layers.values():
            tune(traced.model, target)
        for kind, layer in self._layers.items():
            lower_attention(layer.model, self.shape, kind.sliding_window)

    def layer(self, index: int) -> tuple[Traced, dict[str, str]]:
        """The graph of its kind, and the parameter that takes the place of each traced one."""
        kind = self._kinds[index]
        prefixes = self.skeleton.layer_prefix(kind.first_layer), self.skeleton.layer_prefix(index)
        return self._layers[kind], {name: name.replace(*prefixes) for name in self._layers[kind].parameters}

    def selection_graphs(self) -> dict[str, ir.Model]:
        shape = self.shape
        graphs = {
            "top_k": top_k_graph(shape.heads),
            "merge": merge_graph(self._dtype, shape.max_context, shape.hidden_size),
        }
        sizes = shape.heads, shape.kv_heads, shape.max_context, shape.head_size
        for kind, name in importance_names(self.attention).items():
            graphs[name] = importance_graph(
                self._dtype, *sizes, Importance(kind.scale, kind.softcap, kind.sliding_window)
            )
        return graphs

    def shape_of(self, parameter: str) -> tuple[int, ...]:
        return tuple(self.skeleton.model.get_parameter(parameter).shape)

    def _quantise(self, bits: int, target: str) -> None:
        for traced in *self._layers.values(), self.head:
            quantised, kept = quantise_matmuls(traced, bits, target)
            self.quantised += quantised
            self.kept += kept
        for name, shape in {re.sub(r"\.\d+\.", ".*.", name): self.shape_of(name) for name in self.kept}.items():
            logger.warning(
                "%s stays in %s: only a linear layer's matrix with a multiple of %d columns is quantised, and it is %s",
                *(name, self._dtype, BLOCK, " x ".join(map(str, shape))),
            )


@contextmanager
def refusing_failures(config: PreTrainedConfig, stage: str) -> Iterator[None]:
    """A family that nobody has tried can fail in any way."""
    try:
        yield
    except (LazyLLMError, OSError, MemoryError):
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise LazyLLMError(
            f"the model type {config.model_type!r} is not supported: "
            f"{stage} failed with {type(error).__name__}: {cause}"
        ) from error
