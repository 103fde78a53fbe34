"""Leave a reply in the prefix cache, so that a chat's next turn starts after it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lazyllm_runtime.backends.base import Backend
from lazyllm_runtime.backends.batch import States
from lazyllm_runtime.backends.memory import Array, Indices
from lazyllm_runtime.cache.aux_cache import AuxCache
from lazyllm_runtime.cache.kv_pool import Allocation
from lazyllm_runtime.cache.prefix_cache import FEWEST_TOKENS, PrefixCache
from lazyllm_runtime.engine.prompt import PlannedPrompt


class ReplyPrefix:
    """Before the first cut a generated token sees every earlier one, just as it would in a prompt."""

    def __init__(self, prompt: PlannedPrompt, prefix_cache: PrefixCache, backend: Backend, caches: Allocation) -> None:
        self._prompt, self._prefix_cache, self._backend, self._caches = prompt, prefix_cache, backend, caches
        self._layers = prompt.plan.unpruned_layers.stop
        self._states: list[tuple[int, Array]] = []
        """(first token, states at the first cut). Later layers overwrite the Aux Cache's."""
        self._first = max(0, len(prompt.token_ids) - FEWEST_TOKENS)
        """The prompt's last few tokens may have been too few to keep alone."""

    def passed(self, tokens: Indices) -> None:
        """These consecutive tokens have just passed the layers before the first cut."""
        backend, aux_cache, tokens = self._backend, self._caches.aux_cache, tokens[tokens >= self._first]
        if self._layers < backend.manifest.shape.layers and len(tokens):
            copy = backend.memory.empty((len(tokens), backend.manifest.shape.hidden_size), backend.manifest.dtype)
            backend.gather(States(aux_cache.states, aux_cache.rows(tokens)), copy)
            self._states.append((int(tokens[0]), copy))

    def keep(self, generated: Sequence[int], length: int) -> None:
        """`length` tokens are in the caches: not the last generated one, but maybe drafts from past the end."""
        prompt, manifest, shareable = self._prompt, self._backend.manifest, self._prompt.shareable_ids()
        reply = prompt.salted(np.append(prompt.token_ids, np.array(generated, np.int64)))[len(prompt.token_ids) :]
        token_ids = np.append(shareable, reply)[:length]
        # A snapshot of recurrent states is large, and of no use unless every token of the reply comes back.
        if manifest.recurrences or not len(token_ids) > len(shareable) == len(prompt.token_ids):
            return
        caches = self._caches
        if self._states:
            states = self._backend.memory.empty((length, manifest.shape.hidden_size), manifest.dtype)
            for first, copy in self._states:  # A later step replaces rejected drafts.
                states[first : first + len(copy)] = copy[: max(0, length - first)]
            caches = replace(caches, aux_cache=AuxCache(states, length, self._states[0][0]))
        self._prefix_cache.add(self._layers, token_ids, caches)
