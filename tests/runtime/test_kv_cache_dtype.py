import numpy as np
import pytest

from lazyllm_export import export
from lazyllm_plugins.cache_rows import NARROW_DTYPES, row_words
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.engine import cache_dtype
from tests.checkpoints import LAYERS, edit_tensors, make_checkpoint, random_prompt
from tests.engines import Recorder, backend_of, scheduler_of, watching
from tests.methods import SETTINGS
from tests.plugins.operators import needs_operators
from tests.schedules import cuts, observe

pytestmark = needs_operators
PROMPT = random_prompt(90)
MOST_ERROR = {"float16": 0.005, "int8": 0.04}
"""Of the logits' spread. A number is off by up to 2^-11 of itself, or by 2^-8 of its row's largest."""


@pytest.fixture(scope="module", params=NARROW_DTYPES)
def narrow(bundle, request):
    return LLM(bundle, threads=1, kv_cache_dtype=request.param, prefix_cache_mb=1)


@pytest.fixture(autouse=True)
def from_cold(request):
    if "narrow" in request.fixturenames:
        scheduler_of(request.getfixturevalue("narrow")).prefix_cache.clear()


def error(found, expected):
    return (found - expected).std() / expected.std()


def dtype_of(llm):
    return backend_of(llm).cache_rows.dtype


@pytest.mark.parametrize("policy", ["dense", {"cuts": cuts((1, 0.5))}, {"critiprefill": SETTINGS}], ids=repr)
def test_the_logits_are_near_the_exact_ones(narrow, llm, policy):
    found, expected = (each.next_logits(PROMPT, policy) for each in (narrow, llm))
    assert 0 < error(found, expected) < MOST_ERROR[dtype_of(narrow)]


def test_the_prefix_cache_and_the_pool_count_the_narrow_rows(narrow):
    a_token = LAYERS * 2 * 2 * 4 * {"float16": 8, "int8": 6}[dtype_of(narrow)]
    first, _, cold = observe(narrow, PROMPT, 1, "dense")
    assert scheduler_of(narrow).prefix_cache.used_bytes == len(PROMPT) * a_token
    second, _, warm = observe(narrow, PROMPT, 1, "dense")
    assert (first.stats.reused_tokens, second.stats.reused_tokens) == (0, len(PROMPT) - 1)
    np.testing.assert_allclose(warm, cold, atol=2e-3, rtol=0)
    plan = narrow._model.generation(PROMPT[:64], 1, "dense").prompt.plan
    assert scheduler_of(narrow).pool.most_bytes(plan) == 64 * (a_token + 64 * 4)


def test_three_times_as_many_tokens_fit_at_the_usual_head_sizes():
    for layers, kv_heads, head_size, hidden in (32, 5, 64, 960), (32, 8, 128, 4096):
        exact, narrow = (2 * layers * kv_heads * row_words(head_size, each) + hidden for each in ("float32", "int8"))
        assert exact >= 3 * narrow


def test_a_batch_gets_what_each_gets_alone(narrow):
    prompts = [random_prompt(length, length) for length in (9, 30, 70)]
    together = [each.token_ids for each in narrow.generate_batch(prompts, 8, "paper")]
    scheduler_of(narrow).prefix_cache.clear()
    assert together == [narrow.generate(each, 8, "paper").token_ids for each in prompts]


def test_a_document_cache_suits_any_dtype(narrow, llm, tmp_path):
    documents, question = ["The ferry leaves at nine.", "The bakery opens at six."], "When is the ferry?"

    def first_logits(reader, cache):
        with watching(reader, Recorder()) as recorder:
            reader.answer(question, documents, 1, 1, preamble="Read.", cache=cache)
        return recorder.latest.logits[0]

    for writer, reader in (llm, narrow), (narrow, llm):
        writer.cache_documents(documents, path := tmp_path / dtype_of(writer), preamble="Read.")
        assert 0 < error(first_logits(reader, path), first_logits(llm, None)) < MOST_ERROR[dtype_of(narrow)]


def test_auto_is_exact_for_a_floating_point_bundle(llm):
    assert dtype_of(llm) == "float32"


def test_auto_takes_int8_for_a_quantised_bundle_unless_its_keys_need_more(tmp_path, monkeypatch):
    checkpoint = make_checkpoint(tmp_path / "model", family="qwen2", num_hidden_layers=1)
    export(checkpoint, tmp_path / "usual", target="onnxruntime", quantize="int8")
    assert dtype_of(LLM(tmp_path / "usual")) == "int8"

    def with_offset_keys(tensors):
        """In the slowest pair of channels, so the offset changes no attention. Its steps swamp what is added to it."""
        tensors["model.layers.0.self_attn.k_proj.bias"][[7, 23]] = 200
        tensors["model.layers.0.self_attn.q_proj.bias"][7::16] = 10

    edit_tensors(checkpoint, with_offset_keys)
    export(checkpoint, tmp_path / "offset", target="onnxruntime", quantize="int8")
    assert dtype_of(LLM(tmp_path / "offset")) == "float16"
    monkeypatch.delattr(cache_dtype, "_measure")  # A later load remembers.
    assert dtype_of(LLM(tmp_path / "offset")) == "float16"
    assert dtype_of(LLM(tmp_path / "usual", backend="torch")) == "float32"


def test_a_back_end_that_lacks_one_refuses_it_by_name(bundle, monkeypatch):
    with pytest.raises(LazyLLMError, match=r"kv_cache_dtype int8 is not supported here.* only be float32; use auto"):
        LLM(bundle, backend="torch", kv_cache_dtype="int8")
    monkeypatch.setenv("LAZYLLM_NATIVE", "0")
    with pytest.raises(LazyLLMError, match=r"kv_cache_dtype float16 is not supported here.*our CPU operators"):
        LLM(bundle, kv_cache_dtype="float16")
    for wrong in "fp8", None, np.int8:
        with pytest.raises(LazyLLMError, match="kv_cache_dtype must be one of auto, float32, float16, int8, not"):
            LLM(bundle, kv_cache_dtype=wrong)
