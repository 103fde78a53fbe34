"""SmolLM2-135M-Instruct, downloaded from the Hub."""

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from lazyllm_export import export
from lazyllm_runtime import LLM
from tests.checkpoints import last_logits, load_model
from tests.reference import Reference
from tests.schedules import cuts, observe

pytestmark = pytest.mark.network
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def real_llm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    export("smollm2-135m", folder, target="onnxruntime")
    return LLM(folder)


@pytest.fixture(scope="module")
def real_model():
    return load_model(MODEL)


def test_dense_matches_transformers_past_one_chunk(real_llm, real_model):
    text = " ".join(f"Crate {number} holds {number * 7 % 31} lamps." for number in range(110))
    messages = [{"role": "user", "content": f"{text}\nHow many lamps does crate 3 hold?"}]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert len(prompt) > real_llm._executor.chunk_rows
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
