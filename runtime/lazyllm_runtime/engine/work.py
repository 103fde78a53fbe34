"""What a sequence asks to have computed. It yields these, and the scheduler batches those of several sequences."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.backends.base import ChooseSlots
from lazyllm_runtime.backends.batch import Segment, States
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.vision.tiling import Pixels

Result = TypeVar("Result")


@dataclass(frozen=True)
class LayerWork:
    """Answered with the last layer's queries [rows, heads, head_size], which hold until the next yield."""

    layers: range
    segment: Segment
    choose_slots: ChooseSlots | None = None
    """For block-sparse attention, in a single layer."""
    head_follows: bool = False
    """Whether its rows' logits are the next thing asked for, and the last use of their states."""
    adapt: tuple[Adapters, Indices] | None = None
    """With the rows that the adapters change."""


@dataclass(frozen=True)
class HeadWork:
    """Answered with the logits [rows, vocab]."""

    states: States


@dataclass(frozen=True)
class StreamWork:
    """The arguments of `Backend.run_with_streams`, whose result answers it."""

    layers: range
    segment: Segment
    streams: Streams
    tokens: int
    count: int


@dataclass(frozen=True)
class TileWork:
    """Answered with the vision encoder's features [tokens, hidden]."""

    pixels: Pixels


Work = LayerWork | HeadWork | StreamWork | TileWork
Computation = Generator[Work, Array, Result]
