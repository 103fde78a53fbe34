"""Merge a PEFT LoRA adapter into a checkpoint's tensors, as their rows are read."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from lazyllm_export.shards import ComputedTensor, StoredTensor, by_unwrapped_name, require_floats, stored_tensors
from lazyllm_runtime.backends.torch.weightless_model import stored_names, weightless_model
from lazyllm_runtime.errors import LazyLLMError, require_number
from lazyllm_runtime.files import read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"

_UNDERSTOOD = {
    *("peft_type", "base_model_name_or_path", "revision", "modules_to_save", "init_lora_weights"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    # The adapter's own tensors show these.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    # These matter only in training, or with a setting that is refused.
    *("task_type", "peft_version", "auto_mapping", "inference_mode", "lora_dropout", "runtime_config"),
    *("megatron_core", "qalora_group_size", "eva_config", "lora_dtype"),
}
_DESCRIPTIVE = re.compile(
    r"^(_|unsloth|axolotl|llama_?factory|wandb|mlflow|loraplus)|(^|_)("
    r"train(ing|ed|er)|datasets?|epochs?|steps|lr|learning_rate|optimi[sz]er|batch_size|checkpointing|max_seq_length|"
    r"version|created|date|timestamp|authors?|licen[cs]e|description|notes?|comments?|tags|metadata|run_name"
    r")(_|$)"
)
"""Keys that other tools add to say how it was made. Any other may be a later PEFT's, and change the result."""
_PLAIN_STARTS = True, False, None, "gaussian", "eva", "orthogonal"
"""The others, such as PiSSA, also change the base weights."""
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?(?P<side>[AB])(\.default)?(\.weight)?")
"""A raw state_dict still has the adapter's name in its keys."""
_PREFIX = "base_model.model."


def _merged_rows(
    base: StoredTensor, factors: Mapping[str, StoredTensor], scale: float, transposed: bool, start: int, stop: int
) -> torch.Tensor:
    """Of base + scale x up @ down, or the transpose of that."""
    down, up = (factors[side].whole().float() for side in "AB")
    left, right = (down.T, up.T) if transposed else (up, down)
    return torch.addmm(base.rows(start, stop).float(), left[start:stop], right, alpha=scale)


class Adapter:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._name = folder, f"the adapter in {name}"
        self.settings = settings = read_json(folder / ADAPTER_CONFIG, f"{ADAPTER_CONFIG} of {name}")
        if not isinstance(settings, dict):
            raise LazyLLMError(f"{ADAPTER_CONFIG} of {name} must hold an object")
        if (kind := settings.get("peft_type")) != "LORA":
            raise self._refusal(f"is of the kind {kind}")
        for setting, value in settings.items():
            if setting == "init_lora_weights" and value not in _PLAIN_STARTS:
                raise self._refusal(f"sets {setting} to {value!r}")
            if value and setting not in _UNDERSTOOD and not _DESCRIPTIVE.search(setting):
                advice = f". If {setting} only describes its training, remove it from {ADAPTER_CONFIG}"
                raise self._refusal(f"sets {setting} to {value!r}", advice)
        self.tensors: dict[str, StoredTensor] = {}
        """By the names that PEFT gives them."""
        self._factors: dict[str, dict[str, StoredTensor]] = {}
        """By parameter, then side."""
        self._replacements: dict[str, StoredTensor] = {}
        self._model: Any
        self._unties = False

    def open(self, config: PreTrainedConfig) -> None:
        """It changes `config`, where the adapter adds tokens or parts the head from the embedding."""
        path = next((self.folder / name for name in ADAPTER_WEIGHT_FILES if (self.folder / name).is_file()), None)
        if path is None:
            raise LazyLLMError(f"{self._name} has no {' or '.join(ADAPTER_WEIGHT_FILES)}")
        self.tensors = by_unwrapped_name(stored_tensors(path))
        for stored, tensor in self.tensors.items():
            name = stored.removeprefix(_PREFIX)
            if factor := _FACTOR.fullmatch(name):
                self._factors.setdefault(f"{factor['module']}.weight", {})[factor["side"]] = tensor
            elif ".original_module." not in name:  # A raw state_dict has it beside its trained copy.
                self._replacements[name.replace(".base_layer.", ".").replace(".modules_to_save.default.", ".")] = tensor
        self._model = weightless_model(config, torch.float32, "eager")
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        if not (changed := [*self._factors, *self._replacements]):
            raise LazyLLMError(f"{self._name} holds no tensors")
        if unknown := [name for name in changed if name not in parameters]:
            prefixes = [unknown[0].removesuffix(name) for name in parameters if unknown[0].endswith(f".{name}")]
            advice = f"save it without the prefix {prefixes[0]!r}" if prefixes else "is it for another one?"
            raise LazyLLMError(f"{self._name} changes {unknown[0]}, which this model lacks; {advice}")
        for name in changed:
            for twin in (other for other in parameters if other != name and parameters[other] is parameters[name]):
                config.tie_word_embeddings, self._unties = False, True
                if name in self._replacements and not self._is_a_copy(name):
                    self._replacements.setdefault(twin, self._replacements[name])
            if name in self._replacements and parameters[name] is self._model.get_input_embeddings().weight:
                config.vocab_size = self._replacements[name].shape[0]

    def require_floats(self, tensors: Mapping[str, StoredTensor]) -> None:
        """A quantised base whose config.json does not say so would seem to have the wrong shapes."""
        for name in self._factors:
            if name in tensors:
                require_floats(name, tensors[name])

    def applied_to(self, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        result, names = dict(tensors), stored_names(self._model, tensors)
        for name, stored in names.items():
            tensor = self._replacements.get(name) or tensors.get(stored)
            if tensor and (self._unties or name in self._factors or name in self._replacements):
                if stored not in names:
                    result.pop(stored, None)  # An older name.
                result[name] = self._merged(name, tensor) if name in self._factors else tensor
        return result

    def _merged(self, name: str, tensor: StoredTensor) -> StoredTensor:
        module, factors = name.removesuffix(".weight"), self._factors[name]
        transposed = isinstance(self._model.get_submodule(module), nn.Embedding | Conv1D)
        outputs, inputs = tensor.shape[:: -1 if transposed else 1] if len(tensor.shape) == 2 else (0, 0)
        rank = int(self._setting_for(module, "r", "rank_pattern"))
        shapes = {side: each.shape for side, each in factors.items()}
        if shapes != {"A": (rank, inputs), "B": (outputs, rank)}:
            raise LazyLLMError(
                f"{self._name} has the shapes {shapes} for {module}, which do not fit a rank of {rank} and a matrix "
                f"of {[*tensor.shape]}; is it for another base model?"
            )
        alpha = self._setting_for(module, "lora_alpha", "alpha_pattern")
        scale = alpha / (rank**0.5 if self.settings.get("use_rslora") else rank)
        rows = partial(_merged_rows, tensor, factors, scale, transposed)
        dtype = tensor.dtype if isinstance(tensor.dtype, str) else torch.float32
        return ComputedTensor(tensor.path, tensor.name, tensor.shape, dtype, rows)

    def _setting_for(self, module: str, setting: str, exceptions: str) -> float:
        patterns = (self.settings.get(exceptions) or {}).items()
        own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return require_number(f"{setting} of {self._name}", next(own, self.settings.get(setting, 8)))

    def _is_a_copy(self, name: str) -> bool:
        """PEFT trains a copy of such a module, which is tied to nothing."""
        return name.rpartition(".")[0].endswith(tuple(self.settings.get("modules_to_save") or ()))

    def _refusal(self, cause: str, advice: str = "") -> LazyLLMError:
        return LazyLLMError(
            f"{self._name} {cause}, and only plain LoRA is merged; "
            f"merge it with PEFT's merge_and_unload(), save the result in a new folder, and export that{advice}"
        )
