"""Victor: the runtime, the trainer and explicit masks over transformers all agree."""

import numpy as np
import pytest
import torch

from lazyllm_export.vision.pictures import drawn_picture
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.backends.adapters import Adapters
from lazyllm_runtime.bundle import Bundle
from lazyllm_runtime.text.content_parts import user_message
from lazyllm_runtime.vision.images import Picture
from lazyllm_tools.train_command import train_bundle
from lazyllm_tools.training import registers as training
from lazyllm_tools.training.register_model import RegisterModel
from lazyllm_tools.training.storage import store_addition
from tests.engines import tune
from tests.vision_checkpoints import CONTEXT, LAYERS, chat, inputs_of, picture

GENERATOR, COUNT = np.random.default_rng(0), 3
RANDOM = {
    name: GENERATOR.normal(0, 0.2, shape).astype(np.float32)
    for name, shape in {"vectors": (COUNT, 64), "down": (LAYERS, 64, 4), "up": (LAYERS, 4, 64)}.items()
}
ON_TORCH = Adapters(*map(torch.from_numpy, RANDOM.values()))
CHAT = chat("See", picture(), "and", picture(1, detail="auto"), "What?")


def masked_reference(own, messages, answer):
    """The logits before each token of the answer. Every row passes every layer, and a mask hides the dropped ones."""
    inputs, decoder = inputs_of(own.processor, messages), own.model.get_decoder()
    states = own.model(**inputs, output_hidden_states=True).hidden_states[0][0]
    rows, kinds = [], []
    for state, token in zip(states, inputs["input_ids"][0], strict=True):
        rows.append(state)
        kinds.append("visual" if token == own.model.config.image_token_id else "text")
        if kinds[-16:] == ["visual"] * 16:
            means = torch.stack([part.mean(0) for part in torch.stack(rows[-16:]).split([6, 5, 5])])
            rows, kinds = [*rows, *ON_TORCH.vectors + means], kinds + ["register"] * COUNT
    hidden = torch.cat([torch.stack(rows), decoder.embed_tokens(torch.tensor(answer[:-1]))])
    kinds = np.array(kinds + ["text"] * (len(answer) - 1))
    angles = decoder.rotary_emb(hidden, torch.arange(len(hidden))[None])
    for index, layer in enumerate(decoder.layers):
        mask = torch.full((len(hidden),) * 2, -1e30).triu(1)
        mask[:, (kinds == "visual") & (index >= 3)] = -1e30
        change = torch.nn.functional.rms_norm(hidden, [64], eps=1e-6) @ ON_TORCH.down[index] @ ON_TORCH.up[index]
        hidden = hidden + change * torch.tensor(kinds != "text")[:, None]
        hidden = layer(hidden[None], mask[None, None], position_embeddings=angles)[0]
    return own.model.lm_head(decoder.norm(hidden[-len(answer) :]))


@pytest.fixture
def with_registers(vision_copy):
    store_addition(Bundle(vision_copy), "registers", RANDOM, {"steps": 0})
    return vision_copy


def assert_follows_reference(llm, own, messages):
    out = llm.generate(messages, 6, "registers", logprobs=0, ignore_eos=True)
    expected = masked_reference(own, messages, out.token_ids).log_softmax(1).max(1)
    assert out.token_ids == expected.indices.tolist()
    np.testing.assert_allclose([each.logprob for each in out.logprobs], expected.values, atol=3e-4)
    return out.stats


@pytest.mark.parametrize("kind", ["ours", "without our operators", "stored", "torch"])
def test_each_back_ends_registers_equal_the_reference(vision, with_registers, as_stored, monkeypatch, kind):
    monkeypatch.setenv("LAZYLLM_NATIVE", str(int(kind == "ours")))
    llm = (
        as_stored(with_registers)
        if kind == "stored"
        else LLM(with_registers, backend="torch" if kind == "torch" else None)
    )
    for chunk_rows in CONTEXT, 13:
        tune(llm, monkeypatch, chunk_rows=chunk_rows)
        stats = assert_follows_reference(llm, vision("idefics3"), CHAT)
    given = stats.prompt_tokens + 10 * COUNT
    assert (stats.route, stats.prefill_tokens_per_layer) == ("registers", [given] * 3 + [given - 10 * 16] * 2)


def test_other_requests_are_unchanged_in_a_batch_and_a_prefix_cache(vision, with_registers):
    own, llm = vision("idefics3"), LLM(with_registers, prefix_cache_mb=8)
    first, same_depth = chat("A long opening", picture(), "and then some"), {"cuts": [{"layer": 2, "keep": 0.5}]}
    for _ in range(2):
        for messages in first, chat("A long opening", picture(), "and then some", picture(1), "?"):
            assert (
                llm.generate(messages, 4, same_depth).token_ids == own.llm.generate(messages, 4, same_depth).token_ids
            )
            stats = assert_follows_reference(llm, own, messages)
    assert stats.reused_tokens > 10 * 16
    prompts = [chat("A long opening"), first, CHAT]
    together = [each.token_ids for each in llm.generate_batch(prompts, 6, "registers", n=2)]
    assert together[::2] == together[1::2] == [llm.generate(each, 6, "registers").token_ids for each in prompts]
    np.testing.assert_array_equal(
        LLM(with_registers).next_logits(prompts[0], "registers"), own.llm.next_logits(prompts[0])
    )


def test_registers_count_towards_the_context(with_registers):
    llm = LLM(with_registers)
    room = CONTEXT - 5 * COUNT - len(llm.tokenize(chat(picture(), "")))
    assert len(llm.generate(chat(picture(), "a" * room), 9, "registers").token_ids) == 1
    with pytest.raises(LazyLLMError, match=f"with its registers the prompt has {CONTEXT + 1} tokens"):
        llm.generate(chat(picture(), "a" * (room + 1)), 9, "registers")


def test_the_trainers_registers_equal_the_reference(vision, tmp_path):
    own, questions = vision("idefics3"), ["What?", "And which one?"]
    drawn_picture(90, 70, 0).save(tmp_path / "a.png")
    example = training._example(own.llm._model, tmp_path / "a.png", questions, None)
    features = own.model.get_image_features(inputs_of(own.processor, chat(picture()))["pixel_values"]).pooler_output[0]
    torch.testing.assert_close(example["features"].flatten(0, 1), features.bfloat16(), atol=0.02, rtol=0.01)
    logits = RegisterModel(Bundle(own.bundle), torch.device("cpu")).logits(
        ON_TORCH, example | {"features": features.view(5, 16, -1)}
    )
    pairs = zip(questions, example["branches"], strict=True)
    expected = torch.cat([masked_reference(own, chat(picture(), question), answer) for question, (_, answer) in pairs])
    np.testing.assert_allclose(logits, expected, atol=3e-4)


@pytest.mark.parametrize("family", ["idefics3", "llava"])
def test_a_picture_is_decoded_once_for_all_its_questions(vision, family, tmp_path, monkeypatch):
    drawn_picture(70, 40, 0).save(path := tmp_path / "picture.png")
    model, questions = vision(family).llm._model, ["What?", " How many are there?", "Why"]
    expected = [model.encoder.encode([user_message(question, [path])]) for question in questions]
    decoded, calls = Picture.decoded, []
    monkeypatch.setattr(Picture, "decoded", lambda self: calls.append(self) or decoded(self))
    prompts = training._prompts(model, path, questions, None)
    assert len(calls) == 1
    assert [list(each) for each in prompts] == [list(each) for each in expected]
    assert [(tile.tokens, tile.digest) for tile in prompts[2].tiles] == [
        (tile.tokens, tile.digest) for tile in expected[2].tiles
    ]


def test_training_resumes_learns_and_changes_the_bundle_only_at_its_end(vision_copy, tmp_path, monkeypatch):
    def interrupted(logits, example):
        losses.append((found := divergence(logits, example)).mean().item())
        if len(losses) == 20:
            raise KeyboardInterrupt
        return found

    (folder := tmp_path / "pictures").mkdir()
    for seed in range(8):
        drawn_picture(40, 40, seed).save(folder / f"{seed}.JPG")
    (folder / "cut.jpg").write_bytes((folder / "0.JPG").read_bytes()[:-200])
    (folder / "._0.JPG").write_bytes(b"Left by a Mac")
    before, losses, divergence = (vision_copy / "manifest.json").read_bytes(), [], training._divergence
    with pytest.raises(LazyLLMError, match="run lazyllm-train registers"):
        LLM(vision_copy).generate(CHAT, 1, "registers")
    monkeypatch.setattr(training, "_divergence", interrupted)
    monkeypatch.setattr(training, "ANSWER_TOKENS", 4)
    with pytest.raises(KeyboardInterrupt):
        train_bundle("registers", vision_copy, images=folder, detail="low", time_budget=1e6)
    assert (vision_copy / "manifest.json").read_bytes() == before
    monkeypatch.setattr(training, "_example", None)
    train_bundle("registers", vision_copy, images=folder, detail="low", time_budget=1e6)
    assert len(losses) - 2 == Bundle(vision_copy).manifest.registers["steps"] == 12 * 7
    assert all(last < first for first, last in zip(losses[:7], losses[-8:-1], strict=True))
    assert LLM(vision_copy).generate(CHAT, 1, "registers").stats.route == "registers"


def test_bad_training_input_is_refused_before_any_work(vision_copy, bundle_copy, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for options, cause in (
        ({}, "need --images"),
        ({"images": tmp_path / "no"}, "a folder"),
        ({"images": folder}, "has 0"),
    ):
        with pytest.raises(LazyLLMError, match=cause):
            train_bundle("registers", vision_copy, **options)
    for number in range(8):
        (folder / f"{number}.png").write_text("Not a picture")
    for bundle, cause in (vision_copy, r"0\.png is damaged"), (bundle_copy, "reads only text"):
        with pytest.raises(LazyLLMError, match=cause):
            train_bundle("registers", bundle, images=folder)
