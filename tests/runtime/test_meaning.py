"""How the planner uses a reranker's scores. tests/test_real_model.py tries a trained one."""

from dataclasses import replace

import pytest

from lazyllm_runtime.planning.scorers.base import Scoring
from lazyllm_runtime.planning.scorers.meaning import MeaningScorer
from lazyllm_runtime.pruning.policy import Routing
from tests.passages import ANSWER, PASSAGES, QUESTION, chat, numbered
from tests.planners import POLICY, KnowingReranker, Planning, call, result

NOTES = numbered(PASSAGES)
REWORDED = "How far down does the monks' shaft go?"


@pytest.fixture
def reranker():
    return KnowingReranker({REWORDED: ANSWER, QUESTION: ANSWER, "Marlow Abbey. How deep": ANSWER})


@pytest.fixture
def planning(bundle, reranker):
    return Planning(bundle, scorer=MeaningScorer(reranker, remembers=True))


def test_a_reworded_question_finds_its_passage(planning):
    found = planning(chat(f"{NOTES}\n\n{REWORDED}"))
    assert [index for index, stays in enumerate(found.kept) if stays] == [3]
    assert found.passages[3].score > 0.5 > max(each.score for each in found.passages if not each.kept)


def test_passages_are_not_read_once_the_answer_is_clear(planning, reranker):
    assert ANSWER in planning(chat(f"{NOTES}\n\n{QUESTION}")).text
    assert len(reranker.read) == 2


def test_a_short_follow_up_is_read_with_the_turn_before(planning):
    found = planning(chat("Tell me of Marlow Abbey.", "It is old.", "How deep?", system=NOTES))
    assert (found.route, ANSWER in found.text) == ("passages", True)


def test_no_passage_is_read_if_the_system_message_has_the_answer(planning, reranker):
    found = planning(chat(f"{NOTES}\n\nWhat is the gate code?", system="You guard a house. The gate code is 4471."))
    assert (found.route, reranker.read) == ("cuts", [])


@pytest.mark.parametrize(
    ("question", "reason"),
    [("Where do pilgrims sleep?", "weakly"), ("ውሃው የት ነው?", "script"), (f"{REWORDED} Who feeds pilgrims?", "weakly")],
)
def test_in_doubt_everything_stays(planning, question, reason):
    found = planning(chat(f"{NOTES}\n\n{question}"))
    assert (found.route, reason in found.reason) == ("cuts", True)


def test_a_passage_in_an_unknown_script_or_with_a_named_identifier_stays(planning):
    passages = [*PASSAGES[:8], "ውሃው " * 70, f"{PASSAGES[8]} Its plot is zx90417.", *PASSAGES[9:]]
    found = planning(chat(f"{numbered(passages)}\n\n{REWORDED} My plot is zx90417."))
    assert [index for index, stays in enumerate(found.kept) if stays] == [3, 8, 9]


def test_scores_are_remembered_only_under_the_same_salt(planning, reranker):
    counts = []
    for salt in 1, 1, 2:
        planning(chat(f"{NOTES}\n\n{QUESTION}"), scoring=Scoring(salt=salt))
        counts.append(len(reranker.read))
    assert counts == [2, 2, 4]


def test_a_lower_threshold_never_keeps_less(planning):
    routings = [Routing(threshold=0.9), Routing(), Routing(least_chance=0.001), Routing(threshold=1e-9)]
    counts = [sum(planning(chat(f"{NOTES}\n\n{QUESTION}"), replace(POLICY, routing=each)).kept) for each in routings]
    assert (counts[0], counts[-2:], counts) == (1, [12, 12], sorted(counts))


@pytest.mark.parametrize(("min_keep", "cuts"), [(150, [3]), (250, []), (5000, []), (None, [])])
def test_what_stays_goes_through_the_cuts(planning, min_keep, cuts):
    policy = replace(POLICY, min_prompt_tokens=2000, routing=Routing(min_keep=min_keep))
    plan = planning(chat(f"{NOTES}\n\n{QUESTION}"), policy).prompt.plan
    assert 300 <= plan.prompt_tokens < 500
    assert (plan.route, plan.cut_layers, plan.revives) == ("passages", cuts, bool(cuts))


def test_a_later_question_that_matches_weakly_brings_back_the_likeliest(bundle):
    reranker = KnowingReranker({QUESTION: ANSWER})
    strong = reranker.scores
    reranker.scores = lambda asked, own, check: strong(asked, own) + 3 * ("fruit" in asked and "Pears" in own[0])
    searched = [*chat(QUESTION), call(1, query=QUESTION), result(1, NOTES), {"role": "assistant", "content": "47."}]
    found = Planning(bundle, scorer=MeaningScorer(reranker))([*searched, *chat("Can I pick fruit nearby?")])
    assert (ANSWER in found.text, "Pears" in found.text, sum(found.kept) < 5) == (True, True, True)
