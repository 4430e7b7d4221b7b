"""Attention over a forest, registered with transformers.

Its cost is that of the sequences, never of the flat row squared.

transformers asks a mask function what each kind of layer may see, and hands the answer to the attention function.
Ours answers with a `Layout`. That way reaches every layer, also in models that drop keyword arguments and when
a checkpointed layer runs again. There are three kernels:

- CUDA, half precision: one variable-length FlashAttention call, and a second for long shared prefixes.
- CPU: FlashAttention in blocks, one for each segment and one for all the descendants of a shared prefix.
- Otherwise (dropout, a window that the kernel lacks, soft-capping, float32 on a GPU, a T4): a call for each segment.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from ltune.compat import causal_flash_attention, flash_has_windows
from ltune.model.device import compute_dtype, to_device
from ltune.model.kernels.cpu_attention import BlockAttention
from ltune.model.kernels.cuda_attention import Call, Copies, JoinedAttention, plan_calls
from ltune.model.kernels.forest import Forest
from ltune.model.kernels.lse_attention import additive_mask, explicit_attention

NAME = "ltune_forest"
_POSITIONS = ("position_ids", "cache_position")
Kernel = Literal["eager", "sdpa", "blocks", "varlen", "varlen_prefixes"]
VARLEN: tuple[Kernel, ...] = ("varlen", "varlen_prefixes")
"""The CUDA kernels. They are speed-ups too, and the second needs the first."""


class Declined(Exception):
    """A speed-up does not apply to this model."""


@dataclass
class Layout:
    """A forest as one kind of layer sees it. What is derived from it is made once, for all those layers."""

    forest: Forest
    device: torch.device
    kernel: Kernel
    window: int | None = None
    _masks: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def query_lengths(self) -> list[int]:
        return [segment.stop - segment.start for segment in self.forest.segments]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [segment.depth + segment.stop - segment.start for segment in self.forest.segments]

    @cached_property
    def key_slots(self) -> Tensor | None:
        """What each segment sees, one segment after another. None if that is just the row."""
        if self.key_lengths == self.query_lengths:
            return None
        return to_device(np.concatenate([self.forest.visible(s) for s in self.forest.segments]), self.device)

    @cached_property
    def offsets(self) -> list[Tensor]:
        """Where each segment's queries start, and its keys."""
        lengths = (self.query_lengths, self.key_lengths)
        return [to_device(np.cumsum([0, *part], dtype=np.int32), self.device) for part in lengths]

    @cached_property
    def joined_calls(self) -> tuple[Call, Call] | None:
        return plan_calls(self.forest, self.device) if self.kernel == "varlen_prefixes" and not self.window else None

    def mask(self, queries: int, keys: int, dtype: torch.dtype) -> Tensor:
        """[queries, keys], to be added to the scores. The queries are the last of the keys."""
        if (queries, keys) not in self._masks:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=self.device).tril_(keys - queries)
            seen = seen.triu_(keys - queries - self.window + 1) if self.window else seen
            self._masks[queries, keys] = additive_mask(~seen, dtype)
        return self._masks[queries, keys]


_current: ContextVar[Layout] = ContextVar("layout")


@contextmanager
def attending(forest: Forest, device: torch.device, kernel: Kernel) -> Iterator[None]:
    token = _current.set(Layout(forest, device, kernel))
    try:
        yield
    finally:
        _current.reset(token)


def _layout(mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> Layout:
    layout = _current.get()
    if not local_size:
        return layout
    # Chunked attention has a local size too, but there the first token of a chunk cannot see the one before it.
    try:
        slides = bool(mask_function(*torch.tensor([0, 0, local_size, local_size - 1])))
    except (RuntimeError, IndexError):
        slides = False
    if not slides:
        raise Declined("its local attention is not a sliding window")
    return replace(layout, window=local_size) if local_size < max(layout.key_lengths) else layout


def _variable_length(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None) -> Tensor:
    """FlashAttention aligns a segment's queries with the last of its keys, which is what a forest needs."""
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
    if layout.joined_calls:
        return JoinedAttention.apply(q, k, v, *layout.joined_calls, scale).unsqueeze(0)
    if layout.key_slots is not None:
        k, v = Copies.apply(k, layout.key_slots), Copies.apply(v, layout.key_slots)
    query_offsets, key_offsets = layout.offsets
    lengths = query_offsets, key_offsets, max(layout.query_lengths), max(layout.key_lengths)
    return causal_flash_attention(q, k, v, lengths, scale, layout.window).unsqueeze(0)


def _by_segment(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None, dropout: float, softcap: float | None
) -> Tensor:
    """Each key head is a row of the batch, and its query heads all see a view of it.

    CUDA's memory-efficient kernel takes no grouped heads, and a copy for each would be kept for the backward pass.
    """
    k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (k, v))
    if layout.key_slots is not None:
        k, v = Copies.apply(k, layout.key_slots), Copies.apply(v, layout.key_slots)
    q, k, v = q.squeeze(0).unflatten(0, (k.shape[1], -1)), k.transpose(0, 1)[:, None], v.transpose(0, 1)[:, None]
    outputs = []
    parts = q.split(layout.query_lengths, 2), k.split(layout.key_lengths, 2), v.split(layout.key_lengths, 2)
    for queries, *pair in zip(*parts, strict=True):
        keys, values = (tensor.expand(-1, q.shape[1], -1, -1) for tensor in pair)
        shape = queries.shape[2], keys.shape[2]
        if softcap or layout.kernel == "eager":
            mask, factor = layout.mask(*shape, q.dtype), scale or q.shape[-1] ** -0.5
            output, _ = explicit_attention(queries, keys, values, mask, factor, softcap, dropout)
        else:
            causal = shape[0] == shape[1] <= (layout.window or shape[1])
            bias = None if causal else layout.mask(*shape, q.dtype)
            output = functional.scaled_dot_product_attention(queries, keys, values, bias, dropout, causal, scale=scale)
        outputs.append(output.permute(2, 0, 1, 3))
    return torch.cat(outputs).flatten(1, 2)[None]


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, size], key and value [1, key heads, tokens, size] -> [1, tokens, heads, size]."""
    layout = attention_mask
    if not isinstance(layout, Layout):
        raise Declined("it makes its own attention mask")
    if options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise Declined("its attention has sinks or a position bias")
    # Such an input may matter only in long rows, as the choices of sparse attention do, where no probe would show it.
    if unknown := [name for name, value in options.items() if isinstance(value, Tensor) and name not in _POSITIONS]:
        raise Declined(f"its attention also takes {' and '.join(unknown)}")
    dtype = compute_dtype(value)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if layout.kernel != "eager" and not dropout and not softcap and q.shape[-1] == v.shape[-1]:
        if layout.kernel in VARLEN and (flash_has_windows() or not layout.window):
            return _variable_length(q, k, v, layout, scaling), None
        if layout.kernel == "blocks" and not layout.window:
            return BlockAttention.apply(q, k, v, layout.forest.segments, scaling), None
    return _by_segment(q, k, v, layout, scaling, dropout, softcap), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _layout)
