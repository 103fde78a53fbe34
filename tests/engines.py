"""Watch an LLM's engine, and reach its parts."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from lazyllm_runtime.engine.fill import Fill
from lazyllm_runtime.engine.observer import Observer
from lazyllm_runtime.engine.prompt import PlannedPrompt
from lazyllm_runtime.pruning.plan import make_plan
from lazyllm_runtime.pruning.policy import Policy
from lazyllm_runtime.request_maker import RequestMaker


def scheduler_of(llm):
    return llm._model.engine.scheduler


def backend_of(llm):
    return scheduler_of(llm).backend


def tune(llm, monkeypatch, **changes):
    monkeypatch.setattr(backend_of(llm), "tuning", replace(backend_of(llm).tuning, **changes))


@contextmanager
def watching(llm, observer):
    with llm._model.engine.observed_by(observer):
        yield observer


@dataclass
class Steps:
    computed: list = field(default_factory=list)
    """For each step, for each layer, the tokens computed."""
    logits: list = field(default_factory=list)


class Recorder(Observer):
    def __init__(self):
        self.sequences = defaultdict(Steps)

    @property
    def latest(self):
        return [*self.sequences.values()][-1]

    def computed(self, sequence, layers, metadata, attention):
        steps = self.sequences[sequence]
        if len(steps.computed) == len(steps.logits):
            steps.computed.append([[] for _ in range(sequence.backend.manifest.shape.layers)])
        for layer in layers:
            steps.computed[-1][layer] += metadata.tokens.tolist()

    def stepped(self, sequence, logits):
        self.sequences[sequence].logits.append(logits)


def on(**hooks):
    """An observer with these methods, which take no self."""
    observer = Observer()
    vars(observer).update(hooks)
    return observer


def record_calls(llm, monkeypatch):
    """A list that gains, for each call of the layers, (layers, the rows of each sequence)."""
    backend, calls = backend_of(llm), []

    def recording(run, layers, batch):
        calls.append((layers, [len(segment) for segment in batch.segments]))
        return run(layers, batch)

    for name in "run_layers", "run_to_logits":
        monkeypatch.setitem(vars(backend), name, partial(recording, getattr(backend, name)))
    return calls


def wait_until_idle(llm):
    llm._model.engine.wait_until_idle()


class ManualRun:
    """Steps an idle LLM's scheduler on this thread, so that a test decides when each request arrives."""

    def __init__(self, llm):
        self.model, self.scheduler, self.outcomes = llm._model, scheduler_of(llm), {}
        wait_until_idle(llm)

    def add(self, prompt, max_new_tokens, policy, **options):
        return self.add_together([self.model.generation(prompt, max_new_tokens, policy, **options)])[0]

    def answers(self, prompt, max_new_tokens, policy, n, **options):
        """For `add_together`."""
        return RequestMaker(self.model, options, None, n).generations(prompt, max_new_tokens, policy)

    def add_together(self, requests):
        """As one caller's."""
        for request in requests:
            request.deliver, request.caller = partial(self._deliver, request), requests[0].caller
            self.scheduler.add(request)
        return requests

    def finish(self, idle=False):
        """With `idle`, background requests run too."""
        while self.scheduler.step() or (idle and self.scheduler.step_in_background()):
            pass

    def _deliver(self, request, outcome, last):
        if last:
            self.outcomes.setdefault(request, outcome)


def fill_of(token_ids, layers):
    return Fill(PlannedPrompt(np.array(token_ids), make_plan(Policy(), layers, len(token_ids), 0)))
