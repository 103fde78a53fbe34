"""How far a bundle may be from its reference."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tolerance:
    """Errors are shares of the largest magnitude in the token's row."""

    stage: float
    whole_model: float
    tie: float
    """Two scores this close, as a share of the larger, may rank either way."""


TOLERANCES = {
    "float32": Tolerance(1e-4, 2e-4, 1e-3),
    "float16": Tolerance(1e-2, 3e-2, 3e-2),
    "bfloat16": Tolerance(8e-2, 2e-1, 2e-1),
}
