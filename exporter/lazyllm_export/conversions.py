"""Make the tensors that transformers makes as it loads, such as one stack from a tensor for each expert.

Its own conversions run, as the rows are read.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    Transpose,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from lazyllm_export.shards import ComputedTensor, StoredTensor, require_floats
from lazyllm_runtime.errors import LazyLLMError

_LAST_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)(?!.*\.\d+\.)")
"""An expert's, in `layers.0.experts.7.w1.weight`."""


def converted_tensors(
    model: Any, tensors: Mapping[str, StoredTensor], owner: str, prefixes: tuple[str, ...] = ("",)
) -> dict[str, StoredTensor]:
    """Those that are made have their parameters' names, which start with one of `prefixes`. The rest are as given."""
    transforms, parameters = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    result, conversions = dict(tensors), dict[str, _Conversion]()
    for name in sorted(tensors, key=dot_natural_key) if converters else ():
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, parameters)
        if pattern is not None and target in parameters and target.startswith(prefixes):
            conversion = conversions.setdefault(target, _Conversion(model, target, by_pattern[pattern]))
            conversion.sources.setdefault(pattern, {})[name] = result.pop(name)
    for conversion in conversions.values():
        conversion.require_sources(owner)
        result |= conversion.results()
    return result


@dataclass
class _Conversion:
    model: Any
    target: str
    converter: Any
    sources: dict[str, dict[str, StoredTensor]] = field(default_factory=dict)
    """By the converter's pattern, then by name."""

    def require_sources(self, owner: str) -> None:
        """transformers would stack whatever it finds."""
        for pattern in self.converter.source_patterns:
            if not (found := self.sources.get(pattern)):
                raise LazyLLMError(f"{owner} lacks the tensor {self._name_for(pattern)}")
            usual = Counter(tensor.shape for tensor in found.values()).most_common(1)[0][0]
            for name, tensor in found.items():
                require_floats(name, tensor)
                if self._stacks and tensor.shape != usual:
                    raise LazyLLMError(f"{name} has the shape {[*tensor.shape]}, and the other experts' {[*usual]}")
            for expert in range(len(self.model.get_parameter(self.target)) if self._stacks else 0):
                if (name := _LAST_NUMBER.sub(str(expert), next(iter(found)))) not in found:
                    raise LazyLLMError(f"{owner} lacks the tensor {name}")

    def results(self) -> dict[str, StoredTensor]:
        first = next(tensor for found in self.sources.values() for tensor in found.values())
        described = self._run(
            lambda found: [torch.empty(each.shape, dtype=each.dtype, device="meta") for each in found]
        )
        return {
            name: ComputedTensor(first.path, name, tuple(tensor.shape), tensor.dtype, partial(self._rows, name))
            for name, tensor in described.items()
        }

    @property
    def _stacks(self) -> bool:
        first = self.converter.operations[0]
        return isinstance(first, MergeModulelist) and first.dim == 0

    def _name_for(self, pattern: str) -> str:
        """From that of a source that is there."""
        other, found = next(iter(self.sources.items()))
        old, new = (re.sub(r"[\\$^]", "", each.rpartition("*")[2]) for each in (other, pattern))
        return next(iter(found)).replace(old, new)

    def _rows(self, name: str, start: int, stop: int) -> Tensor:
        """Only the experts in question are read, if nothing that follows moves them."""
        if self._stacks and all(map(_keeps_rows, self.converter.operations[1:])):
            return self._run(lambda found: [each.whole() for each in found[start:stop]])[name]
        return self._run(lambda found: [each.whole() for each in found])[name][start:stop]

    def _run(self, read: Callable[[list[Any]], list[Tensor]]) -> dict[str, Tensor]:
        converter = deepcopy(self.converter)
        for pattern, found in self.sources.items():
            converter.collected_tensors[pattern] = read(list(found.values()))
        results = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}


def _keeps_rows(operation: object) -> bool:
    if isinstance(operation, Transpose):
        return not operation.check_dims and 0 not in (operation.dim0, operation.dim1)
    return isinstance(operation, Concatenate) and operation.dim != 0
