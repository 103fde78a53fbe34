import json
import shutil

import numpy as np
import pytest
import transformers
from transformers.models.llava.modeling_llava import LlavaModel

from lazyllm_export import export
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_runtime.bundle import Bundle
from lazyllm_tools.diff import Diff
from tests.checkpoints import edit_json
from tests.exporter.test_quantisation import relative_error
from tests.vision_checkpoints import SIDE, chat, inputs_of, load_with_processor, make_vision_checkpoint, picture

CHAT, ONE_LAYER = chat(picture(), "What?"), {"num_hidden_layers": 1}


def error_of(checkpoint, bundle, **loading):
    model, processor = load_with_processor(checkpoint)
    expected = model(**inputs_of(processor, CHAT)).logits[0, -1].numpy()
    return relative_error(LLM(bundle, device="cpu", **loading).next_logits(CHAT), expected)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "encoder": "siglip_vision_model",
            "images": transformers.SiglipImageProcessorPil(size={"height": SIDE, "width": SIDE}),
            "vision_feature_select_strategy": "full",
            "text": ONE_LAYER | {"model_type": "qwen2", "tie_word_embeddings": True},
        },
        {
            "images": transformers.LlavaImageProcessorPil(
                size={"shortest_edge": SIDE + 5}, crop_size=SIDE, do_pad=True
            ),
            "vision_feature_layer": [-2, -1],
            "vision_feature_select_strategy": "full",
            "text": ONE_LAYER,
        },
    ],
)
def test_other_encoders_decoders_and_processors(settings, tmp_path):
    checkpoint = make_vision_checkpoint(tmp_path / "model", **settings)
    export(checkpoint, tmp_path / "engines", target="onnxruntime")
    assert error_of(checkpoint, tmp_path / "engines") < 1e-4


@pytest.mark.parametrize(
    ("family", "target", "dtype", "quantize", "most_error"),
    [
        ("idefics3", "onnxruntime", "float32", "w8a8", 0.08),
        ("idefics3", "tensorrt", "float16", "w8a8", 0.08),
        ("llava", "tensorrt", "float16", None, 0.01),
        ("llava", "torch", "bfloat16", None, 0.08),
        ("llava", "onnxruntime", "float32", "palette4", 0.4),
    ],
)
def test_targets_and_precisions(family, target, dtype, quantize, most_error, tmp_path):
    checkpoint, folder = make_vision_checkpoint(tmp_path / "model", family, text=ONE_LAYER), tmp_path / "engines"
    budget = {"time_budget": 1e-3} if quantize == "palette4" else {}
    export(checkpoint, folder, target=target, dtype=dtype, quantize=quantize, **budget)
    assert max(error_of(checkpoint, folder), error_of(checkpoint, folder, backend="torch")) < most_error
    assert (folder / "encoder.engine").exists() == (target == "tensorrt")
    assert (b"fc1.weight.codes" in (folder / "encoder.safetensors").read_bytes()) == bool(quantize)
    assert not quantize or Bundle(folder).manifest.quantisation.kept == []


def test_the_decoder_is_held_to_its_checkpoint_by_diff(vision):
    own = vision("llava")
    assert Diff(own.bundle, str(own.checkpoint), None, None).compare(None, "paper").faults == []
    assert np.allclose(Bundle(own.bundle).manifest.vision.mean, own.processor.image_processor.image_mean)


@pytest.mark.parametrize("family", ["qwen2_vl", "llava_next", "paligemma", "gemma3", "mllama"])
def test_other_ways_of_taking_images_are_refused_by_name(family, tmp_path):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path / "model")
    with pytest.raises(
        LazyLLMError, match=f"'{family}' has a vision_config.* not supported; those of idefics3.*--text-only"
    ):
        export(tmp_path / "model", tmp_path / "engines", target="onnxruntime")


def test_a_processor_that_does_something_else_is_refused(vision, tmp_path):
    folder = shutil.copytree(vision("llava").checkpoint, tmp_path / "model")
    images = json.loads((path := folder / "processor_config.json").read_text())["image_processor"]
    edit_json(path, image_processor=images | {"rescale_factor": 0.01})
    with pytest.raises(LazyLLMError, match=r"CLIPImageProcessor has a setting that is not supported.*--text-only"):
        export(folder, tmp_path / "engines", target="onnxruntime")


def test_the_check_sees_a_model_that_changes_visual_tokens_after_its_encoder(vision, tmp_path, monkeypatch):
    def scaled(self, *arguments, **options):
        with self.multi_modal_projector.register_forward_hook(lambda *given: given[-1] * 1.01):
            return forward(self, *arguments, **options)

    checkpoint, forward = vision("llava").checkpoint, LlavaModel.forward
    monkeypatch.setattr(LlavaModel, "forward", scaled)
    with pytest.raises(LazyLLMError, match=r"failed the export's check.* encoder differs"):
        export(checkpoint, tmp_path / "engines", target="onnxruntime")
    assert not (tmp_path / "engines").exists()
