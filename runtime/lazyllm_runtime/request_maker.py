"""Turn a prompt and its options into generations that the engine can run."""

import hashlib
import reprlib
import threading
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from time import perf_counter
from typing import cast

from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.decoding.decoder import Decoder
from lazyllm_runtime.decoding.grammar import compile_grammar, response_schema
from lazyllm_runtime.engine.generation import Generation
from lazyllm_runtime.engine.prompt import SALT_BITS, PlannedPrompt
from lazyllm_runtime.engine.request import check_cancelled
from lazyllm_runtime.errors import OptionError, blaming, require_integer
from lazyllm_runtime.loaded_bundle import LoadedBundle
from lazyllm_runtime.options import ChatOptions, RequestOptions, require_known
from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.planning.sources import Source
from lazyllm_runtime.pruning.hybrid import refuse_if_hybrid
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.pruning.policy_names import PolicyLike
from lazyllm_runtime.rag.answering import Question
from lazyllm_runtime.results import Preview
from lazyllm_runtime.text.answer_reader import AnswerReader, marking_tokens
from lazyllm_runtime.text.detokeniser import token_texts
from lazyllm_runtime.text.prompts import Prompt
from lazyllm_runtime.text.thoughts import Stage
from lazyllm_runtime.text.tools import tool_use

MAX_ANSWERS = 128
_NOT_WITH_DOCUMENTS = *ChatOptions.__annotations__, "query"


class RequestMaker:
    """For prompts with the same options. The constructor checks any grammar."""

    def __init__(
        self, model: LoadedBundle, options: RequestOptions, cancel: threading.Event | None = None, n: int = 1
    ) -> None:
        started = perf_counter()
        require_known(options, RequestOptions)
        check_cancelled(cancel)
        self._model, self._options, self._cancel = model, options, cancel
        self._n, self._salt = require_integer("n", n, 1, MAX_ANSWERS), _salt(options.get("cache_salt"))
        with blaming("response_format"):
            schema = response_schema(options.get("response_format"))
        forms = model.encoder.tool_template.call_forms if options.get("tools") else ()
        self._tools = tool_use(options, forms, has_schema=schema is not None)
        self._grammar = cache(partial(compile_grammar, model.vocabulary, schema, self._tools))
        self._streams = _streams(model, options.get("speculate"))
        self._decoders([0], 1, 1, None)  # A bad option is found before any long work.
        self._spent_s = perf_counter() - started

    def read(self, prompt: Prompt | Source) -> Source | Question:
        """Checks and tokenises, which is quick beside planning."""
        options = self._options
        if not (documents := options.get("documents")):
            return self._model.sources.read(prompt, chat=options)
        for name in (name for name in _NOT_WITH_DOCUMENTS if options.get(name)):
            raise OptionError(f"{name} cannot go with documents", name)
        if options.get("prompt_logprobs") is not None:
            raise OptionError("prompt_logprobs cannot go with documents", "prompt_logprobs")
        with blaming("documents"):
            return self._model.answerer.question_in(cast(Prompt, prompt), documents, options.get("top_documents"))

    def generations(
        self,
        prompt: Prompt | Source | Question,
        max_new_tokens: int,
        policy: PolicyLike | None,
        within_pool: bool = False,
    ) -> list[Generation]:
        """`within_pool` lowers `max_new_tokens` to what the KV pool holds. With documents, this runs the model."""
        started, max_new_tokens = perf_counter(), require_integer("max_new_tokens", max_new_tokens, 1)
        source = prompt if isinstance(prompt, Question) else self.read(prompt)
        if isinstance(source, Question):
            with blaming("documents"):
                return self.answers(source, max_new_tokens, within_pool)
        # The first token needs no slot, so even a prompt that fills the context gets one.
        new_tokens = max(1, min(max_new_tokens, self._model.manifest.shape.max_context - len(source.token_ids)))
        planned = self._planned(source, policy, new_tokens - 1)
        return self._started(planned, source.token_ids, source.opens_a_reply, self._stage(source), within_pool, started)

    def preview(self, prompt: Prompt, policy: PolicyLike | None) -> Preview:
        source = self.read(prompt)
        if isinstance(source, Question):
            raise OptionError("documents cannot be previewed, since the model itself may rank them", "documents")
        planned = self._planned(source, policy, 0)
        text = "".join(token_texts(self._model.encoder.tokenizer, planned.token_ids.tolist()))
        share = planned.plan.prefill_work / (len(source.token_ids) * self._model.manifest.shape.layers)
        return Preview(planned.plan.route, planned.plan.reason, text, share, list(planned.passages))

    def _planned(self, source: Source, policy: PolicyLike | None, decode_steps: int) -> PlannedPrompt:
        scores_prompt, chosen = self._options.get("prompt_logprobs") is not None, self._model.policy(policy)
        scoring = Scoring(partial(check_cancelled, self._cancel), salt=self._salt)
        planned = self._model.plan(
            source, Policy() if scores_prompt else chosen, decode_steps, self._options.get("query"), scoring
        )
        return replace(planned, computes_every_token=scores_prompt)

    def answers(self, question: Question, max_new_tokens: int, within_pool: bool = False) -> list[Generation]:
        started = perf_counter()
        paths = self._model.answerer.paths(question, self._cancel, self._salt)
        joined = paths.join(require_integer("max_new_tokens", max_new_tokens, 1))
        quotable = paths.quotable_ids()
        generations = self._started(joined, quotable, True, self._stage_after(quotable), within_pool, started)
        for generation in generations:
            generation.amend = paths.answer
        return generations

    def _stage(self, source: Source) -> Stage | None:
        """Where the answer starts in its thought. None for a plain prompt, whose continuation is all text."""
        if source.opens_a_reply:
            return self._stage_after(source.token_ids)
        thought, is_continued = self._model.encoder.thought, self._options.get("continue_final_message")
        return thought.stage_after_reply(source.messages[-1].content.text) if thought and is_continued else None

    def _stage_after(self, token_ids: Sequence[int]) -> Stage | None:
        thought, tokenizer = self._model.encoder.thought, self._model.encoder.tokenizer
        return thought.stage_after_prompt(tokenizer, token_ids) if thought and tokenizer else None

    def _started(
        self,
        planned: PlannedPrompt,
        token_ids: Sequence[int],
        is_reply: bool,
        stage: Stage | None,
        within_pool: bool,
        started: float,
    ) -> list[Generation]:
        pool = self._model.engine.scheduler.pool
        if within_pool:
            planned = replace(planned, plan=pool.shortened_to_fit(planned.plan))
        pool.require_room(planned.plan)
        planned = self._model.warm_prefixes.finished(planned)
        decoders = self._decoders(token_ids, planned.plan.decode_steps + 1, self._n, stage)
        for decoder in () if is_reply else decoders:  # A reply is a text of its own.
            decoder.text.continue_from(token_ids)
        return [Generation(planned, each, self._cancel, self._spent_s + perf_counter() - started) for each in decoders]

    def _decoders(self, token_ids: Sequence[int], new_tokens: int, count: int, stage: Stage | None) -> list[Decoder]:
        model, seed = self._model, self._options.get("seed")
        thought, stage = (model.encoder.thought, stage) if stage else (None, "after")
        grammar, specials = self._grammar(thought, stage), marking_tokens(model.vocabulary, self._tools, thought)
        return [
            Decoder(
                {**self._options, "seed": seed + index if index and seed is not None else seed},
                model.encoder.tokenizer,
                model.manifest.shape.vocab_size,
                model.end_token_ids,
                token_ids,
                new_tokens,
                grammar and grammar.copy(),
                AnswerReader(self._tools, thought, stage, specials) if self._tools or thought else None,
                self._streams,
            )
            for index in range(count)
        ]


def _streams(model: LoadedBundle, speculate: object) -> Streams | None:
    if speculate not in (None, "off", "lookup", "streams"):
        raise OptionError(f"speculate must be off, lookup or streams, not {reprlib.repr(speculate)}", "speculate")
    if speculate == "streams" and model.streams is None:
        with blaming("speculate"):
            refuse_if_hybrid(model.manifest, "streams", "use prompt lookup, which needs no training")
        raise OptionError("this bundle has no streams until `lazyllm-train streams` has been run on it", "speculate")
    pays = speculate is None and model.manifest.streams.get("pays") is True
    return model.streams if speculate == "streams" or pays else None


def _salt(text: object) -> int:
    if text is None:
        return 0
    if not isinstance(text, str) or not text:
        raise OptionError(f"cache_salt must be a string, and not empty, not {reprlib.repr(text)}", "cache_salt")
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest) >> (256 - SALT_BITS)
