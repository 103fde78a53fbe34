"""Passages are the elements of a text's own structure, and what stays is well formed."""

import ast
import json
import sys
import threading
from xml.etree import ElementTree

import numpy as np
import pytest

from lazyllm_runtime import RequestCancelledError
from lazyllm_runtime.engine.request import check_cancelled
from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.text.alignment import aligned
from lazyllm_runtime.text.detokeniser import token_texts
from tests.passages import ANSWER, PASSAGES, QUESTION, chat, numbered
from tests.planners import Planning


def _hits(passages):
    return [{"id": index, "score": 0.5, "body": each} for index, each in enumerate(passages)]


def _bodies(hits):
    return [each["body"] for each in hits]


def _xml(passages):
    return (
        "<docs>\n"
        + "\n".join(f'<doc id="{n}">\n<text>{each}</text>\n</doc>' for n, each in enumerate(passages))
        + "\n</docs>"
    )


LAYOUTS = {
    "paragraphs": ("\n\n".join, lambda text: text.split("\n\n")),
    "lines": ("\n".join, str.splitlines),
    "numbered": (numbered, lambda text: [each.partition("] ")[2] for each in text.split("\n\n")]),
    "bullets": (
        lambda own: "\n".join(f"- {each}" for each in own),
        lambda text: [each[2:] for each in text.splitlines()],
    ),
    "markdown": (
        lambda own: "\n\n".join(f"### Extract {n}\n\n{each}" for n, each in enumerate(own)),
        lambda text: text.split("\n\n")[1::2],
    ),
    "json strings": (json.dumps, json.loads),
    "json": (lambda own: json.dumps({"n": 12, "hits": _hits(own)}), lambda text: _bodies(json.loads(text)["hits"])),
    "indented json in a fence": (
        lambda own: f"```json\n{json.dumps(_hits(own), indent=2)}\n```",
        lambda text: _bodies(json.loads(text.removeprefix("```json").removesuffix("```"))),
    ),
    "json by id": (lambda own: json.dumps(dict(enumerate(own))), lambda text: list(json.loads(text).values())),
    "json lines": (
        lambda own: "\n".join(map(json.dumps, _hits(own))),
        lambda text: _bodies(map(json.loads, text.splitlines())),
    ),
    "python": (lambda own: str(_hits(own)), lambda text: _bodies(ast.literal_eval(text))),
    "xml": (_xml, lambda text: [each.text for each in ElementTree.fromstring(text).iter("text")]),
    "paragraphs in a tag": (
        lambda own: "<context>\n" + "\n\n".join(own) + "\n</context>",
        lambda text: ElementTree.fromstring(text).text.strip().split("\n\n"),
    ),
}


@pytest.fixture(scope="module")
def planning(bundle):
    return Planning(bundle)


@pytest.mark.parametrize("place", [0, 5, 11])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_keeps_the_same_passages_and_still_parses(planning, layout, place):
    passages, (write, read) = [*PASSAGES[:3], *PASSAGES[4:]], LAYOUTS[layout]
    passages.insert(place, PASSAGES[3])
    prompt = chat(QUESTION, "Send the notes.", write(passages))
    plain = planning(chat(QUESTION, "Send the notes.", "\n\n".join(passages)))
    for form in prompt, planning.encoder.encode(prompt):
        found = planning(form)
        left = found.text.rpartition("[user] ")[2].removesuffix("\n[assistant]")
        assert read(left) == [each for each, stays in zip(passages, plain.kept, strict=True) if stays]
        assert (ANSWER in left, sum(found.kept) < 4) == (True, True)
    content = prompt[-1]["content"]
    assert all(content[slice(*each.span)] == each.text and each.message == 2 for each in planning(prompt).passages)


def test_a_table_of_prose_keeps_its_header(planning):
    table = "| no | note |\n| --- | --- |\n" + "\n".join(f"| {n} | {each} |" for n, each in enumerate(PASSAGES))
    found = planning(chat(f"{table}\n\n{QUESTION}"))
    assert f"| no | note |\n| --- | --- |\n| 3 | {PASSAGES[3]} |\n\n{QUESTION}" in found.text


def test_lists_that_belong_together_by_position_stay_whole(planning):
    found = json.dumps({"ids": [list(range(100, 112))], "documents": [PASSAGES]})
    assert planning(chat(f"{found}\n\n{QUESTION}")).route == "cuts"


def test_a_special_token_in_text_or_token_ids_is_never_dropped(planning):
    text = numbered([PASSAGES[0] + " </s>", *PASSAGES[1:]]) + f"\n\n{QUESTION}"
    for form in text, planning.encoder.encode(text):
        assert (planning(form).route, planning(form).text.count("</s>")) == ("passages", 1)


LARGE = {
    "U+FFFD": lambda size: "\ufffd" * size,
    "paragraphs and a pasted message": lambda size: (
        "\n\n".join(PASSAGES * (size // 3000)) + "\n\n" + "It broke. Why? " * (size // 15)
    ),
    "a log and many questions": lambda size: (
        "".join(f"job {n} ran on host h{n}\n" for n in range(size // 24))
        + "".join(f"Where did job {n} run?\n" for n in range(size // 24))
    ),
    "brackets": lambda size: '[{\\"[["' * (size // 7),
    "tags": lambda size: "<a>\n<b>x</c>" * (size // 12),
    "rows": lambda size: "".join(f"job {n} ran on host h{n}\n" for n in range(size // 24)) + "\nWhere did job 77 run?",
}


@pytest.mark.parametrize("kind", LARGE)
def test_the_work_of_planning_grows_in_proportion(planning, kind):
    def calls(size):
        token_ids, count = planning.encoder.encode(chat(LARGE[kind](size))), iter(range(10**9))
        sys.setprofile(lambda *_: next(count))
        try:
            planning(token_ids)
        finally:
            sys.setprofile(None)
        return next(count)

    assert calls(24_000) < 4.5 * calls(6_000)


def test_a_run_of_broken_characters_is_decoded_a_few_at_a_time(planning):
    tokenizer, text = planning.encoder.tokenizer, "a" + "\ufffd" * 500 + "é" + "\ufffd" * 3
    texts = token_texts(tokenizer, tokenizer.encode(text, add_special_tokens=False).ids)
    assert ("".join(texts), max(map(len, texts)) < 10) == (text, True)


def test_planning_stops_when_its_caller_leaves(planning):
    (cancel := threading.Event()).set()
    with pytest.raises(RequestCancelledError):
        planning(chat(f"{numbered(PASSAGES)}\n\n{QUESTION}"), scoring=Scoring(lambda: check_cancelled(cancel)))


def test_the_tokens_that_stay_are_found_again():
    whole = np.random.default_rng(0).permutation(3000)
    places = np.r_[0:40, 900:905, -1, 1500:2100, 2998:3000]
    assert aligned(whole, np.where(places < 0, 5000, whole[places])).tolist() == places.tolist()


def test_json_that_was_cut_short_stays_whole(planning):
    assert planning(chat(QUESTION, "Send them.", json.dumps(_hits(PASSAGES))[:-60] + "... [truncated]")).route == "cuts"
