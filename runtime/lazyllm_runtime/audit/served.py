"""A request that has been answered."""

from dataclasses import dataclass

from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.results import Completion
from lazyllm_runtime.text.prompts import Prompt


@dataclass(frozen=True)
class Served:
    request_id: str
    prompt: Prompt
    options: RequestOptions
    planned: PlannedPrompt
    completion: Completion
