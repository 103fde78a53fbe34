"""Our CPU operators against plain numpy, as built for this processor and for one with only AVX2."""

import os
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lazyllm_plugins import cpu_operators
from lazyllm_plugins.panels import Packer
from lazyllm_runtime import LLM
from lazyllm_runtime.backends.onnxruntime.private_weights import aligned_bytes
from lazyllm_runtime.backends.slot_index import HIDDEN, visible_slots
from lazyllm_runtime.bundle.quantisation import dequantise, quantise
from lazyllm_runtime.bundle.w8a8 import rotation
from tests.checkpoints import random_prompt
from tests.engines import backend_of, record_calls
from tests.plugins.operators import BUILDS, LIBRARY, QUANTISE, library_of, needs_operators, session
from tests.schedules import EDGE_SCHEDULES, assert_follows_reference

pytestmark = needs_operators
FLOATS = "queries", "keys", "values", "key_cache", "value_cache", "positions", "key_positions", "settings"
ATTEND = (
    f"({', '.join(f'float[] {name}' for name in FLOATS)}, int64[] segments) => (float[] context)"
    f"{{ context = lazyllm.cpu.Attend({', '.join(FLOATS)}, segments) }}"
)


def attention_inputs(head_size, lengths, group=3, window=0, integers=False, seed=0):
    """`lengths` has each sequence's (cached, new). Cached keys may be out of order, hidden or in the future."""
    generator, kv_heads, rows = np.random.default_rng(seed), 2, sum(new for _, new in lengths)

    def normal(*shape):
        return generator.standard_normal(shape, np.float32)

    caches = np.full((2, len(lengths), kv_heads, max(map(sum, lengths)), head_size), np.nan, np.float32)
    positions, key_positions, segments = [], [], []
    for lane, (cached, new) in zip(generator.permutation(len(lengths)), lengths, strict=True):
        caches[:, lane, :, :cached] = normal(2, kv_heads, cached, head_size)
        order = generator.permutation(cached + new) if seed % 2 else np.arange(cached + new)
        hidden = generator.random(cached) < seed % 3 / 2
        segments.append((lane, len(positions), new, cached, len(key_positions)))
        positions += sorted(order[cached:])
        key_positions += [*np.where(hidden, HIDDEN, order[:cached]), *sorted(order[cached:])]
    floats = [2 * normal(rows, kv_heads * group, head_size), *normal(2, rows, kv_heads, head_size), *caches]
    floats += [np.array(each, np.float32) for each in (positions, key_positions, [head_size**-0.5, window, integers])]
    return dict(zip(FLOATS, floats, strict=True)) | {"segments": np.array(segments)}


def attend_in_numpy(queries, keys, values, key_cache, value_cache, positions, key_positions, settings, segments):
    context, group = np.empty(queries.shape), queries.shape[1] // keys.shape[1]
    for lane, first_row, count, cached, start in segments:
        rows = slice(first_row, first_row + count)
        own_keys, own_values = (
            np.append(cache[lane, :, :cached], new[rows].swapaxes(0, 1), 1).repeat(group, 0).astype(float)
            for cache, new in ((key_cache, keys), (value_cache, values))
        )
        scores = queries[rows].swapaxes(0, 1) @ own_keys.swapaxes(1, 2) * settings[0]
        scores[:, ~visible_slots(positions[rows], key_positions[start:][: cached + count], settings[1])] = -np.inf
        top = scores.max(-1, keepdims=True)
        chances, sinks = np.exp(scores - top), np.exp(settings[3:, None, None] - top) if len(settings) > 3 else 0
        context[rows] = (chances / (chances.sum(-1, keepdims=True) + sinks) @ own_values).swapaxes(0, 1)
    return context


@pytest.mark.parametrize("build", BUILDS)
@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 1, 63, 64, 255, 600]), st.sampled_from([1, 2, 5, 17, 97, 300])),
        min_size=1,
        max_size=3,
    ),
    st.sampled_from([1, 3, 8]),
    st.sampled_from([0, 1, 70]),
    st.booleans(),
    st.integers(0, 5),
    st.booleans(),
)
def test_attention(build, lengths, group, window, integers, seed, has_sinks):
    inputs = attention_inputs(build[0], lengths, group, window, integers, seed)
    inputs["settings"] = np.append(inputs["settings"], np.linspace(-3, 9, 2 * group * has_sinks, dtype=np.float32))
    expected = attend_in_numpy(**inputs)
    (found,) = session(ATTEND, build).run(None, inputs)
    np.testing.assert_allclose(found, expected, atol=4e-3 if integers else 2e-5, rtol=0)
    lane, _, count, cached, _ = inputs["segments"][0]
    assert np.array_equal(inputs["key_cache"][lane, 1, cached : cached + count], inputs["keys"][:count, 1])


@pytest.mark.parametrize("build", BUILDS)
def test_integer_sums_do_not_overflow_and_a_sink_does_not_hide_the_rest(build):
    inputs = attention_inputs(build[0], [(2000, 100)], integers=True)
    for name in "queries", "keys", "values", "key_cache", "value_cache":
        inputs[name][:] = 1
    inputs["key_cache"][:, :, 0], inputs["value_cache"][:, :, 0] = 1 + 10 / build[0] ** 0.5, 0
    expected = attend_in_numpy(**inputs)
    # Only the 63 keys in the sink's own block lose their chances, half a step of 1/8191 at most. The rest weigh 0.08.
    np.testing.assert_allclose(session(ATTEND, build).run(None, inputs)[0], expected, atol=63 * 0.5 / 8191, rtol=0)


CHANNEL, TOKEN = np.s_[..., 5], np.s_[250]
LOUD = {
    "a channel of the values": [("values", CHANNEL, 1000)],
    "a channel of the keys, which the queries undo": [("keys", CHANNEL, 1000), ("queries", CHANNEL, 0.001)],
    "a channel of the queries, which the keys undo": [("queries", CHANNEL, 1000), ("keys", CHANNEL, 0.001)],
    "a channel of the keys alone": [("keys", CHANNEL, 1000)],
    "a token's values": [("values", TOKEN, 1000)],
    "a token's key": [("keys", TOKEN, 1000)],
    "one value": [("values", (TOKEN, *CHANNEL), 1000)],
    "all but a silent channel of the values": [("values", CHANNEL, 0)],
}


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("loud", LOUD)
def test_what_is_loud_costs_the_rest_no_precision_in_integers(build, loud):
    inputs = attention_inputs(build[0], [(0, 300)], integers=True)
    for name, part, factor in LOUD[loud]:
        inputs[name][part] *= factor
    errors = np.abs(session(ATTEND, build).run(None, inputs)[0] - attend_in_numpy(**inputs))
    # Rows before the loud token do not see it, and a channel that is loud throughout is judged by its own size.
    sizes = np.maximum(1, inputs["values"][:TOKEN].std((0, 1)))
    assert (errors[:TOKEN] / sizes).max() < 4e-3


@pytest.mark.parametrize("new", [1, 4, 100], ids=["a decode step", "a draft", "a prefill's next chunk"])
@pytest.mark.parametrize("loud", LOUD)
def test_what_is_loud_in_the_cache_costs_the_rest_no_precision(loud, new):
    inputs = attention_inputs(16, [(300, new)], integers=True)
    for name, part, factor in LOUD[loud]:
        if part is CHANNEL:
            inputs[name][part] *= factor
        if name != "queries":
            inputs[f"{name[:-1]}_cache"][0].swapaxes(0, 1)[part] *= factor
    expected = attend_in_numpy(**inputs)
    errors = np.abs(session(ATTEND, BUILDS[0]).run(None, inputs)[0] - expected)
    assert (errors / np.maximum(1, np.abs(expected).max(0))).max() < 4e-3


@pytest.mark.parametrize("build", BUILDS)
def test_a_loud_channel_of_the_values_stays_in_integers(build):
    inputs = attention_inputs(build[0], [(0, 300)], integers=True)
    (usual,) = session(ATTEND, build).run(None, inputs)
    assert np.abs(usual - attend_in_numpy(**inputs)).max() > 1e-4  # Floats are within 2e-5.
    inputs["values"][CHANNEL] *= 1024
    usual[CHANNEL] *= 1024
    assert np.array_equal(session(ATTEND, build).run(None, inputs)[0], usual)


@pytest.mark.parametrize("column", range(5))
@pytest.mark.parametrize("value", [-1, 10**6])
def test_a_segment_outside_its_arrays_is_refused(column, value):
    inputs = attention_inputs(16, [(3, 2)])
    inputs["segments"][0, column] = value
    with pytest.raises(Exception, match="do not fit"):
        session(ATTEND, BUILDS[0]).run(None, inputs)


@pytest.mark.parametrize("build", BUILDS)
def test_rows_are_smoothed_rotated_and_rounded(build):
    generator = np.random.default_rng(0)
    rows, smoothing = generator.standard_normal((1, 40, 192), np.float32), generator.random(192, np.float32)
    rows[0, 0], rows[0, 1, 7], rows[0, 2, 100] = 0, np.nan, np.inf
    codes, steps = session(QUANTISE, build).run(None, {"rows": rows, "smoothing": smoothing})
    assert (codes[0, 0] == 128).all() and not np.isfinite(steps[0, 1:3]).any()
    rotated = ((rows[0, 3:] * smoothing).reshape(-1, 64) @ rotation(192).numpy()).reshape(-1, 192)
    np.testing.assert_allclose(steps[0, 3:, 0], np.abs(rotated).max(1) / 127, rtol=1e-5)
    assert np.abs(codes[0, 3:] - 128.0 - rotated / steps[0, 3:]).max() < 0.501


def expert_inputs(kind, tokens, summed, seed=0):
    """With the stack in floats, and the rows as the operator understands them."""
    generator, experts, k, outputs, inputs = np.random.default_rng(seed), 5, 3, 112, 192
    chosen = generator.random((tokens, experts)).argsort()[:, :k].reshape(tokens, *((1, k) if summed else (k, 1)))
    rows = generator.standard_normal((tokens, k if summed else 1, inputs), np.float32)
    stack = generator.standard_normal((experts, outputs, inputs), np.float32)
    feeds = {"rows": rows, "experts": chosen, "factors": generator.random(chosen.shape, np.float32)}
    if kind == "floats":
        return feeds | {"stack": stack}, stack, rows
    if kind == "w8a8":  # At the extremes, where a sum of 16 bits would saturate.
        codes = generator.choice(np.int8([-64, 1, 64]), stack.shape)
        feeds["rows"], scales = generator.choice(np.uint8([1, 77, 255]), rows.shape), np.abs(stack[..., 0]) / 64
        parts = {"codes": codes, "scales": scales, "steps": np.abs(rows[..., :1]) / 127}
        return feeds | parts, codes * scales[..., None], (feeds["rows"] - 128.0) * parts["steps"]
    parts = quantise(torch.from_numpy(stack).flatten(0, 1), int(kind[-1]), symmetric=False)
    feeds |= {name: each.unflatten(0, (experts, outputs)).numpy() for name, each in parts.items()}
    return feeds, dequantise(parts).numpy().reshape(stack.shape), rows


def multiply_by_experts(kind, feeds, build):
    name = {"floats": "ExpertMatMul", "w8a8": "ExpertMatMulW8A8"}.get(kind, "ExpertMatMulNBits")
    if kind == "w8a8":
        (count, outputs, width), packer = feeds["codes"].shape, Packer(library_of(build))
        packer.pack_experts(
            feeds["codes"], feeds["scales"], packed := aligned_bytes(count * packer.size(8, width, outputs))
        )
        feeds = feeds | {"codes": packed, "scales": np.array([count, outputs, width])}
    inputs = ", ".join(f"{each.dtype.name.removesuffix('32')}[] {part}" for part, each in feeds.items())
    graph = f"({inputs}) => (float[] result) {{ result = lazyllm.cpu.{name}({', '.join(feeds)}) }}"
    return session(graph, build).run(None, feeds)[0]


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("kind", ["floats", "w8a8", "int8", "int4"])
def test_rows_are_multiplied_by_their_own_experts(build, kind):
    for tokens, summed in product([1, 2, 7, 40], [False, True]):
        feeds, stack, rows = expert_inputs(kind, tokens, summed, seed=tokens)
        chosen = feeds["experts"]
        products = np.einsum("tkoi,tki->tko", stack[chosen.reshape(tokens, -1)], rows).reshape(*chosen.shape, -1)
        expected = (products * feeds["factors"][..., None]).sum(2)
        np.testing.assert_allclose(multiply_by_experts(kind, feeds, build), expected, atol=1e-4, rtol=0)


def test_an_expert_that_no_row_chose_takes_no_part_and_one_that_does_not_exist_is_refused():
    feeds, _, _ = expert_inputs("floats", 1, summed=True)
    expected = multiply_by_experts("floats", feeds, BUILDS[0])
    feeds["stack"][np.setdiff1d(range(5), feeds["experts"])] = np.nan
    assert np.array_equal(multiply_by_experts("floats", feeds, BUILDS[0]), expected)
    for expert in -1, 5:
        feeds["experts"][0, 0, 0] = expert
        with pytest.raises(Exception, match="do not fit"):
            multiply_by_experts("floats", feeds, BUILDS[0])


@pytest.fixture
def unbuilt(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_operators, "build", cpu_operators.build.__wrapped__)
    monkeypatch.setenv("LAZYLLM_CACHE", str(tmp_path))


def test_without_a_compiler_the_stock_kernels_give_the_same(bundle, llm, model, unbuilt, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    stock = LLM(bundle, threads=1)
    assert "install g++" in caplog.text
    assert [type(backend_of(each)._attention).__name__ for each in (llm, stock)] == [
        "NativeAttention",
        "PaddedAttention",
    ]
    assert assert_follows_reference(stock, model, EDGE_SCHEDULES["revival budget"]) > 0
    prompts, calls = [random_prompt(length) for length in (9, 30, 50)], record_calls(stock, monkeypatch)
    for policy in "dense", "paper":
        found, expected = ([out.token_ids for out in each.generate_batch(prompts, 8, policy)] for each in (stock, llm))
        assert found == expected
    assert max(len(rows) for _, rows in calls) == 3


def test_they_load_on_a_python_without_memfd_create(unbuilt, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    monkeypatch.setattr(cpu_operators, "_compile", lambda options: LIBRARY.read_bytes())
    assert cpu_operators.operator_library(16).read_bytes() == LIBRARY.read_bytes()


def test_a_damaged_library_in_the_cache_is_built_again(unbuilt, tmp_path, monkeypatch):
    whole = LIBRARY.read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(cpu_operators, "_compile", lambda options: whole)
        cpu_operators.operator_library(16)
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(whole[:5000])
    assert len(cpu_operators.operator_library(16).read_bytes()) == len(cached.read_bytes()) == len(whole)
