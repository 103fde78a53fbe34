"""A loaded bundle. `LLM`, the server and the tools all make their requests here."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Self, Unpack

from lazyllm_runtime.backends.choice import open_backend
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.hub import find_bundle
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.request import Logits, Scripted, require_finite
from lazyllm_runtime.engine.settings import EngineSettings
from lazyllm_runtime.errors import explaining_memory_errors
from lazyllm_runtime.loaded_bundle import LoadedBundle
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.planning.sources import Source
from lazyllm_runtime.pruning.policy_names import (
    PolicyLike,
)
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Completion
from lazyllm_runtime.text.prompts import Prompt


class Model(LoadedBundle):
    @classmethod
    def load(cls, path: str | os.PathLike[str], settings: EngineSettings) -> Self:
        return cls.open(Bundle(find_bundle(path)), settings)

    @classmethod
    def open(cls, bundle: Bundle, settings: EngineSettings, replans: bool = False) -> Self:
        with explaining_memory_errors(bundle.manifest.shape.max_context):
            backend = open_backend(bundle, settings.backend, settings.device, settings.threads)
            return cls(bundle, backend, settings, replans)

    def generation(
        self,
        prompt: Prompt | Source,
        max_new_tokens: int,
        policy: PolicyLike | None,
        cancel: threading.Event | None = None,
        **options: Unpack[RequestOptions],
    ) -> Generation:
        """Checked, and ready for the engine."""
        return RequestMaker(self, options, cancel).generations(prompt, max_new_tokens, policy)[0]

    def complete(self, generation: Generation) -> Completion:
        return self.complete_all([generation])[0]

    def complete_all(self, generations: Sequence[Generation]) -> list[Completion]:
        return [chunk.completion for chunk in self.engine.results(generations) if chunk.completion]

    def follow(
        self,
        prompt: Prompt | Source,
        policy: PolicyLike | None,
        steps: int,
        choose: Callable[[Logits], int | None],
        query: str | None = None,
    ) -> None:
        """`choose` sees the logits of up to `steps` steps, and gives the token to go on with, or None to end."""
        planned = self.warm_prefixes.finished(self.plan(prompt, policy, steps - 1, query))
        self.engine.result(Scripted(planned, lambda logits: choose(require_finite(logits))))

    def logits_along(
        self, prompt: Prompt | Source, reply: Sequence[int], policy: PolicyLike | None, query: str | None = None
    ) -> list[Logits]:
        """Before each token of `reply`, as if the model had chosen those before it."""
        found: list[Logits] = []

        def forced(logits: Logits) -> int:
            found.append(logits)
            return reply[len(found) - 1]

        self.follow(prompt, policy, len(reply), forced, query)
        return found
