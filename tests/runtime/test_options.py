"""Penalties, log-probabilities, several answers and the options of a chat, held to transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from lazyllm_export import export
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from tests.checkpoints import edit_json, last_logits, make_checkpoint, random_prompt
from tests.engines import record_calls
from tests.methods import DOCUMENTS, PREAMBLE, QUESTION
from tests.schedules import EDGE_SCHEDULES


def test_penalties_and_biases_follow_their_definitions(llm, model):
    prompt, answer = random_prompt(30), []
    for _ in range(25):
        logits = last_logits(model, prompt + answer).copy()
        logits[[7, 8]] += 5, 4
        for token in set(prompt + answer):
            logits[token] *= 1 / 1.1 if logits[token] > 0 else 1.1
            logits[token] -= 0.2 * answer.count(token) + 0.4 * (token in answer)
        answer.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.4}
    assert llm.generate(prompt, 25, "dense", logit_bias={7: 5, 8: 4}, **penalties).token_ids == answer
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=25, do_sample=False, repetition_penalty=1.7)
    assert llm.generate(prompt, 25, "dense", repetition_penalty=1.7).token_ids == expected[0, 30:].tolist()


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_logprobs_are_the_models_own_and_a_prompts_run_dense_past_the_prefix_cache(bundle, model, backend):
    llm, prompt = LLM(bundle, backend=backend, prefix_cache_mb=4), random_prompt(140)
    llm.generate(prompt, 1, "dense")
    out = llm.generate(prompt, 5, "paper", temperature=2, seed=0, logit_bias={5: 9}, logprobs=3, prompt_logprobs=3)
    tokens = prompt + out.token_ids
    expected = model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    for entry, token, row in zip([*out.prompt_logprobs, *out.logprobs], tokens[1:], expected[:-1], strict=True):
        assert (entry.token_id, list(entry.top)) == (token, row.topk(3).indices.tolist())
        np.testing.assert_allclose([entry.logprob, *entry.top.values()], [row[token], *row.topk(3).values], atol=1e-3)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@pytest.mark.parametrize("policy", ["dense", "paper", EDGE_SCHEDULES["revival budget"]])
def test_n_answers_share_one_prefill_and_are_those_of_consecutive_seeds(bundle, monkeypatch, backend, policy):
    llm, prompts = LLM(bundle, backend=backend), [random_prompt(50, 1), random_prompt(60, 2)]
    alone = [llm.generate(each, 12, policy, temperature=1, seed=seed) for each in prompts for seed in (4, 5, 6)]
    together = llm.generate_batch(prompts, 12, policy, temperature=1, seed=4, n=3)
    assert [(each.token_ids, each.stats.prompt_computed) for each in together] == [
        (each.token_ids, each.stats.prompt_computed) for each in alone
    ]
    calls = record_calls(llm, monkeypatch)
    llm.generate_batch(prompts, 1, policy, n=5)
    assert sum(sum(rows) for layers, rows in calls if layers.start == 0) == 110


def test_more_answers_than_places(bundle, llm):
    few = LLM(bundle, max_sequences=2).generate_batch(["Tide"], 6, "dense", temperature=1, seed=0, n=7)
    assert [each.text for each in few] == [llm.generate("Tide", 6, temperature=1, seed=seed).text for seed in range(7)]


def test_only_prompts_with_the_same_salt_share_a_cache(bundle):
    llm, salts = LLM(bundle, prefix_cache_mb=4, documents_cache_mb=4), ["a", "b", None, "a", None]
    for options in {}, {"documents": DOCUMENTS}:
        found = [llm.generate("The harbour at dawn", 1, "dense", cache_salt=salt, **options) for salt in salts]
        assert [each.stats.reused_tokens > 0 for each in found] == [False, False, False, True, True]


def test_ignore_eos_and_the_checkpoints_generation_defaults(tmp_path):
    folder = make_checkpoint(tmp_path / "checkpoint", num_hidden_layers=1, eos_token_id=2)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20, top_p=7)
    export(folder, tmp_path / "engines")
    assert Bundle(tmp_path / "engines").manifest.generation_defaults == {"temperature": 0.6, "top_k": 20}
    llm = LLM(tmp_path / "engines")
    assert llm.generate("a", 20).token_ids == llm.generate("a", 20, temperature=0).token_ids
    assert [llm.generate("a", 4, logit_bias={2: 100}, ignore_eos=each).token_ids for each in (False, True)] == [
        [2],
        [2] * 4,
    ]


@pytest.mark.parametrize("content", ["{{ message.content }}", "{{ message.content | trim }}"])
def test_a_chats_options_give_transformers_tokens(bundle_copy, checkpoint, content):
    template = (
        "{% for message in messages %}<s>" + content + "</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>{{ 'think' if enable_thinking else label }}{% endif %}"
    )
    (bundle_copy / "chat_template.jinja").write_text(template)
    llm, tokenizer = LLM(bundle_copy), AutoTokenizer.from_pretrained(checkpoint)
    chat = [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "It is "}]
    for ours, theirs in [
        ({"chat_template_kwargs": {"enable_thinking": True}}, {"add_generation_prompt": True, "enable_thinking": True}),
        ({"continue_final_message": True}, {"continue_final_message": True}),
        ({"add_generation_prompt": False}, {}),
    ]:
        assert (
            llm.tokenize(chat, **ours)
            == tokenizer.apply_chat_template(chat, chat_template=template, **theirs).input_ids
        )
    assert llm.tokenize(chat, chat_template_kwargs={"label": "</s>"}).count(2) == 2


def test_documents_are_indexed_once_kept_within_a_budget_or_read_from_a_file(bundle, llm, tmp_path, monkeypatch):
    from lazyllm_runtime.rag import documents

    expected, indexed, index = llm.answer(QUESTION, DOCUMENTS, 1, 6, preamble=PREAMBLE), [], documents.WordIndex
    monkeypatch.setattr(documents, "WordIndex", lambda texts: indexed.append(texts) or index(texts))
    llm.cache_documents(DOCUMENTS, tmp_path / "cache", preamble=PREAMBLE)
    stored = LLM(bundle, documents_cache=tmp_path / "cache", documents_cache_mb=0.1)
    for _ in range(2):
        *_, last = stored.stream(QUESTION, 6, documents=DOCUMENTS)
        assert (last.completion.text, last.completion.documents) == (expected.text, expected.documents)
        assert last.completion.stats.reused_tokens
    assert len(indexed) == 1
    for number in range(8):
        assert stored.generate(QUESTION, 1, documents=[f"Tea {number} is not hot."]).documents == [0]
    assert 0 < stored._model.answerer._caches.used <= 0.1 * 2**20
    with pytest.raises(LazyLLMError, match="cannot read the document cache"):
        LLM(bundle, documents_cache=tmp_path / "absent")


@pytest.mark.parametrize(
    "options",
    [
        {"min_p": 2},
        {"logprobs": 21},
        {"logit_bias": [1]},
        {"presence_penalty": "1"},
        {"ignore_eos": 1},
        {"continue_final_message": True},
        {"cache_salt": 5},
        {"query": "a", "documents": ["b"]},
    ],
)
def test_a_bad_option_is_named(llm, options):
    with pytest.raises(LazyLLMError, match=next(iter(options))):
        llm.stream("a", **options)


def test_a_misspelt_option_is_a_type_error(llm):
    with pytest.raises(TypeError, match="temprature"):
        llm.generate("a", temprature=1)
