"""The export, from a model's name to a published bundle."""

import json
import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from transformers import PreTrainedConfig

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_export.engines import build_engines, plan_build
from lazyllm_export.expert_functions import define_experts
from lazyllm_export.expert_nodes import expert_nodes
from lazyllm_export.fitting.fit import Fit
from lazyllm_export.lowering import accumulate_in_float32
from lazyllm_export.machine import (
    Needs,
    choose_dtype,
    choose_target,
    require_disk,
    require_export_memory,
    require_memory,
)
from lazyllm_export.model_graphs import ModelGraphs, refusing_failures
from lazyllm_export.precision import Precision, block_bits
from lazyllm_export.staging import Staging, check_destination, staged
from lazyllm_export.support import TEXT_ONLY, context_length
from lazyllm_export.threads import torch_threads
from lazyllm_export.tracing import Traced
from lazyllm_export.verification import Verification
from lazyllm_export.vision_encoder import Encoder
from lazyllm_export.weights import Weight, copy_weights
from lazyllm_runtime.backends.torch.encoder import WHOLE_CONFIG
from lazyllm_runtime.bundle.manifest import (
    DTYPES,
    ENCODER,
    FITTED,
    HEAD_ROWS,
    PALETTE_BITS,
    QUANTISED_BITS,
    TARGETS,
    Manifest,
    Quantisation,
    engine_names,
    format_version_for,
    layer_name,
    weights_role,
)
from lazyllm_runtime.bundle.palettes import expand, expanded_name
from lazyllm_runtime.errors import LazyLLMError, require_flag, require_number, require_path
from lazyllm_runtime.text.chat import single_template
from lazyllm_runtime.version import __version__

logger = logging.getLogger("lazyllm_export")

Progress = Callable[[str, int, int], None]
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def export(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    revision: str | None = None,
    target: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    max_context: int | None = None,
    force: bool = False,
    progress: Progress | None = None,
    threads: int | None = None,
    fit_text: str | None = None,
    fit_tokens: int | None = None,
    time_budget: float | None = None,
    text_only: bool = False,
) -> None:
    """Export a Hub id, a folder or an alias to the folder `out`.

    `progress` is called before each step with its description, the steps done and the steps in all.
    `fit_text`, `fit_tokens` and `time_budget`, in seconds, are for the precisions that are fitted to text.
    `text_only` takes the language model alone from a checkpoint that also takes images or sound.
    """
    model, out = require_path("model", model), require_path("out", out)
    if progress is not None and not callable(progress):
        raise LazyLLMError(f"progress must be a function, not {progress!r}")
    dtype = None if dtype is None else _DTYPE_ALIASES.get(str(dtype), str(dtype))
    if target not in (None, *TARGETS):
        raise LazyLLMError(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if dtype not in (None, *DTYPES):
        raise LazyLLMError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    target, reason = (target, "") if target else choose_target(quantize)
    if (target, dtype) == ("onnxruntime", "bfloat16"):
        raise LazyLLMError(
            "ONNX Runtime cannot run bfloat16; use --dtype float32 or float16, or --target tensorrt or torch"
        )
    if quantize is not None and str(quantize) not in QUANTISED_BITS | FITTED:
        raise LazyLLMError(f"quantize must be one of {', '.join(QUANTISED_BITS | FITTED)}, not {quantize!r}")
    if (fit_text, fit_tokens, time_budget) != (None, None, None) and quantize not in FITTED:
        raise LazyLLMError(f"a text to fit on, its length and a time budget are for quantize {', '.join(FITTED)} only")
    require_flag("text_only", text_only)
    if not isinstance(fit_text, str | None):
        raise LazyLLMError(f"fit_text must be the text itself, not {type(fit_text).__name__}")
    if time_budget is not None and require_number("time_budget", time_budget) <= 0:
        raise LazyLLMError(f"the time budget must be above 0 seconds, not {time_budget}")
    try:
        with torch_threads(threads):
            destination = Path(os.path.realpath(out))
            check_destination(destination, force)
            checkpoint = Checkpoint(model, revision and require_path("revision", revision), text_only)
            require_export_memory(checkpoint.model)
            dtype = dtype or choose_dtype(target, checkpoint.config.dtype)
            graphs = ModelGraphs(
                checkpoint.config, target, dtype, block_bits(quantize), context_length(checkpoint.config, max_context)
            )
            if quantize in FITTED and graphs.experts:
                raise LazyLLMError(f"{quantize} is not supported for a mixture of experts; use w8a8, int8 or int4")
            fit = Fit(checkpoint, graphs.shape, fit_text, fit_tokens, time_budget) if quantize in FITTED else None
            job = _Export(checkpoint, graphs, target, dtype, quantize, fit, progress)
            if reason:
                device = "CPU" if target == "onnxruntime" else "GPU"
                logger.info("exporting for %s on the %s, in %s, because %s", target, device, quantize or dtype, reason)
            job.require_room(destination, was_chosen=bool(reason))
            job.open_weights()
            with staged(destination, force) as staging:
                staging.publish(job.write(staging))
            if fit:
                fit.discard()
    except OSError as error:
        raise LazyLLMError(f"cannot export to {out}: {error}") from error


class _Export:
    def __init__(
        self,
        checkpoint: Checkpoint,
        graphs: ModelGraphs,
        target: str,
        dtype: str,
        quantize: str | None,
        fit: Fit | None,
        progress: Progress | None,
    ) -> None:
        self._checkpoint, self._dtype, self._quantize, self._progress = checkpoint, dtype, quantize, progress
        self._target, self._graphs = target, graphs
        self._precision = Precision(checkpoint, graphs, target, dtype, quantize, fit)
        self._build = plan_build(graphs.shape.max_context) if target == "tensorrt" else None
        self._encoder = _encoder_of(checkpoint, target, dtype) if checkpoint.has_vision else None
        self._engine_names = engine_names(graphs.shape.layers, checkpoint.has_vision) if self._build else []
        self._steps_done = 0
        self._steps = (
            2 * graphs.shape.layers + self._precision.steps + len(self._engine_names) + 2 + checkpoint.has_vision
        )
        self._expanded: list[Path] = []

    def require_room(self, out: Path, was_chosen: bool) -> None:
        model, checkpoint = self._graphs.skeleton.model, self._checkpoint
        of_encoder = sum(map(math.prod, self._encoder.shapes.values())) if self._encoder else 0
        require_export_memory(model, of_encoder)
        needs = Needs.of(model, self._graphs.shape, self._target, self._dtype, self._quantize, of_encoder)
        require_memory(needs, self._target, was_chosen)
        download = checkpoint.bytes_to_download(model.num_parameters() + of_encoder)
        require_disk({out: needs.bundle, checkpoint.folder: download})

    def open_weights(self) -> None:
        self._checkpoint.open_weights()
        used = self._precision.find_weights()
        if self._encoder:
            self._encoder.require_weights()
            used |= self._encoder.shapes.keys()
        self._checkpoint.warn_of_unused(used)

    def write(self, staging: Staging) -> Manifest:
        graphs, shape = self._graphs, self._graphs.shape
        end_token_ids = self._checkpoint.end_token_ids()
        special_tokens = _write_text_files(self._checkpoint, staging)
        attention = graphs.attention(self._precision.exact)
        for name, graph in graphs.selection_graphs(attention).items():
            ir.save(graph, staging.path(f"{name}.onnx"))
        quantisation = self._precision.prepare(self._report)
        if self._encoder:
            quantisation = self._write_encoder(staging, self._encoder, quantisation)
        self._report("Embedding and head")
        own_names = {name: name for graph in (graphs.embedding, graphs.head) for name in graph.parameters}
        outer = {"embedding": graphs.embedding, "head": self._for_target(self._precision.graph(graphs.head, own_names))}
        self._write_graphs(staging, outer, self._weights(own_names))
        for index in range(shape.layers):
            self._report(f"Layer {index}")
            layer, own_names = graphs.layer(index)
            layer = self._for_target(self._precision.graph(layer, own_names))
            self._write_graphs(staging, {layer_name(index): layer}, self._weights(own_names))

        with refusing_failures(self._checkpoint.config, "the check of its graphs"):
            rounded = self._precision.rounded
            layers = attention, graphs.recurrences
            Verification(self._checkpoint, staging, shape, *layers, self._dtype, rounded, self._report).run()
        if self._build:
            build_engines(staging, self._engine_names, shape, self._build, self._report, self._quantize)

        self._report("Checksums")
        for path in self._expanded:
            path.unlink()
        return Manifest(
            format_version=format_version_for(attention, graphs.experts, bool(graphs.recurrences)),
            source=self._checkpoint.name,
            revision=self._checkpoint.revision,
            target=self._target,
            dtype=self._dtype,
            shape=shape,
            attention_scale=attention[0].scale,
            engines=self._build,
            end_token_ids=end_token_ids,
            special_tokens=special_tokens,
            files=staging.files(),
            quantisation=quantisation,
            attention=attention,
            head_rows=HEAD_ROWS,
            release=__version__,
            generation_defaults=self._checkpoint.generation_defaults(),
            vision=self._encoder.vision if self._encoder else None,
            experts=graphs.experts,
            recurrences=graphs.recurrences,
        )

    def _write_encoder(
        self, staging: Staging, encoder: Encoder, quantisation: Quantisation | None
    ) -> Quantisation | None:
        """It only ever has many rows, so whatever the decoder is quantised to, W8A8 suits it best."""
        self._report("Vision encoder")
        if quantisation:
            quantisation = replace(quantisation, kept=[*quantisation.kept, *encoder.smooth()])
        _write_config(self._checkpoint.whole_config, staging.path(WHOLE_CONFIG))
        self._write_graphs(staging, {ENCODER: self._for_target(encoder.graph())}, encoder.weights())
        encoder.check(staging.path(f"{ENCODER}.onnx"))
        return quantisation

    def _for_target(self, traced: Traced) -> Traced:
        """Last, since its casts would hide the matrices from quantisation."""
        if expert_nodes(traced.model):
            traced = traced.copy()
            define_experts(traced.model, self._target)
        if (self._target, self._dtype) == ("tensorrt", "float16"):
            traced = traced.copy()
            accumulate_in_float32(traced.model.graph)
            NameFixPass()(traced.model)
        return traced

    def _weights(self, own_names: Mapping[str, str]) -> dict[str, tuple[str, Weight]]:
        """`own_names` gives the parameter that takes the place of each traced one."""
        return {traced_name: self._precision.weight(name) for traced_name, name in own_names.items()}

    def _write_graphs(
        self, staging: Staging, graphs: Mapping[str, Traced], by_traced_name: Mapping[str, tuple[str, Weight]]
    ) -> None:
        """They share a weight file. Each weight comes with the name to store it under."""
        weights = dict(by_traced_name.values())
        stored_as = {traced_name: name for traced_name, (name, _) in by_traced_name.items()}
        path = staging.path(role := weights_role(next(iter(graphs))))
        places = copy_weights(self._checkpoint, weights, getattr(torch, self._dtype), path)
        if self._quantize in PALETTE_BITS:  # As the runtime will, so that what is checked is what runs.
            content, path = path.read_bytes(), path.with_name(expanded_name(role))
            places = expand(content, path)
            self._expanded.append(path)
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

    def _report(self, description: str) -> None:
        if self._progress:
            self._progress(description, self._steps_done, self._steps)
        self._steps_done += 1


def _encoder_of(checkpoint: Checkpoint, target: str, dtype: str) -> Encoder:
    try:
        return Encoder(checkpoint, target, dtype)
    except LazyLLMError as error:
        raise LazyLLMError(f"{error}. {TEXT_ONLY}") from error


def _write_config(config: PreTrainedConfig, path: Path) -> None:
    """On one line, so that its checksum survives a change of line ends."""
    path.write_text(json.dumps(json.loads(config.to_json_string())), encoding="utf-8")


def _write_text_files(checkpoint: Checkpoint, staging: Staging) -> dict[str, str]:
    """Returns the special tokens by name."""
    config = checkpoint.config
    _write_config(config, staging.path("config.json"))
    tokenizer = checkpoint.tokenizer()
    if tokenizer is None:
        logger.warning("%s has no tokenizer, so the bundle takes and gives token ids only", checkpoint.name)
        return {}
    if (count := max(tokenizer.get_vocab().values()) + 1) > config.vocab_size:
        logger.warning(
            "the tokenizer has %d tokens and the embedding only %d, so a prompt with one of the others will be refused",
            *(count, config.vocab_size),
        )
    staging.path("tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str(), encoding="utf-8")
    if template := single_template(tokenizer.chat_template):
        staging.path("chat_template.jinja").write_text(template, encoding="utf-8")
    return {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
