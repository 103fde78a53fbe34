"""Keys and values in float16 and int8: the rows, and the kernels that read them."""

from itertools import product

import numpy as np
import pytest

from lazyllm_plugins.cache_rows import NARROW_DTYPES, RowCodec
from lazyllm_runtime.backends.slot_index import visible_slots
from tests.plugins.operators import BUILDS, library_of, needs_operators, session
from tests.plugins.test_cpu_operators import ATTEND, attend_in_numpy, attention_inputs

pytestmark = [needs_operators, pytest.mark.parametrize("build", BUILDS)]


def codec_for(build, dtype):
    return RowCodec(library_of(build), build[0], dtype)


def rounded(codec, heads):
    return codec.widened(codec.narrowed(heads))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_float16_rows_are_numpys(build):
    heads = normal(3, 50, build[0]) * 10.0 ** np.arange(-7, 5, 4, dtype=np.float32)[:, None, None]
    assert np.array_equal(rounded(codec_for(build, "float16"), heads), heads.astype(np.float16))


@pytest.mark.parametrize("loud", [0, 1, 2, 7])
def test_loud_channels_cost_the_others_no_precision_in_int8(build, loud):
    heads, codec = normal(500, build[0]), codec_for(build, "int8")
    heads[:, -1 : -1 - loud : -1] += 1000
    errors, quiet = np.abs(rounded(codec, heads) - heads), np.s_[:, : build[0] - loud]
    # Half a step, and a step is rounded up to eight bits.
    assert (errors.max(1) <= np.abs(heads).max(1) / 254 * 1.01).all()
    assert (errors[quiet].max(1) <= np.abs(heads[quiet]).max(1) / 254 * 1.01).all()


@pytest.mark.parametrize("sizes", [(1000, 100), (1000, 200, 80), (1000, 400, 150, 60)])
def test_loud_channels_of_unequal_size_all_take_the_loud_step(build, sizes):
    heads = normal(500, build[0]).clip(-2, 2)
    heads[:, : len(sizes)] = sizes
    errors = np.abs(rounded(codec_for(build, "int8"), heads) - heads)
    assert errors[:, len(sizes) :].max() <= 2 / 254 * 1.01


def test_int8_rows_keep_zeros_any_size_and_what_is_not_finite(build):
    heads, codec = normal(5, build[0]), codec_for(build, "int8")
    heads[0], heads[1], heads[2], heads[3, 5], heads[4, 5] = 0, heads[1] * 1e30, heads[2] * 1e-20, np.nan, np.inf
    found = rounded(codec, heads)
    assert (np.abs(found - heads)[:3].max(1) <= np.abs(heads[:3]).max(1) / 250).all()
    assert np.isnan(found[3:]).all()


def narrowed_inputs(codec, inputs):
    """As the operator takes them, and as numpy should."""
    caches = {name: codec.narrowed(inputs[name]) for name in ("key_cache", "value_cache")}
    as_read = {name: rounded(codec, inputs[name]) for name in ("keys", "values", *caches)}
    return inputs | caches, inputs | as_read


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_attention_reads_them_as_they_lie(build, dtype):
    codec, lengths = codec_for(build, dtype), [(600, 1), (0, 1), (255, 2), (63, 5), (3, 17), (70, 140)]
    for seed, (group, integers) in enumerate(product([1, 3, 8], [False, True])):
        given, as_read = narrowed_inputs(
            codec, attention_inputs(build[0], lengths, group, seed // 4 * 70, integers, seed)
        )
        (found,) = session(ATTEND, build).run(None, given)
        np.testing.assert_allclose(found, attend_in_numpy(**as_read), atol=4e-3 if integers else 2e-5, rtol=0)


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
def test_importance_reads_them_as_they_lie(build, dtype):
    codec = codec_for(build, dtype)
    for rows, filled, window, sinks in (1, 1, 0, []), (1, 300, 70, []), (7, 530, 0, [0.5, 3, -1, 6, 2, 0]):
        queries, keys = normal(rows, 6, build[0]), codec.narrowed(normal(2, 600, build[0])[::-1])
        key_positions = np.random.default_rng(0).permutation(filled).astype(np.float32)
        positions = np.arange(filled - rows, filled, dtype=np.float32)
        weights = np.exp(0.3 * queries.swapaxes(0, 1) @ codec.widened(keys)[:, :filled].repeat(3, 0).swapaxes(1, 2))
        weights *= visible_slots(positions, key_positions, window)
        totals = weights.sum(2, keepdims=True) + (np.exp(sinks)[:, None, None] if sinks else 0)
        found = codec.importance(queries, positions, keys, key_positions, 0.3, window, sinks)
        np.testing.assert_allclose(found, (weights / totals).mean(1), atol=1e-6, rtol=1e-4)
