"""One answer's tokens and text: each is chosen from its logits, and decides whether the answer goes on."""

import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.decoding.drafts import draft_of_streams
from lazyllm_runtime.decoding.grammar import Grammar
from lazyllm_runtime.decoding.logprobs import MAX_TOP_LOGPROBS, logprob_of
from lazyllm_runtime.decoding.lookup import PromptLookup
from lazyllm_runtime.decoding.penalties import Penalties
from lazyllm_runtime.decoding.sampling import Sampler
from lazyllm_runtime.errors import LazyLLMError, blaming, require_flag, require_integer
from lazyllm_runtime.options import RequestOptions
from lazyllm_runtime.results import Chunk, Completion, Logprob, Stats
from lazyllm_runtime.text.answer_reader import AnswerReader, Said
from lazyllm_runtime.text.detokeniser import TextStream


class Decoder:
    def __init__(
        self,
        options: RequestOptions,
        tokenizer: Tokenizer | None,
        vocab_size: int,
        end_token_ids: Collection[int],
        prompt_ids: Sequence[int],
        new_tokens: int,
        grammar: Grammar | None,
        reader: AnswerReader | None,
        streams: Streams | None,
    ) -> None:
        option: Callable[[str], Any] = options.get
        self._sampler = Sampler(
            option("temperature"), option("top_p"), option("top_k"), option("seed"), option("min_p")
        )
        self._penalties, self._grammar = Penalties(options, vocab_size, prompt_ids), grammar
        self._top_logprobs, self.top_prompt_logprobs = _top(options, "logprobs"), _top(options, "prompt_logprobs")
        ignores_ends = option("ignore_eos") is not None and require_flag("ignore_eos", option("ignore_eos"))
        self._stop_token_ids = _token_ids(option("stop_token_ids"), vocab_size)
        ends = grammar.end_token_ids if grammar else () if ignores_ends else end_token_ids
        self._end_token_ids = {*ends, *self._stop_token_ids}
        self.text, self._reader = TextStream(tokenizer, option("stop"), reader.specials if reader else ()), reader
        self._lookup = None if option("speculate") == "off" else PromptLookup(prompt_ids, new_tokens)
        self.streams = streams
        self.finished = self._stopped = False
        self._new_tokens, self._chunks = new_tokens, list[Chunk]()

    def draft(self, most: int, row_cost: float, stream_logits: NDArray[np.float32] | None) -> list[int]:
        """Guesses at the next tokens."""
        most = min(most, self._new_tokens - len(self._chunks) - 1)
        if self._lookup is None or most < 1:
            return []
        forced = self._grammar.forced_tokens() if self._grammar else []
        streamed = [] if stream_logits is None else draft_of_streams(stream_logits, row_cost)
        return (forced or max(streamed, self._lookup.draft(most, row_cost), key=len))[:most]

    def next_chunk(self, logits: NDArray[np.float32]) -> Chunk:
        token, shown = self._choose(logits), len(self.text.text)
        ended = token in self._end_token_ids
        if not ended or token in self.text.watched:
            self.text.push(token)
        ended = ended or bool(self._grammar and self._grammar.is_complete)
        self.finished = ended or self.text.stopped or len(self._chunks) + 1 == self._new_tokens
        if self.finished:
            self.text.finish()
        said = Said(text=self.text.text[shown:])
        if self._reader:
            said = self._reader.push(said.text, self.finished)
            ended = ended or self._reader.is_done
        self._stopped = ended or self.text.stopped
        self.finished |= self._stopped
        logprob = None if self._top_logprobs is None else logprob_of(token, logits, self._top_logprobs)
        self._chunks.append(Chunk(said.text, token, None, logprob, said.calls, said.reasoning))
        return self._chunks[-1]

    def completion(self, stats: Stats, prompt_logprobs: list[Logprob] | None) -> Completion:
        chunks = self._chunks
        calls = [call for chunk in chunks for call in chunk.tool_calls]
        return Completion(
            "".join(chunk.text for chunk in chunks),
            [chunk.token_id for chunk in chunks],
            ("tool_calls" if calls else "stop") if self._stopped else "length",
            stats,
            tool_calls=calls,
            reasoning="".join(chunk.reasoning for chunk in chunks) or None,
            logprobs=[chunk.logprob for chunk in chunks if chunk.logprob] or None,
            prompt_logprobs=prompt_logprobs,
        )

    def _choose(self, logits: NDArray[np.float32]) -> int:
        logits = self._penalties.apply(logits)
        token = self._sampler(self._grammar.apply(logits, self._stop_token_ids) if self._grammar else logits)
        for follower in self._penalties, self._grammar, self._lookup:
            if follower and token not in self._stop_token_ids:
                follower.add(token)
        return token


def _top(options: RequestOptions, name: str) -> int | None:
    return None if options.get(name) is None else require_integer(name, options.get(name), 0, MAX_TOP_LOGPROBS)


def _token_ids(given: object, vocab_size: int) -> list[int]:
    with blaming("stop_token_ids"):
        if not isinstance(given, list | tuple | None):
            raise LazyLLMError(f"stop_token_ids must be a list of token ids, not {reprlib.repr(given)}")
        return list({require_integer("each of stop_token_ids", token, 0, vocab_size - 1) for token in given or ()})
