"""Every difference between the supported versions of torch, transformers and bitsandbytes."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_longlong
from functools import cache, partial
from typing import Any

import bitsandbytes
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

VARLEN_OPTIONS = frozenset(inspect.signature(varlen_attn).parameters)
"""torch 2.10 has `is_causal`, 2.11 has `scale` and `window_size` instead, and 2.12 adds `enable_gqa`."""


def flash_has_windows() -> bool:
    return "window_size" in VARLEN_OPTIONS


def causal_flash_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[Tensor, Tensor, int, int], scale: float | None, window: int | None
) -> Tensor:
    """q [queries, heads, size], k and v [keys, key heads, size]. `lengths` are `varlen_attn`'s offsets and maxima."""
    options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
    if not flash_has_windows():
        options = {"is_causal": True}
        if scale not in (None, q.shape[-1] ** -0.5):
            q = q * (scale * q.shape[-1] ** 0.5)
    if (groups := q.shape[1] // k.shape[1]) > 1:
        if "enable_gqa" in VARLEN_OPTIONS:
            options["enable_gqa"] = True
        else:
            k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    output = varlen_attn(q, k, v, *lengths, **options)
    assert isinstance(output, Tensor)
    return output


def cpu_name() -> str:
    """Empty where torch is too old to say."""
    return torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""


def cpu_has_bfloat16() -> bool:
    """x86's instructions for it, which every processor with AMX has too."""
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.cpu._is_avx512_bf16_supported()


@contextmanager
def sharding_integers() -> Iterator[None]:
    """Older FSDP makes each shard a trainable parameter and then freezes it, which fails for packed bytes."""
    constructor: Any = nn.Parameter.__new__
    defaults = constructor.__defaults__
    if torch.__version__ < "2.13":
        constructor.__defaults__ = (None, False)
    try:
        yield
    finally:
        constructor.__defaults__ = defaults


def reset_sharded(root: Any) -> None:
    """Forget a pass of an FSDP model that raised. Before torch 2.13, only the end of a backward pass does that."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    state._state_ctx.iter_forward_root = None
    state._root_post_backward_final_callback()


def sanitizes_control_tokens(tokenizer: Any) -> bool:
    """Whether markers that a message quotes stay plain text. transformers 5.17 has no such setting."""
    return getattr(tokenizer, "sanitize_control_tokens", False)


def _as_one_row(kernel: Any, packed: Any, scales: Any, out: Any, block: Any, rows: Any, columns: Any) -> None:
    if columns.value % block.value:
        rows, columns = c_longlong(1), c_longlong(rows.value * columns.value)
    kernel(packed, scales, out, block, rows, columns)


# On CPUs with AVX-512, bitsandbytes 0.50 takes the wrong scales where a row is not a whole number of blocks.
if bitsandbytes.__version__.startswith("0.50."):
    for _name in (f"cdequantize_blockwise_cpu_{a}_{b}" for a in ("nf4", "fp4") for b in ("fp32", "bf16", "fp16")):
        setattr(bitsandbytes.cextension.lib, _name, partial(_as_one_row, getattr(bitsandbytes.cextension.lib, _name)))


@cache
def _named_options(forward: Callable[..., Any]) -> frozenset[str] | None:
    parameters = inspect.signature(forward).parameters
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else frozenset(parameters)


def options_for(mixer: nn.Module, options: dict[str, Any]) -> dict[str, Any]:
    """Of its layer's. In earlier versions of transformers, LFM2's convolution takes only those that it names."""
    named = _named_options(type(mixer).forward)
    return options if named is None else {name: value for name, value in options.items() if name in named}
