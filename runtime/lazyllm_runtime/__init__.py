"""Run an exported bundle with LazyLLM. The names below are the public interface; the submodules are internal."""

from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.llm import LLM
from lazyllm_runtime.policy import Cut, Policy, Scorer
from lazyllm_runtime.results import Chunk, Completion, Stats

__all__ = ["LLM", "Chunk", "Completion", "Cut", "LazyLLMError", "Policy", "Scorer", "Stats"]
