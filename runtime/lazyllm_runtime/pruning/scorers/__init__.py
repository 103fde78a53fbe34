"""The kinds of scorer. Each module here is one: it is named after the kind, and defines one TokenScorer."""

import pkgutil
from functools import cache
from importlib import import_module

from lazyllm_runtime.pruning.scorer import TokenScorer


@cache
def scorer_kinds() -> dict[str, type[TokenScorer]]:
    return {
        module.name: value
        for module in pkgutil.iter_modules(__path__)
        for value in vars(import_module(f"{__name__}.{module.name}")).values()
        if isinstance(value, type) and issubclass(value, TokenScorer) and value is not TokenScorer
    }
