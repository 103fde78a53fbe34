"""The checkpoint's unchanged model, in float32 with eager attention. Each module has its weights only while it runs."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from lazyllm_runtime.backends.torch.weightless_model import find_layers, set_parameter, weightless_model

# Its advice to install faster kernels would read as if the bundle were slow without them.
_KERNELS_LOGGER = logging.getLogger("transformers.integrations.hub_kernels")


def _is_not_advice(record: logging.LogRecord) -> bool:
    return "falling back to its reference" not in str(record.msg)


def streamed_model(config: PreTrainedConfig, weight: Callable[[str], Tensor]) -> Any:
    """`weight` gives a parameter by name."""
    _KERNELS_LOGGER.addFilter(_is_not_advice)
    model = weightless_model(config, torch.float32, "eager")
    layers_name, layers = find_layers(model)
    for name, module in model.named_modules():
        if module in layers or not name.startswith(f"{layers_name}."):
            load_while_running(module, name, weight, recurse=module in layers)
    return model


def load_while_running(module: nn.Module, prefix: str, weight: Callable[[str], Tensor], recurse: bool) -> None:
    empty = dict(module.named_parameters(recurse=recurse, remove_duplicate=False))

    def load(*_: Any) -> None:
        for name in empty:
            set_parameter(module, name, nn.Parameter(weight(f"{prefix}.{name}".lstrip(".")), False))

    def unload(*_: Any) -> None:
        for name, parameter in empty.items():
            set_parameter(module, name, parameter)

    module.register_forward_pre_hook(load)
    module.register_forward_hook(unload)
