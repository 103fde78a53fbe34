"""How a data set's records become prompts, and how outputs are scored."""

import re
import reprlib
from dataclasses import dataclass, fields
from pathlib import Path

from lazyllm_runtime.errors import LazyLLMError, require_fields, require_integer
from lazyllm_runtime.files import read_json
from lazyllm_tools.evaluation.metrics import METRICS

TASKS_NAME = "tasks.json"


@dataclass(frozen=True)
class Task:
    template: str = "{context}\n\n{input}"
    chat: bool | None = None
    """None: if the model has a chat template."""
    reply_prefix: str = ""
    metric: str = "qa_f1"
    max_new_tokens: int = 32
    first_line_only: bool = False

    def __post_init__(self) -> None:
        require_integer("max_new_tokens", self.max_new_tokens, 1)
        for name, kind in ("template", str), ("reply_prefix", str), ("metric", str), ("first_line_only", bool):
            if not isinstance(getattr(self, name), kind):
                raise LazyLLMError(f"{name} must be {'text' if kind is str else 'true or false'}")
        if not isinstance(self.chat, bool | None):
            raise LazyLLMError("chat must be true or false")
        if self.metric not in METRICS:
            raise LazyLLMError(f"the metric {reprlib.repr(self.metric)} is not one of {', '.join(METRICS)}")
        places = set(re.findall(r"\{(\w+)\}", self.template))
        if not places or not places <= {"context", "input"}:
            raise LazyLLMError("template must hold {context}, {input} or both, and no other {name}")

    def fill(self, context: str, question: str) -> str:
        # In one pass, so that braces in a record stay text.
        return re.sub(r"\{(context|input)\}", lambda hit: context if hit[1] == "context" else question, self.template)


def _longbench_tasks() -> dict[str, Task]:
    """LongBench's metric and output length for each of its sets. The wording is ours."""
    ask = "{context}\n\nAnswer in a few words, from the text above.\n{input}"
    summarise = "{context}\n\nWrite a summary of the text above.\n{input}"
    examples, code = "{context}\n{input}", "{context}{input}"
    find = "{context}\n\nWhich paragraph does this describe? Give its number.\n{input}"
    count = "{context}\n\nHow many different paragraphs are there, leaving out repeats? Give only the number."
    groups = {
        "hotpotqa 2wikimqa musique": Task(ask),
        "multifieldqa_en multifieldqa_zh": Task(ask, max_new_tokens=64),
        "narrativeqa qasper": Task(ask, max_new_tokens=128),
        "gov_report multi_news vcsum": Task(summarise, metric="rouge_l", max_new_tokens=512),
        "qmsum": Task(metric="rouge_l", max_new_tokens=512),
        "dureader": Task(metric="rouge_l", max_new_tokens=128),
        "trec lsht": Task(examples, False, metric="classification", max_new_tokens=64, first_line_only=True),
        "triviaqa": Task(examples, False, first_line_only=True),
        "samsum": Task(examples, False, metric="rouge_l", max_new_tokens=128, first_line_only=True),
        "passage_retrieval_en passage_retrieval_zh": Task(find, metric="retrieval"),
        "passage_count": Task(count, metric="count"),
        "lcc repobench-p": Task(code, False, metric="code_sim", max_new_tokens=64),
    }
    return {name + suffix: task for names, task in groups.items() for name in names.split() for suffix in ("", "_e")}


def load_tasks(data: Path, tasks_file: Path | None) -> dict[str, Task]:
    """LongBench's own sets, overridden by `tasks_file` or else by a tasks.json beside `data`."""
    tasks = _longbench_tasks()
    path = tasks_file or data.parent / TASKS_NAME
    if tasks_file is None and not path.exists():
        return tasks
    described = read_json(path, str(path))
    if not isinstance(described, dict):
        raise LazyLLMError(f"{path} must be an object that gives each data set's task")
    for name, settings in described.items():
        try:
            tasks[name] = Task(**require_fields("the task", settings, [], [field.name for field in fields(Task)]))
        except LazyLLMError as error:
            raise LazyLLMError(f"{path}, {reprlib.repr(name)}: {error}") from None
    return tasks
