"""A case is one prompt on which a policy can be scored: a probe, or one of the user's records."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, cycle
from time import perf_counter

import numpy as np

from lazyllm_runtime.engine.request import Logits
from lazyllm_runtime.errors import LazyLLMError, PromptTooLongError
from lazyllm_runtime.model import Model
from lazyllm_runtime.planning.sources import Source
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.text.detokeniser import find_tokens, token_texts
from lazyllm_tools.calibration import probes
from lazyllm_tools.evaluation.metrics import opening_line, rouge_l
from lazyllm_tools.evaluation.records import Record

PROBE_TOKENS = 1024
ANSWER_TOKENS = 20
ROUND: tuple[Callable[[random.Random, int], probes.Probe], ...] = (
    *(partial(probes.question, shape) for shape in probes.SHAPES),
    probes.system_fact,
    probes.lookup,
    *[probes.labelling] * 4,
    probes.writing,
)


@dataclass(frozen=True)
class Measure:
    score: float
    """From 0 to 100."""
    seconds: float
    """Only for keeping within the time budget."""


class Case:
    kind: str
    shape: str = ""
    prompt: list[int]

    @property
    def request(self) -> Source | list[int]:
        return self.prompt

    _model: Model

    @property
    def group(self) -> str:
        return f"{self.kind} {self.shape}"

    @cached_property
    def dense(self) -> Measure:
        return self.measure(Policy())

    @property
    def telling(self) -> bool:
        """Whether a policy's score on this case means anything."""
        return True

    def measure(self, policy: Policy) -> Measure:
        raise NotImplementedError

    def prefill_work(self, policy: Policy) -> int:
        """In tokens x layers."""
        return self._model.plan(self.request, policy, 0).plan.prefill_work


class ProbeCase(Case):
    """Scored by the chance that sampling gives the answer, which moves with harm too small to flip it.

    A probe with no one answer is scored by the mean chance of the dense model's own tokens.
    """

    def __init__(self, model: Model, probe: probes.Probe, prompt: list[int], reply: list[int]) -> None:
        self.kind, self.shape, self.prompt, self.probe = probe.kind, probe.shape, prompt, probe
        self._model, self._reply = model, reply
        self._counted = slice(None)

    @cached_property
    def evidence(self) -> slice | None:
        return self._find(self.probe.evidence, self.prompt)

    @cached_property
    def dense(self) -> Measure:
        """Unless the answer comes at once, the dense model leads up to it in its own words, which are then forced."""
        if self.probe.answers_at_once:
            return self.measure(Policy())
        started, chances, span = perf_counter(), [], None

        def greedy(logits: Logits) -> int | None:
            nonlocal span
            self._reply.append(token := int(logits.argmax()))
            chances.append(_chance(logits, token))
            span = self._find(self.probe.answer, self._reply)
            return None if span or token in self._model.end_token_ids else token

        self._model.follow(self.prompt, Policy(), ANSWER_TOKENS, greedy)
        self._counted = span or self._counted
        missed = self.probe.answer is not None and not span
        return Measure(0.0 if missed else self._score(chances), perf_counter() - started)

    def measure(self, policy: Policy) -> Measure:
        started, chances, reply = perf_counter(), [], iter(self._reply)

        def forced(logits: Logits) -> int:
            chances.append(_chance(logits, token := next(reply)))
            return token

        self._model.follow(self.prompt, policy, len(self._reply), forced)
        return Measure(self._score(chances), perf_counter() - started)

    @property
    def telling(self) -> bool:
        """False if the dense model never came to the answer, which leaves nothing to lose."""
        return self.dense.score > 0

    def _score(self, chances: list[float]) -> float:
        return 100 * float(np.mean(chances) if self.probe.answer is None else np.prod(chances[self._counted]))

    def _find(self, text: str | None, token_ids: list[int]) -> slice | None:
        return find_tokens(token_texts(self._model.encoder.tokenizer, token_ids), text) if text else None


class RecordCase(Case):
    """Scored by the task's metric, or with no answers by likeness to the dense model's output, which runs first."""

    def __init__(self, model: Model, record: Record) -> None:
        self.kind, self.shape = record.dataset, record.shape
        self.prompt, self._request = record.prompt.tolist(), record.request
        self._model, self._record = model, record
        self._dense_text = ""

    @property
    def request(self) -> Source | list[int]:
        return self._request

    def measure(self, policy: Policy) -> Measure:
        completion = self._model.complete(
            self._model.generation(self.request, self._record.task.max_new_tokens, policy)
        )
        # Two answers that were cut short in their thoughts are both empty, and not for that alike.
        text, record = completion.text or completion.reasoning or "", self._record
        if record.task.first_line_only or record.task.metric == "first_line":
            text = opening_line(text)
        if policy == Policy():
            self._dense_text = text
        likeness = 1.0 if text == self._dense_text else rouge_l(text, self._dense_text)
        score = record.score(text) if record.answers else 100 * likeness
        return Measure(score, completion.stats.total_s)


def probe_cases(model: Model, tokens: int) -> Iterator[ProbeCase]:
    """Round after round, always the same ones, each as near to `tokens` long as fits."""
    for seed, make in zip(count(), cycle(ROUND)):
        size = 5 * tokens
        while not (case := _case_within(model, make(random.Random(seed), size), tokens)):
            size = size * 19 // 20
            if not size:
                raise LazyLLMError(f"no probe fits in {tokens} tokens with this tokenizer and chat template")
        yield case


def _case_within(model: Model, probe: probes.Probe, tokens: int) -> ProbeCase | None:
    encode = model.encoder.encode
    try:
        if probe.reply_start is None:
            prompt = encode(probe.text)
        elif model.encoder.has_chat_template:
            prompt = encode(_messages(model, probe), probe.reply_start)
        else:
            prompt = encode(f"{probe.text}\nAnswer:")
        # Tokenised together, as the model would write it there.
        reply = encode(f"{probe.text}{probe.answer}")[len(prompt) :] if probe.answers_at_once else []
    except PromptTooLongError:
        return None
    return ProbeCase(model, probe, prompt, reply) if len(prompt) <= tokens else None


def _messages(model: Model, probe: probes.Probe) -> list[dict[str, str]]:
    messages = [{"role": role, "content": text} for role, text in probe.turns]
    try:
        model.encoder.render(messages)
    except LazyLLMError:  # Some templates have no system role.
        return [{"role": "user", "content": probe.text}]
    return messages


def _chance(logits: Logits, token: int) -> float:
    weights = np.exp(logits.astype(np.float64) - logits.max())
    return float(weights[token] / weights.sum())
