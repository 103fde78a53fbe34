"""Attention for one sequence, on the fastest of torch's kernels that is right for its shape."""

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention

from lazyllm_plugins.paging import LayerSettings
from lazyllm_runtime.backends.memory import round_up
from lazyllm_runtime.backends.paged.prefill import PrefillAttention

_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
CUDNN_ROWS = 512
"""cuDNN builds a plan for each new shape, so it gets only long prompts, padded to a multiple of this."""
_FEW_ROWS = 16
"""Fused kernels divide work by query rows, so up to this many would leave most of a GPU idle."""
_WIDEST_FLASH_HEAD = 256


class FusedPrefill(PrefillAttention):
    def _has_causal_kernel(self, layer: LayerSettings) -> bool:
        return not layer.softcap and layer.sinks is None and layer.head_size <= _WIDEST_FLASH_HEAD

    def _causal(self, layer: LayerSettings, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return causal_attention(queries[None], keys[None], values[None], layer.scale)[0]

    def _masked(self, layer: LayerSettings, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        bias = torch.zeros_like(visible, dtype=queries.dtype).masked_fill_(~visible, -torch.inf)
        return masked_attention(queries[None], keys[None], values[None], bias, layer.scale, layer.softcap, layer.sinks)[
            0
        ]


def causal_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """query [1, heads, rows, head_size], keys and values [1, kv_heads, filled, head_size] -> the shape of query"""
    (_, heads, rows, _), (_, kv_heads, filled, _) = query.shape, keys.shape
    if query.is_cuda and query.dtype == torch.float32:  # Its only fused kernel takes no groups.
        keys, values = (each.repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
    grouped = heads != keys.shape[1]
    if rows == filled >= 2 * CUDNN_ROWS:  # cuDNN's mask is aligned top-left, so it needs a square.
        padding = 0, 0, 0, round_up(rows, CUDNN_ROWS) - rows
        query, keys, values = (pad(each, padding) for each in (query, keys, values))
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, *_ANY_SHAPE]):  # torch puts it first where it is the faster.
            context = scaled_dot_product_attention(query, keys, values, is_causal=True, scale=scale, enable_gqa=grouped)
        return context[:, :, :rows]
    with sdpa_kernel(_ANY_SHAPE):
        causal = causal_lower_right(1, 1)  # Its constructor allocates 2 x rows x filled on the host, and never uses it.
        causal.seq_len_q, causal.seq_len_kv = rows, filled
        return scaled_dot_product_attention(query, keys, values, causal, scale=scale, enable_gqa=grouped)


def masked_attention(
    query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float, softcap: float, sinks: Tensor | None = None
) -> Tensor:
    """As `causal_attention`, with bias [rows, filled], and sinks [heads]."""
    (_, heads, rows, head_size), kv_heads = query.shape, keys.shape[1]
    # A group's heads become more rows of one head, because the fused kernels that take a mask do not take groups.
    folded = query.reshape(1, kv_heads, -1, head_size)
    bias = bias.repeat(heads // kv_heads, 1) if rows > 1 else bias
    if rows <= _FEW_ROWS or softcap or sinks is not None:
        logits = scale * _float32_product(folded[0], keys[0].mT)
        logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) + bias
        if sinks is not None:
            logits = torch.cat([logits, sinks.float().repeat_interleave(rows).view(kv_heads, -1, 1)], -1)
        context = logits.softmax(-1)[..., : keys.shape[2]].to(values.dtype) @ values[0]
    else:
        with sdpa_kernel(_ANY_SHAPE):
            context = scaled_dot_product_attention(folded, keys, values, bias, scale=scale)
    return context.reshape(query.shape)


def _float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Rounded to bfloat16, a logit near 40 would move its probability by a tenth."""
    if left.is_cuda and left.dtype != torch.float32 and not left.requires_grad:
        return torch.bmm(left, right, torch.float32)  # It copies no keys, but only CUDA has it.
    return left.float() @ right.float()
