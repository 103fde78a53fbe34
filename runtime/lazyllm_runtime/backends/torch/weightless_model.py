"""Build a checkpoint's own transformers model with no weights, and find its parts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key


def weightless_model(config: PreTrainedConfig, dtype: torch.dtype, attention: str) -> Any:
    """All that a checkpoint stores is a parameter, whose zeros take no memory. Other buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        own_config = type(config).from_dict(config.to_dict())  # transformers writes its choices into it.
        loader: Any = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
        model = loader.from_config(own_config, attn_implementation=attention, dtype=dtype).eval()
    stored = model.state_dict(keep_vars=True)
    zeros = {tensor: _zeros_like(tensor, dtype) for tensor in stored.values() if tensor.is_floating_point()}
    for name, tensor in stored.items():
        if tensor in zeros:
            set_parameter(model, name, zeros[tensor])
    return model


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    return next(
        (name, module)
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == model.config.num_hidden_layers
    )


def stored_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """The name that each parameter is stored under, which may be an older one, or that of one that it is tied to."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    found = {rename_source_key(name, renamings, [], model.base_model_prefix, parameters)[0]: name for name in stored}
    tied = {parameter: found[name] for name, parameter in parameters.items() if name in found}
    return {name: found.get(name) or tied.get(parameter, name) for name, parameter in parameters.items()}


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.zeros((), dtype=dtype).expand(tensor.shape), requires_grad=False)
