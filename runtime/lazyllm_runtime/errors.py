"""The one error type, and the checks that raise it."""

import os
import re
import reprlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, cast


class LazyLLMError(Exception):
    """Something the user can put right. The message names the cause."""


class OptionError(LazyLLMError):
    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option
        """The name of the one at fault."""


class RequestCancelledError(LazyLLMError):
    """The request's `cancel` event was set, or its LLM was closed."""


class PromptTooLongError(LazyLLMError):
    """For the context, or for the KV pool."""


@contextmanager
def blaming(option: str) -> Iterator[None]:
    try:
        yield
    except (OptionError, RequestCancelledError, PromptTooLongError):
        raise
    except LazyLLMError as error:
        raise OptionError(str(error), option) from None


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Wraps the imports that the base install lacks."""
    try:
        yield
    except ImportError as error:
        raise LazyLLMError(
            f"{error}; this needs the '{extra}' extra: run pip install \".[{extra}]\" in a checkout of lazyllm-trt"
        ) from None


@contextmanager
def explaining_memory_errors(max_context: int) -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise memory_error(error, max_context) from None


def memory_error(cause: MemoryError, max_context: int) -> LazyLLMError:
    return LazyLLMError(
        f"not enough memory for this model with a context of {max_context} tokens ({cause}); "
        "free some, lower kv_cache_mb, or export it with a smaller --max-context or a narrower --dtype"
    )


def not_finite_error(dtype: str) -> LazyLLMError:
    advice = "export it with --dtype float32 or bfloat16" if dtype == "float16" else "check its checkpoint"
    return LazyLLMError(f"the model's logits are not finite in {dtype}; {advice}")


def require_path(name: str, value: object) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    # ONNX Runtime and TensorRT take only UTF-8 names; Python keeps other bytes as surrogates.
    if not isinstance(text, str) or not text or re.search("[\0\ud800-\udfff]", text):
        raise LazyLLMError(f"{name} must be a path or name in UTF-8, not {reprlib.repr(value)}")
    return text


def require_integer(name: str, value: object, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise LazyLLMError(f"{name} must be a whole number of at least {minimum}, not {reprlib.repr(value)}")
    if maximum is not None and int(value) > maximum:
        raise LazyLLMError(f"{name} must be at most {maximum}, not {reprlib.repr(value)}")
    return int(value)


def require_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(cast(float, value)) <= sys.float_info.max:
        raise LazyLLMError(f"{name} must be a finite number, not {reprlib.repr(value)}")
    return float(value)


def require_between(name: str, value: object, least: float, most: float) -> float:
    if not least <= (number := require_number(name, value)) <= most:
        raise LazyLLMError(f"{name} must be from {least} to {most}, not {value}")
    return number


def require_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise LazyLLMError(f"{name} must be True or False, not {reprlib.repr(value)}")
    return value


def require_share(name: str, value: object) -> float:
    share = require_number(name, value)
    if not 0 < share <= 1:
        raise LazyLLMError(f"{name} must be above 0 and at most 1, not {value}")
    return share


def require_fields(owner: str, value: object, required: Sequence[str], optional: Sequence[str]) -> Mapping[str, Any]:
    expected = ", ".join(map(repr, [*required, *optional]))
    if not isinstance(value, Mapping):
        raise LazyLLMError(f"{owner} must be an object, not {reprlib.repr(value)}; it takes {expected}")
    for name in value:
        if name not in required and name not in optional:
            raise LazyLLMError(f"{owner} has an unknown field {reprlib.repr(name)}; it takes {expected}")
    for name in required:
        if name not in value:
            raise LazyLLMError(f"{owner} lacks the field {name!r}")
    return value
