"""Attention for a flat row of new tokens, over the keys and values that their sequences have in the cache.

A long prefix that sequences share meets all their queries in one matmul. That part and each sequence's own part are
joined through their log-sum-exps.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface

from ltune.engine.cache import SCRATCH_SLOT, Cache, Indices
from ltune.model.device import compute_dtype, to_device
from ltune.model.hardware import Hardware
from ltune.model.kernels.attention import Reach
from ltune.model.kernels.lse_attention import Attended, additive_mask, explicit_attention
from ltune.types import shared_length

NAME = "ltune_cached"
MIN_SHARED = 16
"""A shorter prefix saves less than its own matmul costs."""
_FEW_KEYS = 64
"""Padding up to this many costs less than another call."""


class Chunk(NamedTuple):
    """The new tokens of one sequence."""

    ids: list[int]
    is_new: list[bool]
    """False for a token that the cache has, and that is computed again for its logits."""
    slots: Indices
    """Of the whole sequence, these tokens last."""

    @property
    def start(self) -> int:
        return len(self.slots) - len(self.ids)


class _Block(NamedTuple):
    """Queries that see the same run of keys."""

    tokens: Indices
    """Their places in the flat row."""
    slots: Indices
    first_position: int
    """Of the keys."""


def _shared_prefixes(chunks: list[Chunk]) -> list[tuple[list[int], int]]:
    """Groups of chunks, each with the length of its prefix. The least length is the one that saves the most."""
    earlier = [chunk.slots[: chunk.start] for chunk in chunks]
    order = sorted(range(len(chunks)), key=lambda number: earlier[number].tobytes())
    # In sorted order, a run of sequences shares the least that any two neighbours in it share.
    overlaps = [shared_length(earlier[first], earlier[second]) for first, second in pairwise(order)]
    lengths = np.array(sorted((length for length in overlaps if length >= MIN_SHARED), reverse=True))
    if not len(lengths):
        return []
    least = lengths[np.argmax(lengths * np.arange(1, len(lengths) + 1))]
    cuts = [0, *(n + 1 for n, length in enumerate(overlaps) if length < least), len(order)]
    return [(order[low:high], min(overlaps[low : high - 1])) for low, high in pairwise(cuts) if high - low > 1]


def _padded(rows: list[Indices]) -> Indices:
    """Each with its own last entry: a neighbour's keys may be NaN, which no mask would hide."""
    table = np.empty((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)], target[len(row) :] = row, row[-1]
    return table


class _Call:
    """Blocks of about one size, padded for one call of the kernel."""

    def __init__(self, blocks: list[_Block], positions: Indices, horizons: Indices, device: torch.device) -> None:
        """`horizons` are the last positions that each token of the row sees."""
        self.tokens, slots = _padded([block.tokens for block in blocks]), _padded([block.slots for block in blocks])
        self.slots, self.keys = to_device(slots.ravel(), device), slots.shape[1]
        self._positions, self._firsts = positions[self.tokens], np.array([[block.first_position] for block in blocks])
        self._horizons, self._lengths = horizons[self.tokens], np.array([[len(block.slots)] for block in blocks])
        self._masks: dict[tuple[Reach, int], Tensor | None] = {}

    def mask(self, reach: Reach, repeats: int, like: Tensor) -> Tensor | None:
        """[blocks, 1, queries x repeats, keys], to be added. None if every query sees every key."""
        if (reach, repeats) not in self._masks:
            last = np.minimum(self._horizons - self._firsts, self._lengths - 1)
            first = reach.first_seen(self._positions) - self._firsts
            mask = None
            if first.max() > 0 or last.min() < self.keys - 1:
                low, high = to_device(np.stack([first, last]).repeat(repeats, 2), like.device)[:, :, None, :, None]
                key = torch.arange(self.keys, device=like.device)
                mask = additive_mask((key < low) | (key > high), like.dtype)
            self._masks[reach, repeats] = mask
        return self._masks[reach, repeats]


class _Part:
    """Blocks in which a token is at most once."""

    def __init__(self, blocks: list[_Block], positions: Indices, horizons: Indices, device: torch.device) -> None:
        alike = defaultdict(list)
        for block in blocks:
            sizes = len(block.tokens), max(len(block.slots), _FEW_KEYS)
            alike[tuple((size - 1).bit_length() for size in sizes)].append(block)
        self.calls = [_Call(members, positions, horizons, device) for members in alike.values()]
        queries = np.concatenate([call.tokens.ravel() for call in self.calls])
        tokens, places = np.unique(queries, return_index=True)
        is_all = len(tokens) == len(positions)
        self.tokens = None if is_all else to_device(tokens, device)
        """Those of the flat row that it has, unless that is all of them."""
        is_as_given = is_all and np.array_equal(queries, tokens)
        self.reordering = None if is_as_given else (to_device(queries, device), to_device(places, device))
        """From the flat row to the calls' queries, and back to `tokens`."""


class _Pass:
    """The indices of one pass, made once for all its layers."""

    def __init__(
        self, cache: Cache, chunks: list[Chunk], hardware: Hardware, shares_prefixes: bool, ahead: Indices | None
    ) -> None:
        self._cache, self.hardware, device = cache, hardware, hardware.device
        self._calls, self._stored = 0, WeakIdKeyDictionary()
        positions = np.concatenate([np.arange(chunk.start, len(chunk.slots)) for chunk in chunks])
        tokens = np.split(np.arange(len(positions)), np.cumsum([len(chunk.ids) for chunk in chunks[:-1]], dtype=int))
        shared, prefixes = [], np.zeros(len(chunks), np.int64)
        for members, length in _shared_prefixes(chunks) if shares_prefixes else ():
            prefixes[members] = length
            queries = np.concatenate([tokens[number] for number in sorted(members)])
            shared.append(_Block(queries, chunks[members[0]].slots[:length], 0))
        own = [_Block(tokens[n], chunk.slots[prefixes[n] :], prefixes[n]) for n, chunk in enumerate(chunks)]
        places = positions, positions if ahead is None else positions + ahead, device
        self.own, self.shared = _Part(own, *places), _Part(shared, *places) if shared else None
        written = [np.where(chunk.is_new, chunk.slots[chunk.start :], SCRATCH_SLOT) for chunk in chunks]
        self.positions, self._written = to_device(np.stack([positions, np.concatenate(written)]), device)

    def store(self, key: Tensor, value: Tensor) -> Tensor:
        """Returns their pool. Layers that take an earlier layer's keys and values, as in Gemma 4, take its pool too."""
        stored_value, pool = self._stored.get(key, (None, None))
        if stored_value is not value:
            pairs = torch.cat([tensor[0].transpose(0, 1).to(compute_dtype(value)) for tensor in (key, value)], 2)
            pool = self._cache.store(self._calls, self._written, pairs)
            self._calls, self._stored[key] = self._calls + 1, (value, pool)
        return pool


_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def extending(
    cache: Cache, chunks: list[Chunk], hardware: Hardware, shares_prefixes: bool, ahead: Indices | None = None
) -> Iterator[Tensor]:
    """Inside, the model takes the chunks' tokens as one row. This gives their positions.

    `ahead` says for each token how many later ones of its chunk it sees too.
    """
    current = _Pass(cache, chunks, hardware, shares_prefixes, ahead)
    token = _current.set(current)
    try:
        yield current.positions
    finally:
        _current.reset(token)


class _Settings(NamedTuple):
    reach: Reach
    scale: float
    softcap: float | None


def _attend_in(call: _Call, q: Tensor, pool: Tensor, settings: _Settings) -> Attended:
    """q [blocks x queries, heads, size] -> the same shape."""
    blocks, (_, heads, size), key_heads = len(call.tokens), q.shape, pool.shape[1]
    repeats = heads // key_heads
    pairs = pool.index_select(0, call.slots).view(blocks, call.keys, key_heads, -1).transpose(1, 2)
    k, v = pairs[..., :size], pairs[..., size:]
    # The heads that have one key head count as more queries of that head.
    q = q.view(blocks, -1, key_heads, repeats, size).transpose(1, 2).flatten(2, 3)
    mask = call.mask(settings.reach, repeats, q)
    if settings.softcap:
        output, log_sum = explicit_attention(q, k, v, mask, settings.scale, settings.softcap)
    else:
        output, log_sum = _current.get().hardware.attend(q, k, v, mask, settings.scale)
    output, log_sum = (part.unflatten(2, (-1, repeats)).transpose(1, 2) for part in (output, log_sum))
    return Attended(output.reshape(-1, heads, v.shape[-1]), log_sum.reshape(-1, heads))


def _attend_over(part: _Part, q: Tensor, pool: Tensor, settings: _Settings) -> Attended:
    """q [tokens, heads, size] -> the same, for the part's tokens."""
    queries = q.index_select(0, part.reordering[0]) if part.reordering else q
    if len(part.calls) == 1:
        attended = _attend_in(part.calls[0], queries, pool, settings)
    else:
        pieces = zip(part.calls, queries.split([call.tokens.size for call in part.calls]), strict=True)
        results = [_attend_in(call, piece, pool, settings) for call, piece in pieces]
        attended = Attended(*map(torch.cat, zip(*results, strict=True)))
    return _selected(attended, part.reordering[1]) if part.reordering else attended


def _selected(attended: Attended, tokens: Tensor) -> Attended:
    return Attended(attended.output.index_select(0, tokens), attended.log_sum.index_select(0, tokens))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Reach,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, size], key and value [1, key heads, tokens, size] -> [1, tokens, heads, size]."""
    current, settings = _current.get(), _Settings(attention_mask, scaling or query.shape[-1] ** -0.5, softcap)
    pool = current.store(key, value)
    q = query[0].transpose(0, 1).to(pool.dtype).contiguous()
    own = _attend_over(current.own, q, pool, settings)
    own = own if s_aux is None else own.with_sinks(s_aux)
    if not current.shared:
        return own.output[None], None
    shared, tokens = _attend_over(current.shared, q, pool, settings), current.shared.tokens
    if tokens is None:
        return own.join(shared).output[None], None
    return own.output.index_put_((tokens,), _selected(own, tokens).join(shared).output)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, Reach.of)
