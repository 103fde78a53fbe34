"""A bundle's own layers in torch, frozen, for gradients to pass through."""

import torch
from torch import Tensor

from lazyllm_runtime.backends.torch.backend import load_skeleton
from lazyllm_runtime.bundle import Bundle


class FrozenModel:
    def __init__(self, bundle: Bundle, device: torch.device) -> None:
        bundle.verify_files(".safetensors")
        # Small gradients vanish in float16.
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self._dtype = torch.bfloat16 if has_bfloat16 else torch.float32
        self._skeleton, self._device = load_skeleton(bundle, self._dtype, device), device
        self._windows = [kind.sliding_window for kind in bundle.manifest.attention]

    def _bias(self, visible: Tensor) -> Tensor:
        return torch.zeros_like(visible, dtype=self._dtype).masked_fill_(~visible, -torch.inf)
