"""Finished records, a line each, so that an interrupted evaluation resumes."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from lazyllm_tools.evaluation.contenders import Outcome
from lazyllm_tools.evaluation.divergence import Predictions

Outcomes = dict[str, Outcome]
"""One record's, by contender."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished: dict[str, Outcomes] = {}
        self.dense: dict[str, tuple[Outcome, Predictions]] = {}
        """Under keys of their own, which do not depend on what dense is compared with."""
        path.touch()
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError, AttributeError):  # A line cut short is run again.
                    entry = json.loads(line)
                    if "dense" in entry:
                        self.dense[entry["key"]] = Outcome(**entry["dense"]), Predictions(**entry["predictions"])
                    else:
                        outcomes = entry["outcomes"].items()
                        self.finished[entry["key"]] = {name: Outcome(**each) for name, each in outcomes}

    def add(self, key: str, outcomes: Outcomes) -> None:
        self.finished[key] = outcomes
        self._write({"key": key, "outcomes": {name: asdict(outcome) for name, outcome in outcomes.items()}})

    def add_dense(self, key: str, outcome: Outcome, predictions: Predictions) -> None:
        self.dense[key] = outcome, predictions
        self._write({"key": key, "dense": asdict(outcome), "predictions": asdict(predictions)})

    def _write(self, entry: dict[str, object]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # The line feed comes first, to close a line that was cut short.
