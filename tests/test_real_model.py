"""SmolLM2-135M-Instruct and GPT-2, downloaded from the Hub."""

from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from lazyllm_export import export
from lazyllm_runtime import LLM
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.calibrate_command import calibrate_bundle
from lazyllm_tools.calibration import calibrator
from tests.checkpoints import last_logits, load_model
from tests.engines import backend_of
from tests.passages import PASSAGES, chat, numbered
from tests.reference import AnyFamilyReference, Reference
from tests.schedules import cuts, observe

pytestmark = pytest.mark.network
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONG_TEXT = (Path(__file__).parents[1] / "samples" / "long.txt").read_text().strip()


@pytest.fixture(scope="module")
def real_bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    export("smollm2-135m", folder, target="onnxruntime")
    return folder


@pytest.fixture(scope="module")
def real_llm(real_bundle):
    return LLM(real_bundle)


@pytest.fixture(scope="module")
def real_model():
    return load_model(MODEL)


def test_dense_matches_transformers_past_one_chunk(real_llm, real_model):
    text = " ".join(f"Crate {number} holds {number * 7 % 31} lamps." for number in range(110))
    messages = [{"role": "user", "content": f"{text}\nHow many lamps does crate 3 hold?"}]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(prompt) > backend_of(real_llm).tuning.chunk_rows
    expected = real_model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0, len(prompt) :]
    completion, _, logits = observe(real_llm, messages, 24, "dense")
    np.testing.assert_allclose(logits[0], last_logits(real_model, prompt), atol=1e-3, rtol=0)
    assert completion.token_ids == expected.tolist()
    assert completion.text == tokenizer.decode(expected, skip_special_tokens=True)


def test_paper_follows_the_reference(real_llm, real_model):
    text = "The ferry leaves at nine, the bakery opens at six, and the library is shut on Mondays. The ferry leaves"
    prompt = AutoTokenizer.from_pretrained(MODEL)(text).input_ids
    reference = Reference(real_model, cuts((9, 0.5), (19, 0.25)), prompt)
    completion, computed, _ = observe(real_llm, text, 10, "paper")
    assert completion.token_ids == reference.generate(10)
    assert computed == reference.computed


def test_a_policy_calibrated_by_658ea32_keeps_its_meaning(real_llm):
    policy = Path(__file__).parent / "fixtures" / "658ea32" / "smollm2-135m-retrieval.json"
    completion = real_llm.generate([{"role": "user", "content": LONG_TEXT}], 12, policy)
    assert completion.text == "The spare key to the lighthouse is now kept inside the green"
    assert completion.stats.prefill_tokens_per_layer == [3034] * 2 + [997] * 13 + [823, 648, 648, 499] + [399] * 11


def test_calibrated_policies_answer_the_demo_with_less_work(real_bundle, monkeypatch):
    monkeypatch.setattr(calibrator, "_ROUNDS", 2)
    calibrate_bundle(real_bundle, time_budget=1e6)
    assert Bundle(real_bundle).manifest.reranker.licence == "apache-2.0"
    llm = LLM(real_bundle)
    for policy, most_work in ("retrieval", 0.5), (None, 0.5):
        completion = llm.generate([{"role": "user", "content": LONG_TEXT}], 32, policy)
        assert "green teapot" in completion.text
        assert np.mean(completion.stats.prefill_tokens_per_layer) < most_work * completion.stats.prompt_tokens
    prices = "Admission is eight pounds for adults and three for children. Pay at the gate, in cash or by card."
    pages = numbered([*PASSAGES[:5], prices, *PASSAGES[5:]])
    reworded = llm.preview(chat(f"{pages}\n\nHow much does a ticket cost?"))
    assert prices in reworded.text
    assert sum(each.kept for each in reworded.passages) <= len(PASSAGES) / 2


def test_gpt2_matches_transformers_and_the_reference(tmp_path):
    export("gpt2", tmp_path, target="onnxruntime")
    llm, model = LLM(tmp_path), load_model("openai-community/gpt2")
    text = "The ferry leaves at nine, the bakery opens at six, and the library is shut on Mondays. The ferry leaves"
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    prompt = tokenizer(text).input_ids
    np.testing.assert_allclose(llm.next_logits(text, "dense"), last_logits(model, prompt), atol=1e-3, rtol=0)
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    assert llm.generate(text, 12, "dense").text == tokenizer.decode(expected)
    reference = AnyFamilyReference(model, cuts((3, 0.5), (7, 0.25)), prompt)
    completion, computed, _ = observe(llm, text, 6, "paper")
    assert (completion.token_ids, computed) == (reference.generate(6), reference.computed)
