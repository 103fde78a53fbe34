"""Finished records, a line each, so that an interrupted evaluation resumes."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from lazyllm_tools.evaluation.contenders import Outcome

Outcomes = dict[str, Outcome]
"""One record's, by contender."""


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.finished: dict[str, Outcomes] = {}
        path.touch()
        with path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, KeyError, AttributeError):  # A line cut short is run again.
                    entry = json.loads(line)
                    self.finished[entry["key"]] = {name: Outcome(**each) for name, each in entry["outcomes"].items()}

    def add(self, key: str, outcomes: Outcomes) -> None:
        self.finished[key] = outcomes
        entry = {"key": key, "outcomes": {name: asdict(outcome) for name, outcome in outcomes.items()}}
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # The line feed comes first, to close a line that was cut short.
