"""A random-weight checkpoint of Llama-2-7B's width, written a shard at a time."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from lazyllm_runtime.backends.torch.skeleton import Skeleton


def write_llama2_7b(folder: Path, layers: int, max_context: int = 4096) -> Path:
    config = LlamaConfig(num_hidden_layers=layers, max_position_embeddings=max_context, eos_token_id=None)
    config.save_pretrained(folder)  # LlamaConfig's other defaults are that model's shape.
    skeleton, shard_of = Skeleton(config, torch.float16), {}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    for layer in [None, *range(layers)]:
        tensors = {
            name: (0.02 * torch.randn(parameter.shape, device=device) + (parameter.ndim == 1)).half().cpu()
            for name, parameter in skeleton.parameters(layer).items()
        }
        save_file(tensors, folder / f"model-{layer}.safetensors")
        shard_of |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return folder
