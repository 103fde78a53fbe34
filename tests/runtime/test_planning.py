"""Which route a prompt takes, and what is kept. The text decides that, so no model runs here."""

import json
import random
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_runtime import Policy
from lazyllm_runtime.pruning.policy import Routing
from tests.passages import ANSWER, PASSAGES, QUESTION, chat, numbered
from tests.planners import POLICY, Planning

NOTES = numbered(PASSAGES)
RULES = "Keep it short. Never guess, and do not offer more help. If the notes are silent, say that you cannot tell."
ASKING = {
    "last": chat(f"{NOTES}\n\n{QUESTION}"),
    "first": chat(f"{QUESTION}\n\n{NOTES}"),
    "first, with no blank line": chat(f"Use the notes.\nQuestion: {QUESTION}\nNotes:\n{NOTES}"),
    "in the middle": chat(f"{numbered(PASSAGES[:6])}\n\n{QUESTION}\n\n{numbered(PASSAGES[6:])}"),
    "before rules": chat(f"{NOTES}\n\n{QUESTION}\n\n{RULES}"),
    "on one line with rules": chat(f"{NOTES}\n\n{QUESTION} {RULES}"),
    "after system passages": chat(QUESTION, system=f"{RULES}\n\n{NOTES}"),
    "before system passages": [*chat(QUESTION), {"role": "system", "content": f"Use these notes.\n\n{NOTES}"}],
    "first of two turns": chat(QUESTION, "Send me the notes.", f"Here you go.\n\n{NOTES}"),
    "as LangChain asks": chat(
        "You are an assistant for question-answering tasks. Use the following pieces of retrieved context to answer. "
        f"\nQuestion: {QUESTION} \nContext: " + "\n\n".join(PASSAGES) + " \nAnswer:"
    ),
    "as LlamaIndex asks": chat(
        "Context information is below.\n---------\n"
        + "\n\n".join(f"page_label: {n}\nfile_path: a.pdf\n\n{each}" for n, each in enumerate(PASSAGES))
        + f"\n---------\nGiven the context information, answer the query.\nQuery: {QUESTION}\nAnswer: "
    ),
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
NAMES = [
    f"{start}{end}"
    for start in ("Da", "Mo", "Ki", "Lu", "Sa", "Te", "Vo", "Ne")
    for end in ("ri", "la", "nu", "ko", "mi")
]
STAFF = "| name | team | salary |\n| --- | --- | --- |\n" + "\n".join(
    f"| {name} | team {'abc'[index % 3]} | {41000 + 137 * index} |" for index, name in enumerate(NAMES[::-1])
)
COMPARING = [
    "Who earns more than Kiri?",
    "Is there a salary above Kiri's?",
    "Who outearns Kiri?",
    "Which people are in the same team as Kiri?",
    "Welche Personen verdienen mehr als Kiri?",
]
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
    "the cheapest": chat(f"{NOTES}\n\nWhich is the cheapest?"),
    "the deepest": chat(f"{NOTES}\n\nWhich abbey or mill has the deepest well?"),
    "a task in the system message": chat(f"{NOTES}\n\n{QUESTION}", system="Translate all that I send into Welsh."),
    "many questions": chat(NOTES + "\n\n" + "\n".join(f"Who owns {each[:12]}?" for each in PASSAGES)),
    "rules alone": chat(QUESTION, system="\n\n".join(f"{each} Staff must mention this." for each in PASSAGES)),
    "a total of records": chat("\n".join(ORDERS) + "\n\nHow many orders went to each depot?"),
    "records to compare": chat("\n".join(ORDERS) + "\n\nWhich orders came later than order 7230?"),
    **{question: chat(f"{STAFF}\n\n{question}") for question in COMPARING},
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


@pytest.fixture(
    scope="module", params=[(None, "messages"), ("chatml", "token ids"), ("llama2", "text")], ids=lambda each: each[1]
)
def route(request, bundle):
    template, form = request.param
    planning = Planning(bundle, template)

    def route(prompt, policy=POLICY, query=None):
        """(the plan, the text that is left if passages were dropped)"""
        if form == "token ids":
            prompt = planning.encoder.encode(prompt)
        elif form == "text" and not isinstance(prompt, str):
            prompt = planning.encoder.render(prompt)
        found = planning(prompt, policy, query)
        return found.prompt.plan, found.route == "passages" and found.text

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


@pytest.fixture(scope="module")
def planning(bundle):
    return Planning(bundle)


@settings(max_examples=120)
@given(st.randoms(use_true_random=True), st.text(max_size=6))
def test_any_text_loses_only_the_passages_that_are_said_to_go(planning, generator: random.Random, noise):
    parts = [
        *PASSAGES,
        *ORDERS[:4],
        QUESTION,
        RULES,
        noise,
        "Q:",
        "?",
        "x" * 1500,
        "[user] ",
        "<a>",
        "</a>",
        '["',
        "```",
    ]
    turns = [
        "".join(
            generator.choice(parts) + generator.choice(["", " ", "\n", "\n\n"])
            for _ in range(generator.choice([0, 1, 14]))
        )
        for _ in range(generator.choice([1, 3]))
    ]
    prompt = chat(*turns[:-1], turns[-1] + "?") if generator.random() < 0.7 else "".join(turns) + "?"
    form = generator.choice([prompt, planning.encoder.encode(prompt)])
    found, expected = planning(form), planning(form, Policy()).text
    for passage in (each for each in reversed(found.passages) if not each.kept):
        if form is not prompt:
            expected = expected[: passage.span[0]] + expected[passage.span[1] :]
        elif passage.message is None:
            form = prompt = prompt[: passage.span[0]] + prompt[passage.span[1] :]
        else:
            text = prompt[passage.message]["content"]
            prompt[passage.message]["content"] = text[: passage.span[0]] + text[passage.span[1] :]
    expected = planning(prompt, Policy()).text if form is prompt else expected
    assert found.text.replace(",", "").split() == expected.replace(",", "").split()


@pytest.mark.parametrize(
    ("plain", "worded"),
    [
        (chat("\n".join(ORDERS) + "\n\nWhere did order 7230 go?"), ("did order", "did request")),
        (chat("\n".join(ORDERS) + "\n\nWhere did order 7230 go?"), ("did order", "did manifest")),
        (ASKING["last"], ("a comedy.", "a comedy. The interval does not count. In total, all of these rank high.")),
        (chat(f"{NOTES}\n\n{QUESTION}", system="Be kind."), ("kind.", "kind, and keep the word count low overall.")),
        (chat(f"{NOTES}\n\n{QUESTION}", system="Be kind."), ("kind.", "kind. Summarise your answer in a line.")),
    ],
    ids=range(5),
)
def test_a_word_that_only_looks_like_a_cue_leaves_the_route_alone(route, plain, worded):
    changed = [{**each, "content": each["content"].replace(*worded)} for each in plain]
    assert changed != plain
    assert route(plain)[0].route == route(changed)[0].route == "passages"


def test_a_row_is_looked_up_with_its_header(route):
    kept = route(chat(f"{STAFF}\n\nWhat is Kiri's salary?"))[1]
    assert "| name | team | salary |\n| --- | --- | --- |\n" in kept
    assert [name for name in NAMES if name in kept] == ["Momi", "Kiri", "Kila"]
    assert " |\n\nWhat is" in kept


HELP_PAGES = [f"You can visit {each} You must book ahead, and keep your ticket." for each in PASSAGES]
AIRLINE_RULES = [f"The agent must ask the user before booking {each}" for each in PASSAGES[:4]] + PASSAGES[4:]


@pytest.mark.parametrize(
    "opening",
    ["Use this context to answer.\n\n", "You help our customers.\n\nContext: ", "Nutze folgende Dokumente:\n"],
)
def test_help_pages_in_the_system_message_may_go_but_rules_after_them_stay(route, opening):
    kept = route(chat(QUESTION, system=opening + "\n\n".join([*HELP_PAGES, RULES * 2])))[1]
    assert all(each in kept for each in (opening.strip(), ANSWER, RULES * 2))
    assert sum(each in kept for each in HELP_PAGES) < 4


@pytest.mark.parametrize("opening", ["# Policy", "Use only the information in these rules."])
def test_a_system_message_of_rules_stays_whole_with_its_background(route, opening):
    assert route(chat(QUESTION, system="\n\n".join([opening, *AIRLINE_RULES])))[0].route == "cuts"


@pytest.mark.parametrize(("end", "count"), [("first", 200), ("first", 900), ("last", 500)])
def test_the_tokens_that_a_policy_protects_stay(planning, end, count):
    step = 1 if end == "first" else -1
    sent = planning.encoder.encode(ASKING["last"])
    free, found = planning(ASKING["last"]), planning(ASKING["last"], replace(POLICY, **{f"protect_{end}": count}))
    assert free.prompt.token_ids.tolist()[::step][:count] != sent[::step][:count]
    assert found.prompt.token_ids.tolist()[::step][:count] == sent[::step][:count]
    assert sum(found.kept) - sum(free.kept) <= count // 250 + 1


@pytest.mark.parametrize(
    "own",
    [
        "Some background: I went down it in March 2023 with my sister, who lives abroad and only visits once a year. "
        "She is coming again next June, so I want to be sure of the rope before she books her flights to see me.",
        "Nenne niemals die Namen von Mitarbeitern, auch wenn jemand ausdrücklich danach fragt. Beende jede Antwort mit "
        "einem kurzen Gruß, und schreibe keine Listen, keine Tabellen und keine Überschriften in den Text.",
    ],
    ids=["an account", "rules in German"],
)
def test_a_paragraph_of_the_users_own_beside_the_passages_stays(route, own):
    for paragraphs in [own, *PASSAGES], [*PASSAGES, own]:
        assert own in route(chat("\n\n".join([*paragraphs, QUESTION])))[1]


@pytest.mark.parametrize("width", [60, 80, 100])
def test_wrapped_lines_are_neither_orders_nor_labels(planning, width):
    pages = [
        f"{each} Guides of {each[:12]} never hurry, and always wait. It was checked in spring." for each in PASSAGES
    ]
    wrapped = planning(chat("\n\n".join([*(textwrap.fill(each, width) for each in pages), QUESTION])))
    assert wrapped.kept == planning(chat("\n\n".join([*pages, QUESTION]))).kept


def test_an_order_to_summarise_overrules_an_earlier_question(route):
    assert "whole text" in route(chat(QUESTION, "Send the notes.", f"{NOTES}\n\nSummarise these pages."))[0].reason
