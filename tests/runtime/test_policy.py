import json
from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lazyllm_runtime import Cut, LazyLLMError, Policy
from lazyllm_runtime.pruning import policy_names
from lazyllm_runtime.pruning.policy import kept_count, policy_to_json
from tests.schedules import cuts, random_policy
from tests.strategies import json_values

PAPER = {"cuts": cuts((9, 0.5), (19, 0.25))}


def resolve_policy(policy, layers, **stored):
    policies = {name: SimpleNamespace(policy=content) for name, content in stored.items()}
    shape = SimpleNamespace(layers=layers, heads=9)
    return policy_names.resolve_policy(
        policy, SimpleNamespace(shape=shape, policies=policies, vision=None, registers={}, recurrences=[])
    )


def scored(**scorer):
    return PAPER | {"scorers": [scorer]}


@pytest.mark.parametrize(
    ("layers", "expected"),
    [(30, [(9, 0.5), (19, 0.25)]), (32, [(9, 0.5), (20, 0.25)]), (3, [(0, 0.5), (1, 0.25)]), (2, [(0, 0.5)]), (1, [])],
)
def test_paper_cuts_at_the_thirds(layers, expected):
    assert resolve_policy("paper", layers) == Policy([Cut(*pair) for pair in expected])


def test_every_spelling_gives_the_same_policy(tmp_path):
    path = tmp_path / "policy.json"
    path.write_bytes(b"\xef\xbb\xbf\r\n" + json.dumps(PAPER, indent=1).replace("\n", "\r\n\r\n").encode())
    for spelling in PAPER, json.dumps(PAPER), path, str(path), {"cuts": PAPER["cuts"][::-1]}:
        assert resolve_policy(spelling, 30) == resolve_policy("paper", 30)


@pytest.mark.parametrize(("keep", "tokens", "kept"), [(0.07, 100, 7), (0.5, 7, 4), (1e-9, 5, 1), (1, 9, 9)])
def test_keep_rounds_up_exactly(keep, tokens, kept):
    assert kept_count(Cut(0, keep), tokens) == kept


def test_past_the_taper_four_times_the_prompt_keeps_twice_the_tokens():
    assert [kept_count(Cut(0, 0.5), tokens, 100) for tokens in (60, 100, 400, 1600)] == [30, 50, 100, 200]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"cuts": [], "scorer": "x"}, "unknown field 'scorer'"),
        ({"cuts": [{"layer": 1, "kep": 0.5}]}, r"cuts\[0\] has an unknown field 'kep'"),
        ({"cuts": [{"layer": 1}]}, "lacks the field 'keep'"),
        ({}, "lacks the field 'cuts'"),
        ({"cuts": 3}, "cuts must be a list"),
        ({"cuts": cuts((30, 0.5))}, "layer 30.*0 to 29"),
        ({"cuts": cuts((-1, 0.5))}, "layer"),
        ({"cuts": cuts((1.5, 0.5))}, "layer"),
        ({"cuts": cuts((1, 0.5), (1, 0.4))}, "twice at layer 1"),
        ({"cuts": cuts((1, 0.2), (2, 0.4))}, "keep rises"),
        *[({"cuts": cuts((1, keep))}, "keep") for keep in (0, 1.5, "0.5", True, float("nan"), 10**400)],
        ("papr", "'papr'.*'dense', 'paper'"),
        ("", "no policy"),
        ('{"cuts": [}', "not valid JSON.*line 1"),
        ('{"cuts": [], "cuts": []}', "'cuts' twice"),
        pytest.param('{"cuts":' + "[" * 10**5, "nested too deeply", id="deep"),
        (7, "must be an object"),
        ("retrieval", "lazyllm-calibrate"),
        (scored(kind="luck"), "kind.*'luck'"),
        (scored(head=[1, 2]), r"scorers\[0\] has an unknown field 'head'"),
        (scored(heads=[1, 2]), "pairs"),
        (scored(heads=[[1, 9]]), r"\[1, 9\].*heads 0 to 8"),
        (scored(heads=[[1, 0], [30, 0]]), r"\[30, 0\].*layers are 0 to 29"),
        (scored(heads=[[10, 0]]), "cuts at layer 9, before"),
        (scored(kind="overlap", window=8, heads=[[1, 0]]), "no heads"),
        (scored(kind="overlap"), "window"),
        (scored(window=33), "window must be at most 32"),
        (scored(pool=4), "pool must be odd"),
        (scored(pool=5, shift=3), "shift must be at most 2"),
        (scored(weight=0), "weight"),
        (PAPER | {"scorers": [{}] * 65}, "limit is 64"),
        *[(PAPER | {name: -1}, name) for name in ("protect_first", "protect_last", "revive", "min_keep", "taper_from")],
        (PAPER | {"min_prompt_tokens": None}, "min_prompt_tokens"),
    ],
)
def test_a_bad_policy_names_the_field(policy, message):
    with pytest.raises(LazyLLMError, match=message):
        resolve_policy(policy, 30)


@given(json_values | st.builds(lambda *pair: {"cuts": cuts(pair)}, json_values, json_values))
def test_anything_is_a_valid_policy_or_a_clear_error(value):
    with suppress(LazyLLMError):
        assert all(0 <= cut.layer < 30 and 0 < cut.keep <= 1 for cut in resolve_policy(value, 30).cuts)


@given(st.sampled_from(["kind", "heads", "window", "pool", "shift", "weight"]), json_values)
def test_anything_is_a_valid_scorer_or_a_clear_error(name, value):
    with suppress(LazyLLMError):
        (scorer,) = resolve_policy(scored(**{name: value}), 30).scorers
        assert scorer.pool % 2 == 1
        assert 1 <= scorer.window <= 32


@pytest.mark.parametrize("seed", range(10))
def test_a_policy_survives_being_written(seed):
    policy = resolve_policy(random_policy(seed), 30)
    assert resolve_policy(json.dumps(policy_to_json(policy)), 30) == policy


def test_stored_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = {"default": {"cuts": cuts((20, 0.3))}, "retrieval": {"cuts": cuts((3, 0.3))}, "old": {"cuts": 1}}
    assert resolve_policy("default", 30) == Policy()
    assert resolve_policy("default", 30, **stored) == Policy([Cut(20, 0.3)])
    (tmp_path / "retrieval").mkdir()
    assert resolve_policy("retrieval", 30, **stored) == Policy([Cut(3, 0.3)])
    with pytest.raises(LazyLLMError, match=r"'old' is unusable.*lazyllm-calibrate"):
        resolve_policy("old", 30, **stored)
    (tmp_path / "old").write_text(json.dumps(PAPER))
    assert resolve_policy("old", 30, **stored) == resolve_policy("paper", 30)
