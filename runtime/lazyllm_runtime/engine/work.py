"""What a sequence asks to have computed. It yields these, and the scheduler batches those of several sequences."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, TypeVar

from lazyllm_runtime.backends.batch import QueryWindow, Segment, States
from lazyllm_runtime.backends.memory import Array

Result = TypeVar("Result")


@dataclass(frozen=True)
class LayerWork:
    """Answered with the last layer's queries [rows, heads, head_size], which hold until the next layer runs."""

    layers: range
    segment: Segment
    head_follows: bool = False
    """Whether its rows' logits are the next thing asked for, and the last use of their states."""


@dataclass(frozen=True)
class HeadWork:
    """Answered with the logits [rows, vocab]."""

    states: States


@dataclass(frozen=True)
class ScoreWork:
    """Answered with each window's attention [heads, filled], before any other layer runs."""

    layer: int
    windows: list[QueryWindow]


@dataclass(frozen=True)
class WaitWork:
    """Answered with a copy of the indices on the host. A whole batch waits for the device once."""

    indices: Array


@dataclass(frozen=True)
class SoloWork:
    """A use of the back end that no other sequence shares. Answered with what `run` returns."""

    run: Callable[[], Any]
    size: int | None = None
    """In rows x layers. None spends the whole token budget."""


Work = LayerWork | HeadWork | ScoreWork | WaitWork | SoloWork
Computation = Generator[Work, Array, Result]
