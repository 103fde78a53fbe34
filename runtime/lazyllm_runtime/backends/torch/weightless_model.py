"""Build a checkpoint's own transformers model with no weights, and find its parts."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from lazyllm_runtime.backends.torch.headed_decoder import HeadedDecoder
from lazyllm_runtime.errors import LazyLLMError

_LARGE_TENSOR = 2**26


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A module allocates a parameter before it registers it, and a stack of experts can be larger than memory."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (torch.empty, torch.zeros):
            described = func(*args, **(kwargs or {}) | {"device": "meta"})
            if described.numel() >= _LARGE_TENSOR:
                return described
        return func(*args, **kwargs or {})


def weightless_model(config: PreTrainedConfig, dtype: torch.dtype, attention: str) -> Any:
    """All that a checkpoint stores is a parameter, whose zeros take no memory. Other buffers are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    build: Any = AutoModelForCausalLM.from_config if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else HeadedDecoder
    if config.get_text_config() is not config:
        build = AutoModelForMultimodalLM.from_config
    with nn.modules.module.register_module_parameter_registration_hook(to_meta), _LargeTensorsOnMeta():
        own_config = type(config).from_dict(config.to_dict())  # transformers writes its choices into it.
        model = build(own_config, attn_implementation=attention, experts_implementation="eager", dtype=dtype).eval()
    stored = model.state_dict(keep_vars=True)
    zeros = {tensor: _zeros_like(tensor, dtype) for tensor in stored.values() if tensor.is_floating_point()}
    for name, tensor in stored.items():
        if tensor in zeros:
            set_parameter(model, name, zeros[tensor])
    return model


def model_with_weights(config: PreTrainedConfig, dtype: torch.dtype, weights: Mapping[str, Tensor]) -> Any:
    """With eager attention. `weights` has them by their stored names."""
    model = weightless_model(config, dtype, "eager")
    parameters = {name: nn.Parameter(tensor.to(dtype), False) for name, tensor in weights.items()}
    for name, stored in stored_names(model, weights).items():
        set_parameter(model, name, parameters[stored])
    return model


def has_experts(module: nn.Module) -> bool:
    """Whether it is itself a stack of them, behind transformers' ExpertsInterface."""
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")


def set_experts_implementation(model: nn.Module, name: str) -> None:
    """The model's own method passes over those whose experts are defined in another file."""
    for module in filter(has_experts, model.modules()):
        vars(module)["config"]._experts_implementation_internal = name


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, parameter)


def find_layers(model: Any) -> tuple[str, nn.ModuleList]:
    count = model.config.num_hidden_layers
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return name, module
    raise LazyLLMError(f"the model type {model.config.model_type!r} is not supported: it is not one stack of layers")


def stored_names(model: Any, stored: Collection[str]) -> dict[str, str]:
    """The name that each parameter is stored under, which may be an older one, or that of one that it is tied to."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
    found = {rename_source_key(name, renamings, [], model.base_model_prefix, parameters)[0]: name for name in stored}
    found |= {name: name for name in parameters.keys() & set(stored) - found.keys()}
    tied = {parameter: found[name] for name, parameter in parameters.items() if name in found}
    return {name: found.get(name) or tied.get(parameter, name) for name, parameter in parameters.items()}


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(torch.zeros((), dtype=dtype).expand(tensor.shape), requires_grad=False)
