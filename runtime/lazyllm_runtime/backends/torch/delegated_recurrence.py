"""Hand a recurrent layer's convolution and scan to our caller, as delegated_attention.py does with attention.

transformers has no interface for these. But its layers all call a few functions of the same names, for which it swaps
in kernels itself. A module gets a copy of its `forward` that finds ours by those names, so no other model is touched.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lazyllm_runtime.bundle.manifest import GATED_DELTA, MAMBA2, Recurrence, is_possible_recurrence
from lazyllm_runtime.errors import LazyLLMError

Recur = Callable[[Recurrence, Tensor, Tensor, Tensor | None], Tensor]
"""(its kind, inputs [1, rows, channels], taps [taps + 1, channels], gates [1, rows, 3, heads]) -> [1, rows, width]

All are float32. docs/architecture.md defines them.
"""

_CONVOLUTION, _DELTA_RULE, _MAMBA2_SCAN = "causal_conv1d_forward", "torch_chunk_gated_delta_rule", "mamba2_scan_forward"
_NEVER_REACHED = "torch_recurrent_gated_delta_rule", "mamba2_split_conv1d_scan_combined"
"""The first needs transformers' own cache, and the second is for training."""
_MIXES_TOKENS = re.compile("conv1d|scan|delta|recurrent")
_SUPPORTED = "of state-space, recurrent and convolution layers, only Gated DeltaNet, Mamba-2 and short convolutions are"
_recur: ContextVar[Recur | None] = ContextVar("recur")


@contextmanager
def recurring_with(recur: Recur | None) -> Iterator[None]:
    token = _recur.set(recur)
    try:
        yield
    finally:
        _recur.reset(token)


def mixers(layer: nn.Module) -> list[nn.Module]:
    """The modules that own a convolution over tokens."""
    return [module for module in layer.modules() if any(isinstance(each, nn.Conv1d) for each in module.children())]


def require_delegable(index: int, mixer: nn.Module) -> None:
    called = _functions_called(mixer)
    others = sorted(filter(_MIXES_TOKENS.search, called - {_CONVOLUTION, _DELTA_RULE, _MAMBA2_SCAN, *_NEVER_REACHED}))
    if others or _CONVOLUTION not in called:
        cause = f"calls {others[0]}" if others else f"has a convolution that is not transformers' {_CONVOLUTION}"
        raise LazyLLMError(
            f"layer {index} ({type(mixer).__name__}) {cause}, which is not supported; {_SUPPORTED}, "
            "as transformers 5.27 has them"
        )


def require_mixer(index: int, layer: nn.Module, kind: str) -> None:
    """Of a layer that its config calls recurrent. Every recurrence that we know begins with a convolution."""
    if not mixers(layer):
        raise LazyLLMError(
            f"layer {index} has a kind of {kind} with no convolution, which is not supported; {_SUPPORTED}"
        )


def delegate_recurrence(index: int, mixer: nn.Module) -> None:
    require_delegable(index, mixer)
    original, seam = _own_forward(mixer), _Seam(bool(_functions_called(mixer) & {_DELTA_RULE, _MAMBA2_SCAN}))
    ours = {_CONVOLUTION: seam.convolve, _DELTA_RULE: seam.delta_rule, _MAMBA2_SCAN: seam.mamba2_scan}
    forward = FunctionType(
        original.__code__, original.__globals__ | ours, None, original.__defaults__, original.__closure__
    )
    forward.__kwdefaults__ = original.__kwdefaults__
    vars(mixer)["forward"] = MethodType(forward, mixer)


def _own_forward(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _functions_called(module: nn.Module) -> set[str]:
    forward = _own_forward(module)
    return {name for name in forward.__code__.co_names if callable(forward.__globals__.get(name))}


class _Seam:
    """If a scan follows the convolution, the two are one call, and the scan takes its inputs from the channels.

    The export's check shows that the layer does nothing else between them.
    """

    def __init__(self, scans: bool) -> None:
        self._scans = scans
        self._waiting: list[tuple[Recurrence, Tensor, Tensor]] = []

    def convolve(
        self, conv1d: nn.Conv1d, states: Tensor, cache: None, layer: int, activation: str | None = None, **options: Any
    ) -> Tensor:
        """[1, channels, rows] -> the same shape"""
        (channels, group, size), dilation = conv1d.weight.shape, options.get("dilation", 1)
        if activation not in (None, "silu", "swish") or dilation != 1 or group != 1:
            raise LazyLLMError(
                f"a convolution with the activation {activation!r}, a dilation of {dilation} and groups of {group} is "
                "not supported; it must be of single channels and undilated, with SiLU or nothing after it"
            )
        weights = conv1d.weight.float().squeeze(1).T
        bias = torch.zeros_like(weights[:1]) if conv1d.bias is None else conv1d.bias.float()[None]
        call = Recurrence(channels, size, bool(activation)), states.mT.float(), torch.cat([weights, bias])
        if not self._scans:
            return _delegate(*call, None).to(states.dtype).mT
        self._waiting[:] = [call]
        return states

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        """key [1, rows, key_heads, key_size], value [1, rows, heads, value_size], g and beta [1, rows, heads]"""
        if not options.get("use_qk_l2norm_in_kernel"):
            raise LazyLLMError("a delta rule whose keys are not normalised is not supported")
        (heads, value_size), key_size = value.shape[2:], key.shape[3]
        result = self._scan(GATED_DELTA, heads, key_size, value_size, g, beta, torch.zeros_like(g))
        return torch.unflatten(result.to(value.dtype), 2, (heads, value_size)), None

    def mamba2_scan(
        self, mixer: Any, values: Tensor, keys: Tensor, queries: Tensor, steps: Tensor, cache: None, **_: Any
    ) -> Tensor:
        """Its C, B and x are queries, keys and values. steps [1, rows, heads]"""
        rates = nn.functional.softplus(steps.float() + mixer.dt_bias.float()).clamp(*mixer.time_step_limit)
        gates = -mixer.A_log.float().exp() * rates, rates, mixer.D.float().expand_as(rates)
        return self._scan(MAMBA2, mixer.num_heads, mixer.ssm_state_size, mixer.head_dim, *gates)

    def _scan(self, rule: str, heads: int, key_size: int, value_size: int, *gates: Tensor) -> Tensor:
        kind, inputs, taps = self._waiting.pop()
        key_heads = (kind.channels - heads * value_size) // (2 * key_size)  # The layer may have repeated them.
        kind = replace(kind, rule=rule, heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size)
        return _delegate(kind, inputs, taps, torch.stack([each.float() for each in gates], 2))


def _delegate(kind: Recurrence, inputs: Tensor, taps: Tensor, gates: Tensor | None) -> Tensor:
    if not is_possible_recurrence(kind):
        raise LazyLLMError(f"a recurrent layer of these sizes is not supported: {kind}")
    recur = _recur.get()
    assert recur
    return recur(kind, inputs, taps, gates)
