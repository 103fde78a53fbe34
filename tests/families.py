"""Settings for tiny random models of each family, chosen so that every feature changes the logits."""

MIXED = ["sliding_attention", "full_attention", "sliding_attention"]


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **settings}}


FAMILIES = {
    "mistral": {"sliding_window": 8},
    "qwen2": {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 32, **rope("yarn", factor=4.0, original_max_position_embeddings=40)},
    "phi3": {
        "sliding_window": 30,
        "original_max_position_embeddings": 100,
        **rope("longrope", partial_rotary_factor=0.75, short_factor=[1, 1.2, 1.5, 2, 3, 4], long_factor=[9.0] * 6),
    },
    "gemma2": {
        "head_dim": 16,
        "sliding_window": 8,
        "query_pre_attn_scalar": 10,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 8,
        "query_pre_attn_scalar": 10,
        "layer_types": MIXED,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
            "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0},
        },
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 2},
    # Nothing in the exporter was written for these.
    "gpt_neox": rope("dynamic", factor=2.0, partial_rotary_factor=0.5),
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "logits_scaling": 2.0,
        "attention_multiplier": 0.3,
    },
    "cohere": {"logit_scale": 0.5, "use_qk_norm": True},
    "gptj": {"rotary_dim": 8},
    "smollm3": {"no_rope_layers": [1, 0, 1]},
}
