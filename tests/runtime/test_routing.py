"""Which route a prompt takes, and what is kept. The text decides that, so no model runs here."""

import json
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_runtime import Cut, Policy
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.pruning.plan import make_plan
from lazyllm_runtime.pruning.policy import Routing
from lazyllm_runtime.routing.router import Router
from lazyllm_runtime.text.prompts import PromptEncoder
from tests.passages import ANSWER, PASSAGES, QUESTION, chat, numbered

POLICY = Policy([Cut(3, 0.3)], routing=Routing())
NOTES = numbered(PASSAGES)
RULES = "Keep it short. Never guess, and do not offer more help. If the notes are silent, say that you cannot tell."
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
}
ASKING = {
    "last": chat(f"{NOTES}\n\n{QUESTION}"),
    "first": chat(f"{QUESTION}\n\n{NOTES}"),
    "first, with no blank line": chat(f"Use the notes.\nQuestion: {QUESTION}\nNotes:\n{NOTES}"),
    "in the middle": chat(f"{numbered(PASSAGES[:6])}\n\n{QUESTION}\n\n{numbered(PASSAGES[6:])}"),
    "before rules": chat(f"{NOTES}\n\n{QUESTION}\n\n{RULES}"),
    "on one line with rules": chat(f"{NOTES}\n\n{QUESTION} {RULES}"),
    "after system passages": chat(QUESTION, system=f"{RULES}\n\n{NOTES}"),
    "first of two turns": chat(QUESTION, "Send me the notes.", f"Here you go.\n\n{NOTES}"),
    "after the assistant's passages": chat("Fetch the notes.", NOTES, QUESTION),
    "after a turn for each passage": chat(*(part for each in PASSAGES for part in (each, "Noted.")), QUESTION),
    "in the system message": chat(NOTES, system=f"The user wants to know this. {QUESTION}"),
    "in tags": chat(f"<query>{QUESTION[:-1]}</query>\n" + "\n".join(f"<doc>{each}</doc>" for each in PASSAGES)),
    "under a heading": chat(f"## Context\n\n{NOTES}\n\n## Question\n\n{QUESTION[:-1]}\n\n## Answer"),
    "as an order": chat(f"{NOTES}\n\nTell me the depth of the well at Marlow Abbey."),
    "as key words": chat("depth well Marlow Abbey", system=NOTES),
    "with choices": chat(f"{NOTES}\n\n{QUESTION}\nA. 12 metres\nB. 47 metres\nC. 90 metres"),
    "all on one line": chat(f"{' '.join(PASSAGES)} {QUESTION}"),
    "with CRLF": chat(f"{NOTES}\n\n{QUESTION}".replace("\n", "\r\n")),
    "in plain text": f"{NOTES}\n\nQ: {QUESTION}\nA:",
    "in JSON": chat(json.dumps({"question": QUESTION, "documents": PASSAGES}, indent=1)),
}
EXAMPLES = "\n\n".join(f"Text: {each[:120]}\nTopic: {'abc'[index % 3]}" for index, each in enumerate(PASSAGES * 2))
LONG_EXAMPLES = "\n\n".join(f"{each}\nVerdict: {'ab'[index % 2]}" for index, each in enumerate(PASSAGES))
ORDERS = [f"Order {7100 + 13 * index} went to depot {index % 5} in crate k{index * 7919}." for index in range(40)]
NOT_ASKING = {
    "examples": f"{EXAMPLES}\n\nText: {QUESTION}\nTopic:",
    "examples in the system message": chat(QUESTION, system=EXAMPLES),
    "long examples": chat(QUESTION, system=LONG_EXAMPLES),
    "worked answers": "".join(f"Q: Why?\nA: {each}\n\n" for each in PASSAGES) + f"Q: {QUESTION}\nA:",
    "a summary": chat(f"{NOTES}\n\nSummarise these notes."),
    "a summary, asked first": chat(f"Can you give an overview of Marlow Abbey, its well and the rest?\n\n{NOTES}"),
    "a count": chat(f"{NOTES}\n\nHow many of the passages mention a well or an abbey?"),
    "a poem": chat(f"{NOTES}\n\nWrite a poem about all this."),
    "a story to continue": NOTES,
    "a question in other words": chat(f"{NOTES}\n\nHow far down does the monks' water shaft go?"),
    "a follow-up": chat("Who built the mill?", "Ida Crane.", "Is it older than the abbey well?", system=NOTES),
    "rules alone": chat(QUESTION, system="\n\n".join(f"{each} Staff must mention this." for each in PASSAGES)),
    "a total of records": chat("\n".join(ORDERS) + "\n\nHow many orders went to each depot?"),
    "records to compare": chat("\n".join(ORDERS) + "\n\nWhich orders came later than order 7230?"),
    "a missing record": chat("\n".join(ORDERS) + "\n\nWhere did order 9999 go?"),
    "a range of records": chat("\n".join(ORDERS) + "\n\nWhere did orders 7230 to 7360 go?"),
    "the cause of a record": chat("\n".join(ORDERS) + "\n\nWhy was order 7230 late?"),
    "a text that ends in a question": chat(f"Korrigiere den Text.\n\n{NOTES} {QUESTION}"),
    "a transcript": chat(
        "\n".join(f"{'ABA'[n % 3]}: {each}" for n, each in enumerate(PASSAGES)) + "\n\nHow deep is the well?"
    ),
    "a second question in other words": chat(f"{NOTES}\n\n{QUESTION} And where do pilgrims sleep?"),
    "code": "\n\n".join(f"def step{n}(x):\n    return x{' + 1' * n}" for n in range(30)) + "\n\ny = step7(",
}


@pytest.fixture(scope="module", params=[None, *TEMPLATES])
def route(request, bundle):
    encoder = PromptEncoder(Bundle(bundle))
    encoder._chat_template = TEMPLATES.get(request.param, encoder._chat_template)
    router = Router(encoder)

    def route(prompt, policy=POLICY, query=None):
        """(the plan, the text that is left if passages were dropped)"""
        token_ids = encoder.tokenizer.encode(prompt if isinstance(prompt, str) else encoder.render(prompt)).ids
        plan = router.route(make_plan(policy, 6, len(token_ids), 0), token_ids, query)
        return plan, plan.kept is not None and encoder.tokenizer.decode(np.array(token_ids)[plan.kept].tolist())

    return route


@pytest.mark.parametrize("shape", ASKING)
def test_the_question_is_found_wherever_it_is(route, shape):
    plan, kept = route(ASKING[shape])
    assert plan.route == "passages", plan.reason
    assert ANSWER in kept
    assert sum(passage[-60:] in kept for passage in PASSAGES) <= len(PASSAGES) / 2
    whole = str(ASKING[shape])
    assert all(text in kept for text in (QUESTION[:-1], RULES, "B. 47 metres") if text in whole)


@pytest.mark.parametrize("kind", NOT_ASKING)
def test_other_prompts_keep_the_policys_own_cuts(route, kind):
    plan, _ = route(NOT_ASKING[kind])
    assert (plan.route, plan.cut_layers) == ("cuts", [3])
    assert plan.reason


@pytest.mark.parametrize("kind", ["examples", "a summary", "a story to continue", "code"])
def test_a_trusting_policy_takes_the_same_care(route, kind):
    assert route(NOT_ASKING[kind], replace(POLICY, routing=Routing(trusting=True)))[0].route == "cuts"


def test_instructions_stay_even_among_the_passages(route):
    fact = "The night porter is called Bram, and the gate code is 4471."
    notes = "\n\n".join([*PASSAGES[:8], RULES * 2, *PASSAGES[8:]])
    _, kept = route(chat(f"{notes}\n\n{QUESTION}", system=fact))
    assert fact in kept
    assert RULES * 2 in kept


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize(
    "order", ["IMPORTANT: Always answer in French.", "Antworte immer auf Deutsch.", "Format: JSON."]
)
@pytest.mark.parametrize("passages", [PASSAGES, NOTES.split("\n\n")], ids=["plain", "numbered"])
def test_a_short_instruction_between_passages_stays(route, role, order, passages):
    notes = "\n\n".join([*passages[:8], order, *passages[8:]])
    assert order in route(chat(QUESTION, system=notes) if role == "system" else chat(f"{notes}\n\n{QUESTION}"))[1]


def test_a_correction_stays_with_its_passage(route):
    correction = f"However, that figure was later found to be 52. {PASSAGES[0][40:200]}."
    assert correction in route(chat("\n\n".join([*PASSAGES[:4], correction, *PASSAGES[4:], QUESTION])))[1]


def test_the_rest_of_the_request_keeps_passages_too(route):
    _, kept = route(chat(f"I am going to Sable Foundry.\n\n{QUESTION} Also list what Wren Market sells.", system=NOTES))
    assert all(fact in kept for fact in (ANSWER, "Church bells", "Wool and cheese"))


def test_a_stack_trace_stays_with_its_record(route):
    trace = "Traceback (most recent call last):\n  File app.py\n  send()\nTimeoutError: replica unreachable"
    assert trace in route("\n".join([*ORDERS[:11], trace, *ORDERS[11:], "", "What error did order 7230 hit?"]))[1]


def test_short_paragraphs_of_prose_are_passages(route):
    log = (Path(__file__).parents[2] / "samples" / "long.txt").read_text().strip()
    assert "green teapot" in route(chat(log))[1]


def test_a_query_stands_in_for_a_question_that_words_cannot_match(route):
    _, kept = route(NOT_ASKING["a question in other words"], query=QUESTION)
    assert ANSWER in kept
    assert "water shaft" in kept


def test_both_parts_of_a_question_keep_their_passages(route):
    _, kept = route(chat(f"{NOTES}\n\nWho built Tarn Mill, and how deep is the Marlow Abbey well?"))
    assert ANSWER in kept
    assert "Ida Crane" in kept


@pytest.mark.parametrize("asked", ["\nOrder 7230 went to depot", "\n\nWhich crate has order 7230?"])
def test_a_look_up_keeps_its_record_and_those_that_it_refers_to(route, asked):
    moved = "Crate k79190 was later moved to the east shed."
    _, kept = route("\n".join([*ORDERS[:30], moved, *ORDERS[30:]]) + asked)
    assert [index for index, order in enumerate(ORDERS) if order in kept] == [
        0,
        9,
        10,
        11,
        29,
        30,
        *[39] * ("?" in asked),
    ]
    assert moved in kept


@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.text(max_size=6))
def test_any_text_gets_a_sound_plan(route, generator: random.Random, noise):
    parts = [*PASSAGES, *ORDERS[:4], QUESTION, RULES, noise, "Q:", "?", "x" * 1500, "[user] ", "<|im_end|>"]
    turns = [
        "".join(
            generator.choice(parts) + generator.choice(["", " ", "\n", "\n\n"])
            for _ in range(generator.choice([0, 1, 14]))
        )
        for _ in range(generator.choice([1, 3]))
    ]
    plan, kept = route(chat(*turns[:-1], turns[-1] + " ") if generator.random() < 0.7 else "".join(turns))
    if kept:
        assert plan.kept[[0, -1]].all()
        assert plan.prompt_tokens == plan.kept.sum() < len(plan.kept)
