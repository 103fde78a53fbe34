"""Speculative Streaming: the runtime, the trainer and an explicit mask over transformers all agree."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.streams import Streams
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.bundle.additions import addition_bytes, read_addition
from lazyllm_runtime.engine.streams import DecodeWithStreams
from lazyllm_tools.train_command import train_bundle
from lazyllm_tools.training import streams as training
from lazyllm_tools.training.stream_model import StreamModel
from tests.checkpoints import CONTEXT, LAYERS, random_prompt
from tests.engines import backend_of, tune
from tests.methods import DOCUMENTS, QUESTION, assert_drafts_change_nothing
from tests.schedules import cuts

GENERATOR = np.random.default_rng(0)
RANDOM = Streams(*(GENERATOR.normal(0, 0.3, shape).astype(np.float32) for shape in [(3, 64), (5, 64, 8), (5, 8, 64)]))
ON_TORCH = Streams(*map(torch.from_numpy, vars(RANDOM).values()))


def masked_reference(model, token_ids):
    """[tokens, streams, vocab] Every token and all their streams in one pass, a layer at a time."""
    count, streams = len(token_ids), len(RANDOM.vectors)
    rows = [(token, 0) for token in range(count)] + [(t, j) for t in range(count) for j in range(1, streams + 1)]
    sees = [[(i == 0 and s <= t) or (s == t and i <= j) for s, i in rows] for t, j in rows]
    mask, positions = torch.where(torch.tensor([[sees]]), 0.0, -torch.inf), torch.tensor([[t + j for t, j in rows]])
    states = model(torch.tensor([token_ids]), output_hidden_states=True).hidden_states[LAYERS - 4][0]
    hidden = torch.stack([states[t] + (ON_TORCH.vectors[j - 1] if j else 0) for t, j in rows])
    for place in range(5):
        normal = torch.nn.functional.rms_norm(hidden[count:], [64], eps=1e-6)
        hidden[count:] += normal @ ON_TORCH.down[place] @ ON_TORCH.up[place]
        if place < 4:
            angles = model.model.rotary_emb(hidden, positions)
            hidden = model.model.layers[LAYERS - 4 + place](hidden[None], mask, position_embeddings=angles)[0]
    return model.lm_head(model.model.norm(hidden[count:])).view(count, streams, -1).numpy()


def with_random_streams(llm, monkeypatch):
    llm._model.streams = RANDOM.on(backend_of(llm).memory)
    tune(llm, monkeypatch, row_cost=0.02)
    return llm


@pytest.mark.parametrize("kind", ["ours", "without our operators", "torch", "stored", "for TensorRT"])
def test_each_back_ends_streams_equal_the_reference(request, bundle, model, as_stored, monkeypatch, kind):
    monkeypatch.setenv("LAZYLLM_NATIVE", str(int(kind == "ours")))
    folder = request.getfixturevalue("engine_bundle") if kind == "for TensorRT" else bundle
    llm = (
        as_stored(folder)
        if kind == "stored"
        else LLM(folder, backend="torch" if kind == "torch" else None, device="cpu")
    )
    prompt, found, logits = random_prompt(20), {}, DecodeWithStreams.logits
    with_random_streams(llm, monkeypatch)

    def recorded(self, states):
        found[tuple(range(self._first, self._first + len(states)))] = self.stream_logits
        return logits(self, states)

    answer = llm.generate(prompt, 30, "dense", speculate="off").token_ids
    monkeypatch.setattr(DecodeWithStreams, "logits", recorded)
    monkeypatch.setattr(
        "lazyllm_runtime.decoding.decoder.Decoder.draft",
        lambda self, *_: answer[len(self._chunks) :][:2][: _[0]] if len(self._chunks) < 20 else [],
    )
    assert llm.generate(prompt, 30, "dense", speculate="streams").token_ids == answer
    expected = masked_reference(model, prompt + answer)
    assert {len(tokens) for tokens in found} == {1, 3}
    for tokens, logits in found.items():
        np.testing.assert_allclose(logits, expected[list(tokens)], atol=2e-3, rtol=0)


def test_the_trainers_streams_equal_the_reference(bundle, model):
    trainer, text = StreamModel(Bundle(bundle), torch.device("cpu")), random_prompt(30)
    logits = trainer.logits(ON_TORCH, trainer.frozen_states(text), range(8, 28), 3)
    np.testing.assert_allclose(logits, masked_reference(model, text)[8:28], atol=2e-3, rtol=0)


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_streams_change_no_token_with_cuts_revival_or_a_full_context(bundle, monkeypatch, backend):
    llm = with_random_streams(LLM(bundle, backend=backend), monkeypatch)
    for policy in "dense", *({"cuts": cuts((layer, 0.3)), "revive": 3} for layer in (0, 1, 3)):
        for prompt in random_prompt(40), random_prompt(CONTEXT - 20):
            assert_drafts_change_nothing(llm, prompt, policy, speculate="streams")


@pytest.fixture
def records(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "ANSWER_TOKENS", 24)
    lines = (json.dumps({"prompt": f"Tide {number}"}) for number in range(16))
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    return tmp_path / "prompts.jsonl"


def test_training_resumes_learns_and_changes_the_bundle_only_at_its_end(bundle_copy, records, monkeypatch, tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in bundle_copy.iterdir()}

    def interrupted(self, *arguments):
        steps.append(len(steps))
        if len(steps) == 20:
            raise KeyboardInterrupt
        return logits(self, *arguments)

    before, steps, logits = files(), [], StreamModel.logits
    LLM(bundle_copy).cache_documents(DOCUMENTS, tmp_path / "documents")
    with pytest.raises(LazyLLMError, match="lazyllm-train streams"):
        LLM(bundle_copy).generate("a", speculate="streams")
    monkeypatch.setattr(StreamModel, "logits", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train_bundle("streams", bundle_copy, records, time_budget=1e6)
    assert files() == before
    monkeypatch.setattr(training, "_answer", None)
    train_bundle("streams", bundle_copy, records, time_budget=1e6)
    bundle = Bundle(bundle_copy)
    assert len(steps) - 1 == bundle.manifest.streams["steps"] == 12 * 12

    llm, trainer = LLM(bundle_copy), StreamModel(bundle, torch.device("cpu"))
    learnt, losses = Streams(*map(torch.from_numpy, read_addition(bundle, "streams").values())), []
    text = llm.tokenize("Tide 3") + llm.generate("Tide 3", 24, speculate="streams").token_ids
    for streams in learnt, Streams(learnt.vectors * 0, learnt.down, learnt.up * 0):
        found = logits(trainer, streams, trainer.frozen_states(text), range(7, len(text) - 2), 1)
        losses.append(torch.nn.functional.cross_entropy(found[:, 0], torch.tensor(text[9:])))
    assert losses[0] < 0.9 * losses[1]
    assert llm.answer(QUESTION, DOCUMENTS, cache=tmp_path / "documents").stats.reused_tokens

    other = Bundle(Path(__file__).parents[1] / "fixtures" / "bundle_v2").manifest
    (bundle_copy / "streams.weights").write_bytes(addition_bytes(vars(RANDOM), other))
    with pytest.raises(LazyLLMError, match=rf"streams\.weights were trained for another model \('{other.source}'"):
        LLM(bundle_copy)
