"""Attention over a forest, registered with transformers.

Its cost is that of the sequences, never of the flat row squared.

transformers asks a mask function what each kind of layer may see, and hands the answer to the attention function.
Ours answers with a `Layout`. That way reaches every layer, also in models that drop keyword arguments and when
a checkpointed layer runs again. There are three kernels:

- CUDA, half precision: one variable-length FlashAttention call, and a second for long shared prefixes.
- CPU: FlashAttention in blocks, one for each segment and one for all the descendants of a shared prefix.
- Otherwise (dropout, soft-capping, a window or head size that the kernel lacks, float32 on a GPU, a T4, images that are
  attended to both ways): a call for each segment.

Under chunked attention, a segment is cut where a chunk ends, and each piece is given only its chunk's keys.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from ltune.compat import causal_flash_attention, flash_has_windows
from ltune.model.device import compute_dtype, to_device
from ltune.model.kernels.cpu_attention import BlockAttention
from ltune.model.kernels.cuda_attention import Call, Copies, JoinedAttention, plan_calls
from ltune.model.kernels.forest import Forest
from ltune.model.kernels.lse_attention import CpuAttentionWithSinks, additive_mask, explicit_attention

NAME = "ltune_forest"
_WIDEST_FLASH_HEAD = 256
"""Gemma 4's global layers have wider ones, and its other layers do not."""
_POSITIONS = ("position_ids", "cache_position")
Kernel = Literal["eager", "sdpa", "blocks", "onednn_blocks", "varlen", "varlen_prefixes"]
_BLOCKS: tuple[Kernel, ...] = ("blocks", "onednn_blocks")
VARLEN: tuple[Kernel, ...] = ("varlen", "varlen_prefixes")
"""The CUDA kernels. They are speed-ups too, and the second needs the first."""


class Declined(Exception):
    """A speed-up does not apply to this model."""


class _Mask:
    """What a model gets in the place of its attention mask."""

    def __getitem__(self, index: Any) -> Self:
        """Gemma 4 takes the queries that it needs from the mask, before the layers that reuse keys and values."""
        parts = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise Declined("it takes a part of its attention mask")
        return self


@dataclass(frozen=True)
class Reach(_Mask):
    """How far back one kind of layer sees: a window's length, or to the start of the token's chunk."""

    window: int | None = None
    chunk: int | None = None

    @classmethod
    def of(cls, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> "Reach":
        """From what transformers gives a mask function."""
        if not local_size:
            return cls()
        pairs = (local_size, local_size - 1), (local_size - 1, 0), (local_size, 0)
        try:
            seen = [bool(mask_function(*torch.tensor([0, 0, query, key]))) for query, key in pairs]
        except (RuntimeError, IndexError):
            seen = []
        if seen[1:] != [True, False]:
            raise Declined("its local attention is neither a sliding window nor in chunks")
        return cls(window=local_size) if seen[0] else cls(chunk=local_size)

    def first_seen(self, positions: Any) -> Any:
        """For a position or an array of them. It may be negative."""
        if self.window:
            return positions - self.window + 1
        return positions - positions % self.chunk if self.chunk else positions * 0


@dataclass
class Layout(_Mask):
    """A forest as one kind of layer sees it. What is derived from it is made once, for all those layers."""

    forest: Forest
    device: torch.device
    kernel: Kernel
    window: int | None = None
    chunk: int | None = None
    ahead: NDArray[np.int64] | None = None
    """For each slot, how many later ones it sees too. They are of its own image, and so of its own segment."""
    _masks: dict[tuple[int, ...], Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def _pieces(self) -> list[tuple[int, NDArray[np.int64]]]:
        """Runs of queries, each with its length and the slots that any of it sees. Those end with its own."""
        reach, pieces = Reach(self.window, self.chunk), []
        for segment in self.forest.segments:
            visible = self.forest.visible(segment)
            cuts = range(reach.first_seen(segment.depth), len(visible), self.chunk)[1:] if self.chunk else ()
            for start, stop in pairwise([segment.depth, *cuts, len(visible)]):
                pieces.append((stop - start, visible[max(reach.first_seen(start), 0) : stop]))
        return pieces

    @cached_property
    def query_lengths(self) -> list[int]:
        return [length for length, _ in self._pieces]

    @cached_property
    def key_lengths(self) -> list[int]:
        return [len(keys) for _, keys in self._pieces]

    @cached_property
    def key_slots(self) -> Tensor | None:
        """What each run sees, one after another. None if that is just the row."""
        if self.key_lengths == self.query_lengths:
            return None
        return to_device(np.concatenate([keys for _, keys in self._pieces]), self.device)

    @cached_property
    def offsets(self) -> list[Tensor]:
        """Where each run's queries start, and its keys."""
        lengths = (self.query_lengths, self.key_lengths)
        return [to_device(np.cumsum([0, *part], dtype=np.int32), self.device) for part in lengths]

    @cached_property
    def joined_calls(self) -> tuple[Call, Call] | None:
        return plan_calls(self.forest, self.device) if self.kernel == "varlen_prefixes" and not self.is_local else None

    @cached_property
    def single_call(self) -> Call:
        queries = np.split(np.arange(len(self.forest.ids)), np.cumsum(self.query_lengths[:-1], dtype=int))
        return Call.of(queries, [keys for _, keys in self._pieces], self.device)

    @property
    def is_local(self) -> bool:
        return bool(self.window or self.chunk)

    def mask(self, first: int, queries: int, keys: int, dtype: torch.dtype) -> Tensor:
        """[queries, keys], to be added to the scores. The queries start at the slot `first`, and are the last keys."""
        key = (queries, keys) if self.ahead is None else (queries, keys, first)
        if key not in self._masks:
            seen = torch.ones(queries, keys, dtype=torch.bool, device=self.device).tril_(keys - queries)
            if self.ahead is not None:
                last = np.arange(keys - queries, keys) + self.ahead[first : first + queries]
                seen = torch.arange(keys, device=self.device) <= to_device(last[:, None], self.device)
            seen = seen.triu_(keys - queries - self.window + 1) if self.window else seen
            self._masks[key] = additive_mask(~seen, dtype)
        return self._masks[key]


_current: ContextVar[Layout] = ContextVar("layout")


@contextmanager
def attending(
    forest: Forest, device: torch.device, kernel: Kernel, ahead: NDArray[np.int64] | None = None
) -> Iterator[None]:
    token = _current.set(Layout(forest, device, kernel, ahead=ahead))
    try:
        yield
    finally:
        _current.reset(token)


def _layout(**arguments: Any) -> Layout:
    layout, reach = _current.get(), Reach.of(**arguments)
    is_reached = (reach.window or reach.chunk or np.inf) <= layout.forest.positions.max()
    return replace(layout, window=reach.window, chunk=reach.chunk) if is_reached else layout


def _variable_length(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float | None, sinks: Tensor | None
) -> Tensor:
    """FlashAttention aligns a segment's queries with the last of its keys, which is what a forest needs."""
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
    if layout.joined_calls or sinks is not None:
        calls = layout.joined_calls or (layout.single_call, None)
        return JoinedAttention.apply(q, k, v, *calls, scale, sinks, layout.window).unsqueeze(0)
    if layout.key_slots is not None:
        k, v = Copies.apply(k, layout.key_slots), Copies.apply(v, layout.key_slots)
    query_offsets, key_offsets = layout.offsets
    lengths = query_offsets, key_offsets, max(layout.query_lengths), max(layout.key_lengths)
    return causal_flash_attention(q, k, v, lengths, scale, layout.window).unsqueeze(0)


def _by_segment(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layout: Layout,
    scale: float | None,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Each key head is a row of the batch, and its query heads all see a view of it.

    CUDA's memory-efficient kernel takes no grouped heads, and a copy for each would be kept for the backward pass.
    """
    k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (k, v))
    if layout.key_slots is not None:
        k, v = Copies.apply(k, layout.key_slots), Copies.apply(v, layout.key_slots)
    q, k, v = q.squeeze(0).unflatten(0, (k.shape[1], -1)), k.transpose(0, 1)[:, None], v.transpose(0, 1)[:, None]
    outputs, scale = [], scale or q.shape[-1] ** -0.5
    sinks = None if sinks is None else sinks.view(*q.shape[:2], 1)
    has_kernel = sinks is None or (layout.kernel in _BLOCKS and not dropout and q.shape[-1] == v.shape[-1])
    parts = q.split(layout.query_lengths, 2), k.split(layout.key_lengths, 2), v.split(layout.key_lengths, 2)
    for first, queries, *pair in zip(accumulate([0, *layout.query_lengths[:-1]]), *parts, strict=True):
        keys, values = (tensor.expand(-1, q.shape[1], -1, -1) for tensor in pair)
        shape = queries.shape[2], keys.shape[2]
        is_explicit = softcap or layout.kernel == "eager" or not has_kernel
        causal = shape[0] == shape[1] <= (layout.window or shape[1]) and not is_explicit and layout.ahead is None
        bias = None if causal else layout.mask(first, *shape, q.dtype)
        if is_explicit:
            output, _ = explicit_attention(queries, keys, values, bias, scale, softcap, dropout, sinks)
        elif sinks is not None:
            output = CpuAttentionWithSinks.apply(queries, keys, values, sinks, bias, scale)
        else:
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
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, size], key and value [1, key heads, tokens, size] -> [1, tokens, heads, size].

    `s_aux` is transformers' name for the sinks, a score for each head.
    """
    layout = attention_mask
    if not isinstance(layout, Layout):
        raise Declined("it makes its own attention mask")
    if options.get("position_bias") is not None:
        raise Declined("its attention has a position bias")
    # Such an input may matter only in long rows, as the choices of sparse attention do, where no probe would show it.
    if unknown := [name for name, value in options.items() if isinstance(value, Tensor) and name not in _POSITIONS]:
        raise Declined(f"its attention also takes {' and '.join(unknown)}")
    dtype = compute_dtype(value)
    q, k, v = query.to(dtype), key.to(dtype), value.to(dtype)
    if layout.kernel != "eager" and layout.ahead is None and not dropout and not softcap and q.shape[-1] == v.shape[-1]:
        if layout.kernel in VARLEN and q.shape[-1] <= _WIDEST_FLASH_HEAD and (flash_has_windows() or not layout.window):
            return _variable_length(q, k, v, layout, scaling, s_aux), None
        if layout.kernel in _BLOCKS and not layout.is_local and s_aux is None:
            return BlockAttention.apply(
                q, k, v, layout.forest.segments, scaling, layout.kernel == "onednn_blocks"
            ), None
    return _by_segment(q, k, v, layout, scaling, dropout, softcap, s_aux), None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, _layout)
