"""Run an exported bundle with LazyLLM. The names below are the public interface; the submodules are internal."""

from lazyllm_runtime.errors import LazyLLMError, RequestCancelledError
from lazyllm_runtime.llm import LLM
from lazyllm_runtime.pruning.policy import CritiPrefill, Cut, Policy, Scorer
from lazyllm_runtime.results import Answer, Chunk, Completion, Logprob, Passage, Preview, Stats, ToolCall
from lazyllm_runtime.version import __version__

__all__ = [
    "LLM",
    "Answer",
    "Chunk",
    "Completion",
    "CritiPrefill",
    "Cut",
    "LazyLLMError",
    "Logprob",
    "Passage",
    "Policy",
    "Preview",
    "RequestCancelledError",
    "Scorer",
    "Stats",
    "ToolCall",
    "__version__",
]
