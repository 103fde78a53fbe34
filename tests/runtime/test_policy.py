import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lazyllm_runtime import Cut, LazyLLMError, Policy
from lazyllm_runtime.policy import kept_count, resolve_policy
from tests.schedules import cuts
from tests.strategies import json_values

PAPER = {"cuts": cuts((9, 0.5), (19, 0.25))}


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
    ],
)
def test_a_bad_policy_names_the_field(policy, message):
    with pytest.raises(LazyLLMError, match=message):
        resolve_policy(policy, 30)


@given(json_values | st.builds(lambda *pair: {"cuts": cuts(pair)}, json_values, json_values))
def test_anything_is_a_valid_policy_or_a_clear_error(value):
    with suppress(LazyLLMError):
        assert all(0 <= cut.layer < 30 and 0 < cut.keep <= 1 for cut in resolve_policy(value, 30).cuts)
