"""Sample pruned requests, and answer each again with the dense model while nobody waits."""

import logging
import random
import threading
from collections.abc import Callable
from dataclasses import replace
from queue import Empty, Full, Queue, SimpleQueue
from time import sleep

import numpy as np

from lazyllm_runtime.audit.audit_file import AuditFile
from lazyllm_runtime.audit.outcomes import compare, said, seen_text
from lazyllm_runtime.audit.served import Served
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.errors import LazyLLMError
from lazyllm_runtime.loaded_bundle import LoadedBundle
from lazyllm_runtime.pruning.plan import CUTS_ROUTE, PASSAGES_ROUTE, SPARSE_ROUTE
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.request_maker import RequestMaker
from lazyllm_runtime.results import Chunk, Completion

logger = logging.getLogger("lazyllm_runtime")

MOST_WAITING = 16
_PRUNED_ROUTES = CUTS_ROUTE, PASSAGES_ROUTE, SPARSE_ROUTE
_SPARE_TOKENS = 64
"""Dense gets twice the tokens that were served and these, since it may have more to say than "I do not know"."""
_POLL_S = 0.05


class Auditor:
    """One audit at a time is in the engine. `count` is given each one's outcome, or None if it was skipped."""

    def __init__(
        self,
        model: LoadedBundle,
        share: float,
        file: AuditFile | None,
        is_busy: Callable[[], bool],
        count: Callable[[str | None], None],
    ) -> None:
        """The engine may be idle while `is_busy`: planning a request needs the processor too."""
        self._model, self._share, self._file, self._is_busy, self._count = model, share, file, is_busy, count
        self._waiting: Queue[Served] = Queue(MOST_WAITING)
        threading.Thread(target=self._work, name="lazyllm-audit", daemon=True).start()

    def offer(self, served: Served) -> None:
        """It returns at once."""
        is_pruned_text = served.completion.stats.route in _PRUNED_ROUTES and not served.planned.visual
        if is_pruned_text and random.random() < self._share:
            try:
                self._waiting.put_nowait(served)
            except Full:
                self._count(None)

    def _work(self) -> None:
        while True:
            served, outcome = self._waiting.get(), None
            while self._is_busy():
                sleep(_POLL_S)
            try:
                outcome = self._audit(served)
            except LazyLLMError as error:  # As when the KV pool has no room for the dense prompt.
                logger.debug("audit id=%s skipped=%s", served.request_id, type(error).__name__)
            except Exception:
                logger.exception("an audit failed")
            self._count(outcome)

    def _audit(self, served: Served) -> str:
        """Both answers are greedy, or chance would set them apart."""
        maker = RequestMaker(self._model, served.options | {"temperature": 0, "logprobs": None})
        source, planned = maker.read(served.prompt), served.planned
        new_tokens = min(planned.plan.decode_steps + 1, 2 * len(served.completion.token_ids) + _SPARE_TOKENS)

        def answer(prompt: PlannedPrompt | None) -> str:
            (generation,) = maker.generations(source, new_tokens, Policy())
            generation.prompt = _apart_from_the_prefix_cache(prompt or generation.prompt)
            return said(self._complete(generation))

        dense = answer(None)
        pruned = answer(planned) if served.options.get("temperature") else said(served.completion)
        finding = compare(pruned, dense, planned.passages, seen_text(planned))
        if self._file:
            self._file.append(served, finding, self._model.encoder)
        logger.info("audit id=%s route=%s outcome=%s", served.request_id, planned.plan.route, finding.outcome)
        return finding.outcome

    def _complete(self, generation: Generation) -> Completion:
        ended: SimpleQueue[Chunk | Exception] = SimpleQueue()
        generation.deliver = lambda outcome, last: ended.put(outcome) if last else None
        generation.reader_is_behind = self._is_busy
        self._model.engine.run_in_background(generation)
        while True:
            try:
                outcome = ended.get(timeout=_POLL_S)
            except Empty:
                if not self._is_busy():
                    self._model.engine.resume_background()
                continue
            if isinstance(outcome, Exception):
                raise outcome
            assert outcome.completion
            return outcome.completion


def _apart_from_the_prefix_cache(prompt: PlannedPrompt) -> PlannedPrompt:
    """Or an audit would evict what requests need, and change the route of the next."""
    return replace(prompt, positions=np.arange(len(prompt.token_ids)), if_evicted=None, fill=None)
