import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from transformers import AutoTokenizer

from lazyllm_runtime import LLM, LazyLLMError
from tests.checkpoints import CONTEXT, VOCAB, byte_tokenizer, edit_json, random_prompt


def test_text_is_tokenised_as_transformers_does(llm, checkpoint):
    token_ids = AutoTokenizer.from_pretrained(checkpoint)("Rifé 模型").input_ids
    for prompt in "Rifé 模型", "<s>Rifé 模型", np.array(token_ids), tuple(token_ids):
        np.testing.assert_array_equal(llm.next_logits(prompt, "dense"), llm.next_logits(token_ids, "dense"))


def test_chat_follows_the_template_with_one_start_token(llm, checkpoint):
    messages = [{"role": "system", "content": "{{ 1 + 1 }}"}, {"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(checkpoint).apply_chat_template(messages, add_generation_prompt=True)
    assert llm._model.encoder.encode(messages) == expected["input_ids"]
    assert expected["input_ids"].count(1) == 1


def test_tokenizer_settings_never_clip_or_pad(bundle_copy):
    tokenizer = byte_tokenizer()
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(bundle_copy / "tokenizer.json"))
    llm = LLM(bundle_copy)
    assert [llm.generate("x" * count, 1, "dense").stats.prompt_tokens for count in (2, 30)] == [3, 31]


def test_stream_equals_generate(llm):
    chunks = list(llm.stream("A prompt to continue", 30, "paper"))
    completion = llm.generate("A prompt to continue", 30, "paper")
    assert "".join(chunk.text for chunk in chunks) == completion.text == byte_tokenizer().decode(completion.token_ids)
    assert [chunk.token_id for chunk in chunks] == completion.token_ids == chunks[-1].completion.token_ids
    assert completion.finish_reason == "length"
    assert 0 < completion.stats.ttft_s < completion.stats.total_s


def test_a_stop_string_ends_the_answer_before_it(llm):
    whole = llm.generate("A prompt to continue", 60, "dense").text
    stop = next(whole[at : at + 2] for at in range(5, 50) if whole[at : at + 2].isascii())
    completion = llm.generate("A prompt to continue", 60, "dense", stop=["never seen", stop])
    assert (completion.text, completion.finish_reason) == (whole.partition(stop)[0], "stop")
    assert len(completion.token_ids) < 60


def test_any_end_token_stops_and_is_left_out_of_the_text(llm, bundle_copy):
    tokens = llm.generate("abc", 12, "dense").token_ids
    edit_json(bundle_copy / "manifest.json", end_token_ids=[0, tokens[6]])
    completion = LLM(bundle_copy).generate("abc", 12, "dense")
    assert (completion.token_ids, completion.finish_reason) == (tokens[: tokens.index(tokens[6]) + 1], "stop")
    assert completion.text == byte_tokenizer().decode(completion.token_ids[:-1])


def test_sampling_repeats_with_its_seed(llm):
    def sample(seed):
        return llm.generate("abc", 20, "paper", temperature=1.5, top_p=0.9, top_k=50, seed=seed).token_ids

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.parametrize(("length", "generated"), [(CONTEXT - 5, 5), (CONTEXT - 1, 1), (CONTEXT, 1)])
def test_a_full_context_ends_the_answer(llm, length, generated):
    completion = llm.generate(random_prompt(length), 10**12, "paper")
    assert (len(completion.token_ids), completion.finish_reason) == (generated, "length")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "empty"),
        ([], "empty"),
        ([{"role": "user", "content": ""}], "empty"),
        ([5] * (CONTEXT + 1), f"{CONTEXT + 1} tokens.*{CONTEXT}"),
        ("x" * CONTEXT, f"{CONTEXT + 1} tokens.*{CONTEXT}"),
        pytest.param("x" * 2**21, f"{2**21} characters.*{CONTEXT}", id="huge"),
        ([5, VOCAB], f"{VOCAB} at index 1 is outside the vocabulary"),
        ([-1], "-1 at index 0"),
        ([5, 1.0], "item 1"),
        ([True], "item 0"),
        ([[5, 6]], "item 0"),
        (["a batch", "of prompts"], "item 0"),
        (b"bytes", "not bytes"),
        (None, "not NoneType"),
        ("a\udcff", "Unicode"),
        ([{"role": "user"}], "message 0 needs a string 'content'"),
        ([{"role": "user", "content": "a"}, 3], "message 1"),
    ],
)
def test_bad_prompts_are_named(llm, prompt, message):
    for call in llm.generate, llm.stream, llm.next_logits:
        with pytest.raises(LazyLLMError, match=message):
            call(prompt)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", 2.5),
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", 0),
        ("top_p", 1.1),
        ("top_k", 0),
        ("seed", -1),
        ("stop", ""),
        ("stop", [3]),
    ],
)
def test_bad_options_are_named(llm, name, value):
    with pytest.raises(LazyLLMError, match=name):
        llm.stream("abc", **{name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("backend", "jax"), ("device", "tpu"), ("device", 0), ("threads", -3), ("threads", 10**6)]
)
def test_bad_settings_are_named(bundle, name, value):
    with pytest.raises(LazyLLMError, match=str(value)):
        LLM(bundle, **{name: value})


def test_the_default_is_dense_and_says_so_once(bundle, caplog):
    llm = LLM(bundle)
    with caplog.at_level(logging.WARNING):
        first, _ = llm.generate(random_prompt(40), 1), llm.generate(random_prompt(40), 1)
    assert first.stats.prefill_tokens_per_layer == [40] * 6
    assert caplog.text.count("not calibrated") == 1


def test_threads_that_generate_get_their_own_answers(llm):
    def answer(seed):
        return llm.generate(random_prompt(30, seed), 10, "paper").token_ids

    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(answer, range(8)))
    assert together == [answer(seed) for seed in range(8)]


def test_the_host_application_can_still_open_its_own_sessions(llm, bundle):
    assert onnxruntime.InferenceSession(bundle / "top_k.onnx").get_outputs()[0].name == "chosen"
