"""A planner with no model behind it, for prompts of any length."""

from dataclasses import dataclass, replace

import numpy as np

from lazyllm_runtime import Cut, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.planning.planner import Planner
from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.planning.scorers.words import WordScorer
from lazyllm_runtime.planning.sources import SourceReader
from lazyllm_runtime.pruning.policy import Routing
from lazyllm_runtime.text.prompts import PromptEncoder

POLICY = Policy([Cut(3, 0.3)], routing=Routing())
TEMPLATES = {
    "chatml": (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
    ),
    "llama2": (
        "{% for m in messages %}{% if m.role == 'system' %}<s>[INST] <<SYS>>\n{{ m.content }}\n<</SYS>>\n\n"
        "{% elif m.role == 'user' %}{% if loop.first or loop.previtem.role != 'system' %}<s>[INST] {% endif %}"
        "{{ m.content }} [/INST]{% else %} {{ m.content }} </s>{% endif %}{% endfor %}"
    ),
    # It writes the tools before the user's last message, and quotes each result as JSON.
    "with tools": (
        "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{% for m in messages %}"
        "{% if tools and m is sameas last %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}<s>{{ m.role }}\n"
        "{{ m.content | tojson if m.role == 'tool' else m.content }}{% for call in m.tool_calls %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}<s>assistant\n"
    ),
}


@dataclass
class Planned:
    route: str
    reason: str
    text: str
    passages: tuple
    prompt: object

    @property
    def kept(self):
        return [each.kept for each in self.passages]


class Planning:
    def __init__(self, bundle, template=None, scorer=None):
        self.encoder = encoder = PromptEncoder(Bundle(bundle))
        encoder._chat_template = TEMPLATES.get(template, encoder._chat_template)
        encoder._shape = replace(encoder._shape, max_context=10**6)
        self.reader = SourceReader(encoder)
        self.planner = Planner(scorer or WordScorer(), encoder.tokenizer, encoder._shape)

    def __call__(self, prompt, policy=POLICY, query=None, scoring=None, **chat):
        planned = self.planner.plan(self.reader.read(prompt, chat=chat), policy, 0, query, scoring or Scoring())
        text = self.encoder.tokenizer.decode(planned.token_ids.tolist(), skip_special_tokens=False)
        return Planned(planned.plan.route, planned.plan.reason, text, planned.passages, planned)


class KnowingReranker:
    """It stands in for a trained one: a passage scores well if it holds what `answers` gives for the question."""

    def __init__(self, answers):
        self.answers, self.read = answers, []

    def scores(self, question, passages, check_cancelled=lambda: None):
        check_cancelled()
        self.read += [(question, each) for each in passages]
        wanted = [answer for asked, answer in self.answers.items() if asked in question]
        return np.array([8 if any(answer in each for answer in wanted) else -7 for each in passages], np.float32)

    def unknown_share(self, text):
        return sum(ord(each) > 0x1000 for each in text) / len(text)


def call(number, name="search", **arguments):
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": f"c{number}", "function": function}]}


def result(number, content):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": content}
