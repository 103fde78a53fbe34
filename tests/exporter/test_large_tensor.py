import shutil

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from lazyllm_export import export
from lazyllm_runtime.backends.torch.skeleton import Skeleton
from lazyllm_tools.diff import Diff


def test_a_tensor_over_2_gb_exports_and_passes_diff(tmp_path):
    sizes = {"vocab_size": 128256, "hidden_size": 4608, "intermediate_size": 32, "head_dim": 16}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True)
    config.save_pretrained(tmp_path / "checkpoint")
    torch.manual_seed(0)
    # The count of values is odd, so no two rows are alike and an offset that wraps would show.
    values = 0.1 * torch.randn(1_000_003, dtype=torch.bfloat16)
    tensors = {
        name: values.repeat(weight.numel() // len(values) + 1)[: weight.numel()].view(weight.shape)
        for name, weight in Skeleton(config, torch.float32).model.named_parameters()
    }
    save_file(tensors, tmp_path / "checkpoint" / "model.safetensors")
    del tensors
    try:
        export(tmp_path / "checkpoint", tmp_path / "engines", target="onnxruntime", max_context=32)
        assert (tmp_path / "engines" / "outer.safetensors").stat().st_size > 2**31
        assert Diff(tmp_path / "engines", str(tmp_path / "checkpoint"), None, None).compare(None, "dense").faults == []
    finally:
        shutil.rmtree(tmp_path)
