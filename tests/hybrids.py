"""Tiny random models with recurrent layers."""

from pathlib import Path

import torch

from tests.checkpoints import edit_tensors, make_checkpoint

STORED_BUNDLE = Path(__file__).parent / "fixtures" / "hybrid"
"""Gated DeltaNet in six layers of width 32, of which 1 and 3 attend, with one KV head of 16."""
LINEAR = ["linear_attention", "full_attention", "linear_attention", "full_attention", "linear_attention"]
_DELTA = {
    "layer_types": LINEAR,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 32,
    "head_dim": 16,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = {"shared_expert_intermediate_size": 32}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 12, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_CONV = [kind.replace("linear_attention", "conv") for kind in LINEAR]
HYBRIDS = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA | _EXPERTS | _SHARED | {"linear_value_head_dim": 12},  # Not a size that our operator takes.
    "lfm2": {"layer_types": _CONV, "conv_bias": True},
    "granitemoehybrid": {"layer_types": LINEAR, **_MAMBA, "num_local_experts": 0, "shared_intermediate_size": 64},
}
OTHERS = {
    "qwen3_5_moe_text": _DELTA | _EXPERTS | _SHARED,
    "lfm2_moe": {"layer_types": _CONV, "num_dense_layers": 1} | _EXPERTS,
    "olmo_hybrid": _DELTA,
    "bamba": {"attn_layer_indices": [1, 3], **_MAMBA},
}


def hybrid_checkpoint(folder, family, **changes):
    """Its states decay slowly, or one that was wrong would soon be right again."""

    def slow_down(tensors):
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = torch.linspace(-5, 0.5, len(tensors[name]), dtype=tensors[name].dtype)

    settings = {"num_hidden_layers": len(LINEAR), **(HYBRIDS | OTHERS).get(family, {}), **changes}
    edit_tensors(make_checkpoint(folder, family=family, **settings), slow_down)
    return folder
