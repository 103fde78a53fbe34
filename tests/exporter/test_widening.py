"""Checkpoints that were published in FP8 or MXFP4."""

import json

import numpy as np
import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from lazyllm_export import export
from lazyllm_export.checkpoint import Checkpoint
from lazyllm_runtime import LLM, LazyLLMError
from lazyllm_tools.diff import Diff
from tests.checkpoints import edit_json, edit_tensors, last_logits, load_model, make_checkpoint, random_prompt

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 32]}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"weights": {"type": "float", "num_bits": 8}}},
}
MATRIX, STACK = "model.layers.0.mlp.up_proj.weight", "model.layers.0.mlp.experts.gate_up_proj"


def in_fp8(folder, settings, block, suffix="_scale_inv"):
    """Returns what each matrix then is."""
    widened = {}

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            rows, columns = tensors[name].shape
            scales = 0.001 + 0.002 * torch.rand(-(-rows // block[0]), -(-columns // block[1]))
            spread = torch.kron(scales, torch.ones(block))[:rows, :columns]
            tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
            tensors[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            widened[name] = tensors[name].float() * spread

    edit_tensors(folder, quantise)
    edit_json(folder / "config.json", quantization_config=settings)
    return widened


def opened(folder):
    (checkpoint := Checkpoint(str(folder))).open_weights()
    return checkpoint


def test_fp8_exports_as_transformers_reads_it(tmp_path, caplog):
    in_fp8(folder := make_checkpoint(tmp_path / "model", num_hidden_layers=1), FP8, (16, 32))
    export(folder, bundle := tmp_path / "engines", target="onnxruntime")
    assert "no use for" not in caplog.text and "quant" not in (bundle / "config.json").read_text()
    prompt = random_prompt(30)
    for backend in "onnxruntime", "torch":
        found = LLM(bundle, backend=backend).next_logits(prompt, "dense")
        np.testing.assert_allclose(found, last_logits(load_model(folder), prompt), atol=1e-3, rtol=0)
    assert Diff(bundle, str(folder), None, None).compare(None, "dense").faults == []


@pytest.mark.parametrize(
    ("settings", "block", "suffix"),
    [
        (FP8 | {"weight_block_size": [40, 48]}, (40, 48), "_scale_inv"),
        (FP8 | {"weight_block_size": None}, (99, 99), "_scale_inv"),
        (COMPRESSED, (1, 99), "_scale"),
    ],
    ids=["blocks that overhang", "a scale a tensor", "a scale a row"],
)
def test_any_rows_of_fp8_are_widened(tmp_path, settings, block, suffix):
    widened = in_fp8(make_checkpoint(tmp_path, num_hidden_layers=1, tokenizer=False), settings, block, suffix)
    assert torch.equal(opened(tmp_path).tensors[MATRIX].rows(35, 90), widened[MATRIX][35:90])


def test_experts_in_fp8_are_widened_and_then_stacked(tmp_path):
    settings = {"num_hidden_layers": 1, "num_experts": 3, "num_experts_per_tok": 1, "moe_intermediate_size": 32}
    in_fp8(make_checkpoint(tmp_path, family="qwen3_moe", tokenizer=False, **settings), FP8, (16, 32))
    assert torch.equal(opened(tmp_path).tensors[STACK].whole(), load_model(tmp_path).get_parameter(STACK))


@pytest.fixture
def mxfp4(tmp_path):
    """The checkpoint's folder, and what transformers makes of one stack."""
    folder = make_checkpoint(tmp_path, family="gpt_oss", tokenizer=False, num_hidden_layers=1, num_local_experts=4)
    blocks, scales = torch.randint(256, (4, 192, 2, 16)).byte(), torch.randint(118, 126, (4, 192, 2)).byte()

    def pack(tensors):
        del tensors[STACK]
        tensors |= {f"{STACK}_blocks": blocks, f"{STACK}_scales": scales}

    edit_tensors(folder, pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, convert_moe_packed_tensors(blocks, scales)


def test_mxfp4_is_widened_as_transformers_does_it(mxfp4):
    folder, expected = mxfp4
    assert torch.equal(opened(folder).tensors[STACK].rows(1, 3), expected[1:3])


@pytest.mark.parametrize("part", ["blocks", "scales"])
def test_a_missing_part_of_mxfp4_is_named(mxfp4, part):
    edit_tensors(mxfp4[0], lambda tensors: tensors.pop(f"{STACK}_{part}"))
    with pytest.raises(LazyLLMError, match=f"lacks the tensor {STACK}_{part}"):
        opened(mxfp4[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop(f"{MATRIX}_scale_inv"), f"lacks the tensor {MATRIX}_scale_inv"),
        (lambda tensors: tensors.pop(MATRIX), f"lacks the tensor {MATRIX}$"),
        (
            lambda tensors: tensors.update({f"{MATRIX}_scale_inv": torch.ones(5, 2)}),
            r"scale_inv has the shape \[5, 2\]",
        ),
        (lambda tensors: tensors.update({MATRIX: tensors[MATRIX].view(torch.int8)}), "is I8, not FP8"),
    ],
)
def test_a_missing_or_wrong_scale_is_named(tmp_path, change, message):
    in_fp8(make_checkpoint(tmp_path, num_hidden_layers=1, tokenizer=False), FP8, (16, 32))
    edit_tensors(tmp_path, change)
    with pytest.raises(LazyLLMError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes", "compressed-tensors", "modelopt"])
def test_other_quantised_forms_are_refused_by_name(checkpoint_copy, method):
    settings = json.loads(json.dumps(COMPRESSED).replace("8", "4")) | {"quant_method": method, "quant_algo": "NVFP4"}
    edit_json(checkpoint_copy / "config.json", quantization_config=settings)
    with pytest.raises(LazyLLMError, match=f"quantization_config is for {method}"):
        Checkpoint(str(checkpoint_copy))
