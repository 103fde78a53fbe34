"""Compare a bundle with transformers, stage by stage, and find the first that diverges."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from polygraphy.comparator import Comparator, IterationResult, RunResults, SimpleCompareFunc
from polygraphy.json import save_json
from polygraphy.logger import G_LOGGER

from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime.backends.base import working_rows
from lazyllm_runtime.backends.choice import choose_backend, open_backend
from lazyllm_runtime.backends.onnxruntime.sessions import read_graph
from lazyllm_runtime.backends.onnxruntime.stored_recurrence import STARTS, STATE
from lazyllm_runtime.backends.torch.skeleton import Skeleton
from lazyllm_runtime.backends.torch.weightless_model import model_with_weights, stored_names
from lazyllm_runtime.bundle import Bundle, w8a8
from lazyllm_runtime.bundle.manifest import DTYPES, FITTED, W8A8, layer_name, weights_role
from lazyllm_runtime.bundle.quantisation import BLOCK, CODES
from lazyllm_runtime.bundle.weights import stored_config, stored_tensors, stored_weights
from lazyllm_runtime.errors import LazyLLMError, explaining_memory_errors, require_integer
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import PolicyLike, example_policy, resolve_policy
from lazyllm_runtime.text.prompts import PromptEncoder
from lazyllm_tools.diff_runners import BundleRunner, Floats, Selection, TransformersRunner, stage_names
from lazyllm_tools.source_model import source_checkpoint, source_model
from lazyllm_tools.tolerances import TOLERANCES, Tolerance

MAX_PROMPT_TOKENS = 2048
"""The reference builds whole attention matrices."""
_STEPS = 8
_DEFAULT_PROMPT = (
    "The ferry to the north island leaves at nine, unless the wind is above force six. Tickets cost 14 crowns, "
    "and bicycles travel free. The bakery by the pier opens at six and sells out of rye bread by noon. "
    "The library is shut on Mondays; its key is kept by the harbour master, who lives in the blue house. "
    "In winter the last bus meets the evening boat. Question: who keeps the key to the library? Answer:"
)
_INT8_ACTIVATIONS = Tolerance(8e-2, 3e-1, 2e-1)
"""The reference rounds its inputs as the integer kernels do, but a value near a half may go the other way."""
_ROUNDING = {W8A8: 0.15, "int8": 0.02, "int4": 0.2} | dict.fromkeys(FITTED, 0.9)
"""The most that quantising moves a matrix, as a share of its norm. Fitting moves it freely where the input is quiet."""


@dataclass(frozen=True)
class Finding:
    stage: str
    description: str


@dataclass
class Report:
    reference: str
    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    """Run, then stage."""
    near_ties: list[Finding] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    """In the order of the model's stages."""


class _InspectedBundle(Bundle):
    """Opens in spite of altered weights, so that their effect can be measured."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.altered: set[str] = set()

    def _on_wrong_checksum(self, role: str) -> None:
        if not role.endswith(".safetensors"):
            super()._on_wrong_checksum(role)
        self.altered.add(role)


class Diff:
    def __init__(
        self, folder: Path, model: str | None, backend: str | None, device: str | None, threads: int | None = None
    ) -> None:
        self._bundle = bundle = _InspectedBundle(folder)
        self._shape, self._tolerance = bundle.manifest.shape, TOLERANCES[bundle.manifest.dtype]
        backend, device = choose_backend(bundle.manifest, backend, device)
        on_onnxruntime = bundle.manifest.target != "tensorrt" and backend != "torch"
        rounds_in_its_graphs = bundle.manifest.runs_as == W8A8 and backend != "torch"
        self._integer_kernels = rounds_in_its_graphs or (on_onnxruntime and bundle.manifest.quantisation is not None)
        if self._integer_kernels:
            self._tolerance = _INT8_ACTIVATIONS
        self._steps = min(_STEPS, self._shape.max_context // 2 + 1)
        self._stages = [*stage_names(self._shape.layers), "head", "whole model"]
        self._model_name = model
        with explaining_memory_errors(self._shape.max_context):
            self._runner = BundleRunner(
                open_backend(bundle, backend, device, threads, as_stored=True), bundle, self._steps
            )
        if threads:
            torch.set_num_threads(threads)

    def compare(self, prompt: str | None, policy: PolicyLike | None) -> Report:
        prompt_ids, manifest = self._encode(prompt), self._bundle.manifest
        pruned = resolve_policy(example_policy(manifest) if policy is None else policy, manifest)
        if pruned.critiprefill:
            raise LazyLLMError("lazyllm-diff does not check critiprefill; give a policy without it")
        pruned = replace(pruned, min_prompt_tokens=0, min_keep=0)  # Or a short prompt would test no pruning.
        model, report = self._load_reference()
        if self._integer_kernels:
            _round_inputs(model, self._bundle)
        reference = TransformersRunner(model, self._runner, self._tolerance)
        for run, self._runner.policy in {"dense": Policy(), "pruned": pruned}.items():
            with G_LOGGER.verbosity(G_LOGGER.CRITICAL), explaining_memory_errors(self._shape.max_context):
                results = Comparator.run([self._runner, reference], data_loader=[{"prompt": np.array(prompt_ids)}])
                self._judge_outputs(run, results, report)
            report.near_ties += (_router_tie(run, *each) for each in reference.router_ties.items() if each[1])
            for selection in self._runner.recording.selections:
                self._judge_selection(selection, reference.attention[selection.layer][selection.newest], report)
        for role in self._bundle.altered:
            stage = "head" if role == weights_role("head") else role.partition(".")[0]
            report.faults.append(Finding(stage, f"{self._bundle.path(role).name} does not match its checksum"))
        report.faults.sort(key=lambda fault: self._stages.index(fault.stage))
        return report

    def save_inputs(self, prompt: str | None, layer: int, path: Path) -> None:
        """One layer's inputs in a dense prefill, for `polygraphy run --load-inputs`."""
        shape, manifest = self._shape, self._bundle.manifest
        require_integer("layer", layer, 0, shape.layers - 1)
        prompt_ids = self._encode(prompt)
        self._runner.policy = Policy()
        with self._runner:
            self._runner.infer({"prompt": np.array(prompt_ids)})
        rows, dtype = np.arange(len(prompt_ids)), DTYPES[manifest.dtype]
        states = np.zeros(
            (working_rows(manifest.engines.chunk_rows if manifest.engines else len(rows)), shape.hidden_size), dtype
        )
        states[rows] = self._runner.recording.outputs(layer)[1][rows]
        _, kv_heads, head_size = manifest.heads_of(layer)
        cache = np.zeros((1, kv_heads, shape.max_context, head_size), dtype)
        inputs = {"states": states, "rows": rows, "first_slot": np.array([0]), "key_cache": cache, "value_cache": cache}
        inputs |= dict.fromkeys(("positions", "key_positions"), rows.astype(np.float32))
        inputs |= {"masked": np.array([False]), "mask_switch": np.zeros(1, np.int64)}  # The second, in old bundles.
        if kind := manifest.recurrence_of(layer):
            inputs |= {STARTS: np.array([0, len(rows)], np.int32), STATE: np.zeros((1, kind.state_size), np.float32)}
        inputs = {value.name: inputs[value.name] for value in read_graph(self._bundle, layer_name(layer)).graph.input}
        try:
            with path.open("x") as file, G_LOGGER.verbosity(G_LOGGER.CRITICAL):
                save_json([inputs], file)
        except OSError as error:
            raise LazyLLMError(f"cannot write {path}: {error.strerror}") from None

    def _encode(self, prompt: str | None) -> list[int]:
        encoder = PromptEncoder(self._bundle)
        limit = min(MAX_PROMPT_TOKENS, self._shape.max_context - self._steps + 1)
        if prompt is None:
            if encoder.tokenizer:
                return list(encoder.tokenizer.encode(_DEFAULT_PROMPT).ids[:limit])
            return list(np.random.default_rng(0).integers(self._shape.vocab_size, size=min(96, limit)).tolist())
        prompt_ids = encoder.encode(prompt)
        if len(prompt_ids) > limit:
            raise LazyLLMError(f"the prompt has {len(prompt_ids)} tokens, and a comparison takes at most {limit}")
        return prompt_ids

    def _load_reference(self) -> tuple[Any, Report]:
        manifest = self._bundle.manifest
        if self._model_name is None and manifest.revision is None:
            return self._with_own_weights(), Report(
                "transformers with the bundle's own weights, which are checked by checksum only; "
                f"give --model to compare with the folder {manifest.source}"
            )
        checkpoint = source_checkpoint(manifest, self._model_name)
        if manifest.quantisation:
            report = Report(
                f"transformers with the bundle's {manifest.precision} weights, checked against {checkpoint.name}"
            )
            model = self._with_own_weights()
            report.faults += self._weight_faults(model, checkpoint)
            return model, report
        return source_model(checkpoint), Report(
            f"{'PEFT' if checkpoint.adapter and not checkpoint.widening else 'transformers'} with {checkpoint.name}"
        )

    def _with_own_weights(self) -> Any:
        self._bundle.verify_files(".safetensors")
        config, dtype = stored_config(self._bundle), getattr(torch, self._bundle.manifest.dtype)
        return model_with_weights(config, dtype, dict(stored_weights(self._bundle)))

    def _weight_faults(self, model: Any, checkpoint: Checkpoint) -> Iterator[Finding]:
        """Weights that are further from the checkpoint's than rounding explains."""
        limit, skeleton = _ROUNDING[self._bundle.manifest.precision], Skeleton(checkpoint.config, torch.float32)
        names = stored_names(skeleton.model, checkpoint.tensors)
        for layer in None, *range(self._shape.layers):
            for name, parameter in skeleton.parameters(layer).items():
                checkpoint.require_tensor(names[name], tuple(parameter.shape))
                original = torch.cat(list(checkpoint.read_blocks(names[name]))).float()
                error = float((model.get_parameter(name).data - original).norm() / original.norm().clamp(1e-30))
                if not error <= limit:
                    stage = "head" if layer is None else layer_name(layer)
                    yield Finding(
                        stage, f"{name} is {error:.0%} off the checkpoint's, and rounding explains {limit:.0%}"
                    )

    def _judge_outputs(self, run: str, results: RunResults, report: Report) -> None:
        (actual,), (expected,) = results.values()
        # A row at a time: a model's first token can be a thousand times the size of the rest, and would hide them.
        scales = {stage: np.abs(expected[stage]).max(1, keepdims=True).clip(1e-6) for stage in self._stages}
        scaled = RunResults()
        for name, (outputs,) in results.items():
            scaled.append((name, [IterationResult({stage: outputs[stage] / scales[stage] for stage in self._stages})]))
        limits = dict.fromkeys(self._stages, self._tolerance.stage) | {"whole model": self._tolerance.whole_model}
        compare = SimpleCompareFunc(atol=limits, rtol=0.0, check_error_stat="elemwise")
        (accuracy,) = Comparator.compare_accuracy(scaled, compare_func=compare)
        ((comparisons,),) = accuracy.values()
        report.errors[run] = {stage: float(comparisons[stage].max_absdiff) for stage in self._stages}
        for stage, error in report.errors[run].items():
            if not comparisons[stage] or not np.isfinite(actual[stage]).all():
                report.faults.append(
                    Finding(stage, f"{run} error {error:.1e}, above the tolerance of {limits[stage]:g}")
                )

    def _judge_selection(self, selection: Selection, scores: Floats, report: Report) -> None:
        """The bundle is right if nothing that it dropped scores above anything that it kept."""
        kept, dropped = selection.chosen, np.setdiff1d(selection.candidates, selection.chosen)
        worst_kept, best_dropped = kept[scores[kept].argmin()], dropped[scores[dropped].argmax()]
        if scores[best_dropped] > scores[worst_kept]:
            gap = 1 - scores[worst_kept] / scores[best_dropped]
            finding = Finding(
                layer_name(selection.layer),
                f"for token {selection.newest} the cut kept token {worst_kept} and dropped token {best_dropped}, "
                f"which transformers scores {gap:.2%} higher",
            )
            (report.near_ties if gap <= self._tolerance.tie else report.faults).append(finding)


def _router_tie(run: str, layer: int, gaps: dict[int, float]) -> Finding:
    token = max(gaps, key=gaps.__getitem__)
    return Finding(
        layer_name(layer),
        f"in the {run} run, the router gave token {token} an expert that transformers scores {gaps[token]:.2%} lower"
        + f", and {len(gaps) - 1} more tokens a closer one" * (len(gaps) > 1),
    )


def _round_inputs(model: Any, bundle: Bundle) -> None:
    """To eight bits, as the bundle does. Beside an outlier, that moves a real model's states by a fifth."""

    def in_blocks(_: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        blocks = torch.unflatten(inputs[0], -1, (-1, BLOCK))
        step = blocks.abs().amax(-1, keepdim=True).clamp(1e-30) / 127
        return ((blocks / step).round() * step).flatten(-2)

    def by_token(smoothing: torch.Tensor, _: Any, inputs: tuple[torch.Tensor]) -> torch.Tensor:
        return w8a8.rounded_input(inputs[0], smoothing)

    for role in filter(lambda role: role.endswith(".safetensors"), bundle.manifest.files):
        stored = stored_tensors(bundle, role)
        for module in (name.removesuffix(f".weight.{CODES}") for name in stored if name.endswith(f".weight.{CODES}")):
            hook: Any = in_blocks
            if bundle.manifest.runs_as == W8A8:
                hook = partial(by_token, stored[f"{module}.weight.{w8a8.SMOOTHING}"].clone())
            model.get_submodule(module).register_forward_pre_hook(hook)
