"""A request for text: sample, detokenise, stop, and count the work."""

import threading
from collections.abc import Collection

import numpy as np

from lazyllm_runtime.backends.memory import Indices
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import Request, require_finite
from lazyllm_runtime.engine.sampling import Sampler
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.work import Computation
from lazyllm_runtime.results import Chunk, Completion, Stats
from lazyllm_runtime.text.detokeniser import TextStream


class Generation(Request[Chunk]):
    def __init__(
        self,
        prompt: PlannedPrompt,
        sampler: Sampler,
        text: TextStream,
        end_token_ids: Collection[int],
        cancel: threading.Event | None,
        spent_s: float,
    ) -> None:
        super().__init__(prompt, cancel, spent_s)
        self._sampler, self._text, self._end_token_ids = sampler, text, end_token_ids
        self._ttft_s, self._reused_tokens = 0.0, 0

    def step(self, sequence: Sequence, token_ids: Indices) -> Computation[Chunk | None]:
        logits = yield from sequence.step(token_ids)
        if self.is_catching_up(sequence):
            return None
        token, shown = self._sampler(require_finite(logits)), len(self._text.text)
        self.generated.append(token)
        ended = token in self._end_token_ids
        if not ended or token in self._text.watched:
            self._text.push(token)
        if len(self.generated) == 1:
            self._ttft_s, self._reused_tokens = self.stopwatch.seconds, sequence.reused_tokens
        self.finished = ended or self._text.stopped or len(self.generated) > self.prompt.plan.decode_steps
        completion = self._completion(sequence, ended) if self.finished else None
        return Chunk(self._text.text[shown:], token, completion)

    def _completion(self, sequence: Sequence, ended: bool) -> Completion:
        stats = self._stats(sequence)
        self._text.finish()
        return Completion(self._text.text, self.generated, "stop" if ended or self._text.stopped else "length", stats)

    def _stats(self, sequence: Sequence) -> Stats:
        plan, reused = self.prompt.plan, self._reused_tokens
        count, reused_layers = len(self.prompt.sent_ids), len(plan.stages[0].layers) if reused else 0
        prefill = [
            stage.prefill_tokens - reused * (stage is plan.stages[0]) for stage in plan.stages for _ in stage.layers
        ]
        work = int(np.sum(sequence.depth[: plan.prompt_tokens])) - reused * reused_layers
        computed = work / (count * len(prefill))
        return Stats(self._ttft_s, self.stopwatch.seconds, count, prefill, computed, reused, plan.route, reused_layers)
