"""A frozen tower on the CPUs where torch's own kernels are slow. It replaces torch's calls, and knows no family."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ltune.model.device import compute_dtype
from ltune.model.kernels import onednn_attention
from ltune.model.kernels.matmuls import onednn_linear

_FEW_KEYS = 256
"""Below it, oneDNN's many calls cost more than they gain."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    is_plain = attn_mask is None and not (dropout_p or is_causal) and query.shape == key.shape == value.shape
    if not (is_plain and query.ndim == 4 and key.shape[2] >= _FEW_KEYS):
        return None
    tiles = zip(*(tensor.to(compute_dtype(value)).split(1) for tensor in (query, key, value)), strict=True)
    scale = scale or query.shape[-1] ** -0.5
    return torch.cat([onednn_attention.attention(q, k, v, False, scale).output for q, k, v in tiles])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """In half precision, torch calls oneDNN itself."""
    if not compute_dtype(input) == weight.dtype == torch.float32:
        return None
    return onednn_linear(input.reshape(-1, input.shape[-1]), weight, bias).view(*input.shape[:-1], -1)


_KERNELS: dict[Any, Callable[..., Tensor | None]] = {
    functional.scaled_dot_product_attention: _attention,
    functional.linear: _linear,
}
"""Each gives None for a call that torch does better."""


class OneDnn(TorchFunctionMode):
    """For a pass without gradients."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _KERNELS[func](*args, **kwargs or {}) if func in _KERNELS else None
        return func(*args, **kwargs or {}) if result is None else result
