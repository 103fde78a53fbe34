"""The one error type, and the argument checks that raise it."""

import reprlib
import sys
from numbers import Integral, Real
from typing import cast


class LazyLLMError(Exception):
    """Something the user can put right. The message names the cause."""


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


def require_share(name: str, value: object) -> float:
    share = require_number(name, value)
    if not 0 < share <= 1:
        raise LazyLLMError(f"{name} must be above 0 and at most 1, not {value}")
    return share
