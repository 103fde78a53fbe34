"""A model's graphs for one target, from its settings alone. Their weights are still to be bound."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx_ir as ir
import torch
from transformers import PreTrainedConfig

from lazyllm_export.delegated_experts import IMPLEMENTATION, expert_stacks
from lazyllm_export.expert_nodes import describe_experts
from lazyllm_export.layer_kinds import layer_kinds
from lazyllm_export.lowering import attention_settings, lower_attention, require_one_mixer, sinks_parameter, tune
from lazyllm_export.quantised_matmuls import quantise_matmuls
from lazyllm_export.recurrences import lower_recurrence, traced_recurrence
from lazyllm_export.side_inputs import refuse_side_inputs
from lazyllm_export.tracing import Traced, trace_embedding, trace_head, trace_layer
from lazyllm_plugins.graphs import importance_graph, merge_graph, top_k_graph
from lazyllm_plugins.operations import Importance
from lazyllm_runtime.backends.torch.skeleton import Skeleton
from lazyllm_runtime.backends.torch.weightless_model import set_experts_implementation
from lazyllm_runtime.bundle.manifest import Attention, Heads, ModelShape, importance_names
from lazyllm_runtime.bundle.quantisation import BLOCK
from lazyllm_runtime.errors import LazyLLMError

logger = logging.getLogger("lazyllm_export")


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

        for kind, layer in self._layers.items():
            require_one_mixer(layer.model, kind.first_layer)
        recurrent = {kind: found for kind, layer in self._layers.items() if (found := traced_recurrence(layer.model))}
        self.recurrences = [recurrent.get(kind) for kind in self._kinds] if recurrent else []
        attending = {kind: layer for kind, layer in self._layers.items() if kind not in recurrent}
        if not attending:
            raise LazyLLMError("a model of state-space or recurrent layers alone, with no attention, is not supported")
        settings = {kind: attention_settings(layer.model) for kind, layer in attending.items()}
        heads = {kind: Heads(*(each[name] for name in Heads._fields)) for kind, each in settings.items()}
        widest = max(heads.values(), key=lambda each: each.kv_heads * each.head_size)
        common = widest._replace(heads=max(each.heads for each in heads.values()))
        self.shape = ModelShape(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            vocab_size=config.vocab_size,
            max_context=max_context,
            **common._asdict(),
        )
        self._sinks = {kind: sinks_parameter(layer) for kind, layer in attending.items()}
        self._attention = {
            kind: Attention(
                float(each["scale"]),
                float(each["softcap"]),
                kind.sliding_window,
                heads=() if heads[kind] == common else tuple(heads[kind]),
            )
            for kind, each in settings.items()
        }
        self._attention |= dict.fromkeys(recurrent, next(iter(self._attention.values())))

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
        for kind, layer in attending.items():
            lower_attention(layer.model, max_context, kind.sliding_window)
        for kind, recurrence in recurrent.items():
            lower_recurrence(self._layers[kind].model, recurrence)

    def layer(self, index: int) -> tuple[Traced, dict[str, str]]:
        """The graph of its kind, and the parameter that takes the place of each traced one."""
        kind = self._kinds[index]
        prefixes = self.skeleton.layer_prefix(kind.first_layer), self.skeleton.layer_prefix(index)
        return self._layers[kind], {name: name.replace(*prefixes) for name in self._layers[kind].parameters}

    def attention(self, weight: Callable[[str], torch.Tensor]) -> list[Attention]:
        """By layer. `weight` gives a parameter by name."""
        found = []
        for index, kind in enumerate(self._kinds):
            sinks = weight(self.layer(index)[1][name]).tolist() if (name := self._sinks.get(kind)) else ()
            found.append(replace(self._attention[kind], sinks=tuple(sinks)))
        return found

    def selection_graphs(self, attention: Sequence[Attention]) -> dict[str, ir.Model]:
        shape = self.shape
        graphs = {
            "top_k": top_k_graph(shape.heads),
            "merge": merge_graph(self._dtype, shape.max_context, shape.hidden_size),
        }
        for kind, name in importance_names(attention).items():
            heads, kv_heads, head_size = kind.heads_in(shape)
            settings = Importance(kind.scale, kind.softcap, kind.sliding_window)
            graphs[name] = importance_graph(
                self._dtype, heads, kv_heads, shape.max_context, head_size, settings, kind.sinks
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
        first: BaseException = error
        while first.__cause__:  # torch wraps it in advice on where to report it.
            first = first.__cause__
        cause = str(first).strip().partition("\n")[0][:300]
        raise LazyLLMError(
            f"the model type {config.model_type!r} is not supported: "
            f"{stage} failed with {type(first).__name__}: {cause}"
        ) from error
