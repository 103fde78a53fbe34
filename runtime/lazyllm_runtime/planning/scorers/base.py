"""The interface of a passage scorer, and the weights that benchmarks/fit_scorers.py fits for them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Protocol

import numpy as np

from lazyllm_runtime.planning.questions import Question
from lazyllm_runtime.planning.scorers.word_signs import Floats, Passages, Signs


@dataclass(frozen=True)
class Scoring:
    """What one request asks of a scorer."""

    check_cancelled: Callable[[], None] = lambda: None
    is_vouched_for: bool = False
    """The caller says that a few passages hold the answer, so a weak match is enough."""
    salt: int = 0
    """Requests share remembered scores only if they have the same."""
    most_read: int | None = None
    """The most passages to spend real time on."""


@dataclass(frozen=True)
class Judgement:
    chances: Floats
    doubt: str = ""
    """Why the chances are not to be trusted, if they are not."""


class PassageScorer(Protocol):
    threshold: float
    """By default, a passage with at least this chance stays."""
    most_kept: float
    """If a greater share of the text would stay, the scores are too flat to trust, and all of it does."""

    def judge(self, question: Question, passages: Passages, scoring: Scoring) -> Judgement: ...


@cache
def fitted() -> dict[str, Any]:
    content: dict[str, Any] = json.loads(files(__package__).joinpath("fitted.json").read_bytes())
    return content


def chances(weights: Mapping[str, float], signs: Signs) -> Floats:
    """By logistic regression."""
    return np.asarray(1 / (1 + np.exp(-sum(weight * signs[name] for name, weight in weights.items()))))
