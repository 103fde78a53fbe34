"""Decode rows share their calls with a prefill's, so that the weights are read once for both."""

import pytest

from tests.checkpoints import LAYERS, random_prompt
from tests.engines import ManualRun, record_calls, tune
from tests.plugins.operators import needs_operators
from tests.schedules import cuts

pytestmark = needs_operators


@pytest.mark.parametrize("policy", ["dense", {"cuts": cuts((3, 0.25))}], ids=["dense", "cuts"])
def test_every_chunk_of_a_prefill_rides_with_the_decode_rows(llm, monkeypatch, policy):
    jobs = [(random_prompt(5, 1), 30, "dense"), (random_prompt(6, 2), 30, "dense"), (random_prompt(100), 4, policy)]
    expected = [llm.generate(*job, speculate="off").token_ids for job in jobs]
    tune(llm, monkeypatch, prefill_rows=16)
    run = ManualRun(llm)
    generations = [run.add(*job, speculate="off") for job in jobs[:2]]
    while not all(each.generated for each in generations):
        run.scheduler.step()
    calls = record_calls(llm, monkeypatch)
    generations.append(run.add(*jobs[2], speculate="off"))
    while not generations[2].generated:
        run.scheduler.step()
    assert [rows for layers, rows in calls if layers.start == 0] == [[1, 1, 4], *[[1, 1, 16]] * 6]
    if policy == "dense":
        assert sum(len(layers) for layers, _ in calls) == 7 * LAYERS
    run.finish()
    assert [each.generated for each in generations] == expected


def test_a_prefill_alone_keeps_its_large_chunks(llm, monkeypatch):
    tune(llm, monkeypatch, prefill_rows=16)
    calls = record_calls(llm, monkeypatch)
    llm.generate(random_prompt(100), 1, "dense")
    assert {tuple(rows) for _, rows in calls} == {(100,)}
