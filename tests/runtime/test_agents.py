"""A chat with tools keeps its markers, definitions and calls, and its decisions hold from turn to turn."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_runtime.planning.structure.brackets import string_values
from tests.passages import ANSWER, PASSAGES, QUESTION, chat, numbered
from tests.planners import POLICY, TEMPLATES, Planning, call, result

TOOLS = [{"type": "function", "function": {"name": "search", "description": PASSAGES[0], "parameters": {}}}]
HITS = json.dumps({"hits": [{"body": each} for each in PASSAGES]})
SEARCHED = [*chat(QUESTION), call(1, query="Marlow Abbey well"), result(1, HITS)]
STOPPED = "order stopped, do not refund"


@pytest.fixture(scope="module", params=[None, *TEMPLATES])
def planning(request, bundle):
    return Planning(bundle, request.param)


def _dropped(found):
    return {(each.message, each.span) for each in found.passages if not each.kept}


def _without_passages(text):
    """All that is left of a prompt once the lists of hits are emptied."""
    return re.sub(r'(hits\\?": \[).*?\]', r"\1]", text)


@pytest.mark.parametrize("content", [HITS, numbered(PASSAGES), "\n\n".join(PASSAGES)], ids=range(3))
def test_only_passages_go_and_a_short_result_stays(planning, content):
    messages = [*SEARCHED[:2], result(1, content), call(2, "status", order=7), result(2, STOPPED)]
    sent = planning.encoder.encode(messages, chat={"tools": TOOLS})
    is_quoted = "[TOOLS]" in planning(sent).text  # Once rendered, such a result is one JSON string.
    for found, is_split in (planning(messages, tools=TOOLS), True), (planning(sent), not is_quoted):
        assert (found.route == "passages") == is_split
        assert all(each in found.text for each in (ANSWER, STOPPED, "Marlow Abbey well", '"order": 7', PASSAGES[0]))
        assert (PASSAGES[1] not in found.text) == is_split


def test_a_later_question_brings_back_only_what_it_needs(planning):
    def kept_after(text):
        return planning([*SEARCHED, {"role": "assistant", "content": "47 metres."}, *chat(text)]).kept

    first = planning(SEARCHED).kept
    assert kept_after("Thanks, go on.") == kept_after("Yes") == first
    assert kept_after("What was cast at Sable Foundry?") == [each or index == 10 for index, each in enumerate(first)]
    assert all(kept_after("Summarise all of those."))


def test_a_result_is_judged_by_its_calls_arguments_too(planning):
    found = planning([*chat("Yes, please."), call(1, query="Ketter Canal locks"), result(1, HITS)])
    assert ("Nine locks" in found.text, ANSWER in found.text) == (True, False)


def test_a_short_list_of_records_stays_whole(planning):
    flights = json.dumps([{"flight": f"HAT{n}00", "from": "ATL", "to": "LGA", "price": 100 + n} for n in range(20)])
    assert planning([*chat("Move me from HAT300."), call(1, to="LGA"), result(1, flights)]).route == "cuts"


@pytest.mark.parametrize("policy", [POLICY, replace(POLICY, routing=None)], ids=["routed", "cuts"])
@pytest.mark.parametrize("marked", [0, 2, 3])
def test_no_route_drops_any_of_a_message_that_is_not_to_be_pruned(planning, policy, marked):
    messages = [*chat(numbered(PASSAGES[:5]) + f"\n\n{QUESTION}"), *SEARCHED[1:], result(1, " ".join(PASSAGES[5:]))]
    messages[marked] = {**messages[marked], "prune": False}
    found = planning(messages, policy)
    droppable = found.prompt.token_ids[found.prompt.plan.candidates] if found.prompt.plan.cut_layers else []
    outside = found.text.replace(planning.encoder.tokenizer.decode(list(droppable), skip_special_tokens=False), "", 1)
    content = messages[marked]["content"]
    assert content in outside or json.dumps(content)[1:-1] in outside
    assert found.prompt.plan.prefill_work < 6 * len(found.prompt.sent_ids)


@settings(max_examples=12)
@given(st.randoms(use_true_random=False))
def test_an_agents_prompt_stays_whole_and_its_past_stays_put(planning, generator):
    policy = replace(POLICY, min_prompt_tokens=generator.choice([0, 5000]))
    system = generator.choice([None, "You book visits. Never guess."])
    messages, before = chat(QUESTION, system=system), set()
    for number in range(1, 5):
        if number > 1 and generator.random() < 0.3:
            messages += [{"role": "assistant", "content": "Done."}, *chat(f"And {generator.choice(PASSAGES)[:12]}?")]
            before = _dropped(planning(messages, policy, tools=TOOLS))
        hits = [{"body": each} for each in generator.sample(PASSAGES, generator.choice([1, 5, 12]))]
        content = generator.choice([json.dumps({"hits": hits}), STOPPED])
        messages = [*messages, call(number, query=generator.choice(PASSAGES)[:12]), result(number, content)]
        found = planning(messages, policy, tools=TOOLS)
        whole = planning(messages, replace(POLICY, routing=None), tools=TOOLS).text
        assert _without_passages(found.text) == _without_passages(whole)
        for listed in re.findall(r'hits\\?": (\[.*?\])', found.text):
            assert json.loads(listed.replace('\\"', '"'))
        assert {each for each in _dropped(found) if each[0] < len(messages) - 2} == before
        before = _dropped(found)


def test_half_of_a_surrogate_pair_in_a_calls_arguments_is_not_passed_on():
    assert string_values(r'{"query": "well \ud83d"}') == ["well ?"]
