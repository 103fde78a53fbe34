"""The export, from a model's name to a published bundle."""

import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path

import onnx_ir as ir
import torch

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.engines import build_engines, plan_build, runnable_package
from lazyllm_export.lowering import attention_settings, lower_attention, tune
from lazyllm_export.quantised_products import quantise_products
from lazyllm_export.staging import Staging, check_destination, staged
from lazyllm_export.tracing import Traced, trace_embedding, trace_head, trace_layer
from lazyllm_export.weights import Weight, copy_weights
from lazyllm_plugins.graphs import importance_graph, merge_graph, top_k_graph
from lazyllm_runtime.bundle import (
    DTYPES,
    FORMAT_VERSION,
    QUANTISED_BITS,
    TARGETS,
    Manifest,
    ModelShape,
    Quantisation,
    graph_names,
    layer_name,
    weights_role,
)
from lazyllm_runtime.errors import LazyLLMError, require_integer, require_path
from lazyllm_runtime.quantisation import BLOCK
from lazyllm_runtime.skeleton import Skeleton

logger = logging.getLogger("lazyllm_export")

Progress = Callable[[str, int, int], None]
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    target: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    max_context: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
) -> None:
    """Export a Hub id, a folder or an alias to the folder `out`.

    `progress` is called before each step with its description, the steps done and the steps in all.
    """
    model, out = require_path("model", model), require_path("out", out)
    if progress is not None and not callable(progress):
        raise LazyLLMError(f"progress must be a function, not {progress!r}")
    if target is None:
        target = "tensorrt" if runnable_package() else "onnxruntime"
    if dtype is None:
        dtype = "float16" if target == "tensorrt" else "float32"
    dtype = _DTYPE_ALIASES.get(str(dtype), str(dtype))
    if target not in TARGETS:
        raise LazyLLMError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if dtype not in DTYPES:
        raise LazyLLMError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if (target, dtype) == ("onnxruntime", "bfloat16"):
        raise LazyLLMError("ONNX Runtime cannot run bfloat16; use --dtype float32 or float16, or --target tensorrt")
    bits = QUANTISED_BITS.get(str(quantize))
    if quantize is not None and not bits:
        raise LazyLLMError(f"quantize must be one of {', '.join(QUANTISED_BITS)}, not {quantize!r}")
    try:
        destination = Path(os.path.realpath(out))
        check_destination(destination, force)
        checkpoint = Checkpoint(model)
        job = _Export(checkpoint, target, dtype, bits, _context_length(checkpoint, max_context), progress)
        with staged(destination) as staging:
            staging.publish(job.write(staging))
    except OSError as error:
        raise LazyLLMError(f"cannot export to {out}: {error}") from error


def _context_length(checkpoint: Checkpoint, asked: int | None) -> int:
    trained: int = checkpoint.config.max_position_embeddings
    if asked is not None and require_integer("max_context", asked, 1) > trained:
        raise LazyLLMError(f"max_context is {asked}, but {checkpoint.name} has only {trained} positions")
    return int(asked or trained)


class _Export:
    def __init__(
        self,
        checkpoint: Checkpoint,
        target: str,
        dtype: str,
        bits: int | None,
        max_context: int,
        progress: Progress | None,
    ) -> None:
        self._checkpoint = checkpoint
        self._target = target
        self._dtype = dtype
        self._bits = bits
        self._max_context = max_context
        self._progress = progress
        self._steps_done = 0
        self._skeleton = Skeleton(checkpoint.config, getattr(torch, dtype))
        self._build = plan_build(max_context) if target == "tensorrt" else None
        layers = checkpoint.config.num_hidden_layers
        self._engine_names = graph_names(layers) if self._build else []
        self._steps = layers + len(self._engine_names) + 3
        checkpoint.open_weights()
        self._stored_names = self._skeleton.stored_names(checkpoint)
        for name, stored in self._stored_names.items():
            checkpoint.require_tensor(stored, self._shape_of(name))

    def write(self, staging: Staging) -> Manifest:
        config = self._checkpoint.config
        end_token_ids = self._checkpoint.end_token_ids()
        special_tokens = self._write_text_files(staging)

        self._report("Tracing")
        layer, embedding, head = (
            trace_layer(self._skeleton, 0),
            trace_embedding(self._skeleton),
            trace_head(self._skeleton),
        )
        attention = attention_settings(layer.model)
        shape = ModelShape(
            layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            heads=attention["heads"],
            kv_heads=attention["kv_heads"],
            head_size=attention["head_size"],
            vocab_size=config.vocab_size,
            max_context=self._max_context,
        )
        layer_parameters, outer_parameters = list(layer.weights), [*embedding.weights, *head.weights]
        quantised, quantisation = self._quantise(layer, head)
        for traced in layer, embedding, head:
            tune(traced.model, self._target)
        lower_attention(layer.model, self._target, shape)
        for name, graph in {
            "importance": importance_graph(self._dtype, capacity=shape.max_context, **attention),
            "top_k": top_k_graph(shape.heads),
            "merge": merge_graph(self._dtype, shape.max_context, shape.hidden_size),
        }.items():
            ir.save(graph, staging.path(f"{name}.onnx"))

        self._report("Embedding and head")
        own_names = {name: name for name in outer_parameters}
        self._write_graphs(staging, {"embedding": embedding, "head": head}, own_names, quantised)
        for index in range(shape.layers):
            self._report(f"Layer {index}")
            prefixes = self._skeleton.layer_prefix(0), self._skeleton.layer_prefix(index)
            own_names = {name: name.replace(*prefixes) for name in layer_parameters}
            self._write_graphs(staging, {layer_name(index): layer}, own_names, quantised)

        if self._build:
            build_engines(staging, self._engine_names, shape, self._build, self._report, self._bits)

        self._report("Checksums")
        return Manifest(
            format_version=FORMAT_VERSION,
            source=self._checkpoint.name,
            revision=self._checkpoint.revision,
            target=self._target,
            dtype=self._dtype,
            shape=shape,
            attention_scale=attention["scale"],
            engines=self._build,
            end_token_ids=end_token_ids,
            special_tokens=special_tokens,
            files=staging.files(),
            quantisation=quantisation,
        )

    def _shape_of(self, parameter: str) -> tuple[int, ...]:
        return tuple(self._skeleton.model.get_parameter(parameter).shape)

    def _quantise(self, *graphs: Traced) -> tuple[list[str], Quantisation | None]:
        """Returns the parameters to store as integers. The embedding is a look-up, and is left as it is."""
        if not self._bits:
            return [], None
        results = [quantise_products(traced, self._bits, self._target) for traced in graphs]
        quantised, kept = ([name for result in results for name in result[side]] for side in (0, 1))
        for name in kept:
            logger.warning(
                "%s stays in %s: only a linear layer's matrix with a multiple of %d columns is quantised, and it is %s",
                name.replace(self._skeleton.layer_prefix(0), self._skeleton.layer_prefix(0).replace(".0.", ".*.")),
                self._dtype,
                BLOCK,
                " x ".join(map(str, self._shape_of(name))),
            )
        return quantised, Quantisation(self._bits, kept)

    def _write_graphs(
        self, staging: Staging, graphs: Mapping[str, Traced], own_names: Mapping[str, str], quantised: list[str]
    ) -> None:
        """They share a weight file. `own_names` gives the parameter that takes the place of each traced one."""
        weights, stored_as = {}, {}
        for traced_name, name in own_names.items():
            bits = self._bits if traced_name in quantised else None
            # A quantised head no longer equals the embedding that it was tied to.
            stored_as[traced_name] = stored = name if bits else self._stored_names[name]
            weights[stored] = Weight(self._stored_names[name], self._shape_of(name), bits, self._target == "tensorrt")
        path = staging.path(weights_role(next(iter(graphs))))
        places = copy_weights(self._checkpoint, weights, getattr(torch, self._dtype), path)
        for graph, traced in graphs.items():
            for name, value in traced.weights.items():
                whole, _, part = name.rpartition(".")
                stored = stored_as.get(name) or f"{stored_as[whole]}.{part}"
                assert value.dtype is not None and value.shape is not None
                place = places[stored]
                value.const_value = ir.ExternalTensor(
                    path.name, place.start, len(place), value.dtype, shape=value.shape, name=stored
                )
                traced.model.graph.register_initializer(value)
            staging.path(f"{graph}.onnx").write_bytes(ir.to_proto(traced.model).SerializeToString())

    def _write_text_files(self, staging: Staging) -> dict[str, str]:
        """Returns the special tokens by name."""
        config = self._checkpoint.config
        # On one line, so that its checksum survives a change of line ends.
        staging.path("config.json").write_text(json.dumps(json.loads(config.to_json_string())), encoding="utf-8")
        tokenizer = self._checkpoint.tokenizer()
        if tokenizer is None:
            logger.warning("%s has no tokenizer, so the bundle takes and gives token ids only", self._checkpoint.name)
            return {}
        staging.path("tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
        template = tokenizer.chat_template
        if template := template.get("default") if isinstance(template, dict) else template:
            staging.path("chat_template.jinja").write_text(template, encoding="utf-8")
        return {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}

    def _report(self, description: str) -> None:
        if self._progress:
            self._progress(description, self._steps_done, self._steps)
        self._steps_done += 1
