"""A request for text: draft, verify, and count the work."""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lazyllm_runtime.decoding.decoder import Decoder
from lazyllm_runtime.decoding.drafts import stream_count
from lazyllm_runtime.engine.decode import Decode
from lazyllm_runtime.engine.forward import ForwardPass
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.engine.request import DraftRoom, Logits, Request, prompt_logprobs, require_finite
from lazyllm_runtime.engine.sequence import Sequence
from lazyllm_runtime.engine.streams import DecodeWithStreams, has_room_for_streams
from lazyllm_runtime.engine.work import Computation
from lazyllm_runtime.results import Chunk, Completion, Logprob, Stats


class Generation(Request[Chunk]):
    def __init__(self, prompt: PlannedPrompt, decoder: Decoder, cancel: threading.Event | None, spent_s: float) -> None:
        super().__init__(prompt, cancel, spent_s)
        self.amend: Callable[[Completion], Completion] = lambda completion: completion
        """For a caller that knows more of how the prompt was made."""
        self.prompt_logprobs: list[Logprob] | None = None
        self._decoder = decoder
        self._stream_logits: Logits | None = None
        self._ttft_s, self._reused_tokens, self._drafted, self._accepted = 0.0, 0, 0, 0

    def next_pass(self, sequence: Sequence, room: DraftRoom | None) -> ForwardPass:
        is_newest = sequence.length == len(self.prompt.token_ids) + len(self.generated) - 1
        if not (self.generated and is_newest and room):
            return super().next_pass(sequence, room)
        draft = self._decoder.draft(sequence.most_drafts, room.row_cost, self._stream_logits)
        token_ids = np.array([self.generated[-1], *draft])
        if (streams := self._decoder.streams) and room.is_alone:
            count = stream_count(len(streams.vectors), room.row_cost)
            # After a long quotation, lookup will do.
            if len(draft) <= count and has_room_for_streams(sequence, streams, len(token_ids), count):
                return DecodeWithStreams(sequence, token_ids, streams, count)
        return Decode(sequence, token_ids, len(draft))

    def step(self, sequence: Sequence, forward: ForwardPass) -> Computation[list[Chunk]]:
        rows = yield from sequence.step(forward)
        if self.is_catching_up(sequence):
            return []
        if not self.generated:
            if (top := self._decoder.top_prompt_logprobs) is not None:
                if top not in (tables := self.prompt.logprob_tables):
                    tables[top] = yield from prompt_logprobs(sequence, top)
                self.prompt_logprobs = tables[top].copy()
            self._ttft_s, self._reused_tokens = self.stopwatch.seconds, sequence.reused_tokens
        # Each token is chosen as it would be without drafts. A row counts only if the guess before it was right.
        chunks: list[Chunk] = []
        draft = forward.token_ids[len(forward.token_ids) - forward.drafted :].tolist()
        for logits, guess in zip(rows, [*draft, None], strict=False):
            chunks.append(self._decoder.next_chunk(require_finite(logits)))
            self.generated.append(chunks[-1].token_id)
            if self._decoder.finished or self.generated[-1] != guess:
                break
        sequence.accept(rows[1 : len(chunks)])
        streamed = forward.stream_logits if isinstance(forward, DecodeWithStreams) else None
        self._stream_logits = None if streamed is None else streamed[len(chunks) - 1]
        self._drafted, self._accepted = self._drafted + len(draft), self._accepted + len(chunks) - 1
        if self._decoder.finished:
            completion = self._decoder.completion(self._stats(sequence), self.prompt_logprobs)
            chunks[-1], self.finished = replace(chunks[-1], completion=self.amend(completion)), True
        return chunks

    def _stats(self, sequence: Sequence) -> Stats:
        plan, reused = self.prompt.plan, self._reused_tokens
        count, reused_layers = len(self.prompt.sent_ids), len(plan.stages[0].layers) if reused else 0
        prefill = [
            stage.prefill_tokens - reused * (stage is plan.stages[0]) for stage in plan.stages for _ in stage.layers
        ]
        work = int(np.sum(sequence.depth[: plan.prompt_tokens])) - reused * reused_layers
        times, drafts = (self._ttft_s, self.stopwatch.seconds), (self._drafted, self._accepted)
        return Stats(*times, count, prefill, work / (count * len(prefill)), reused, plan.route, reused_layers, *drafts)
