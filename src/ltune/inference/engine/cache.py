"""Attention for a flat row of new tokens, over the keys and values that each sequence has left in its slot.

A start that the sequences share exists once, outside the slots, and meets all new tokens in one product. The two parts
are joined through their log-sum-exps.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from ltune.model.device import compute_dtype, to_device
from ltune.model.speed.cpu_attention import attend_with_log_sum

NAME = "ltune_cached"
Pair = tuple[Tensor, Tensor]
"""Keys and values, each [slots, key heads, tokens, size]."""


class Chunk(NamedTuple):
    """New tokens of one sequence."""

    slot: int
    shared: int
    """How many of its tokens are in the shared start."""
    held: int
    """How many more are in its slot already."""
    ids: list[int]


class Cache:
    """One pair for each call of attention in a pass. They grow as they are needed."""

    def __init__(self) -> None:
        self.own: list[Pair] = []
        self.shared: list[Pair] = []

    def share(self, length: int) -> None:
        """What the first slot holds becomes the shared start."""
        self.shared = [(k[:1, :, :length].clone(), v[:1, :, :length].clone()) for k, v in self.own]
        self.own = []

    def with_room(self, call: int, key: Tensor, value: Tensor, slots: int, tokens: int) -> Pair:
        """key and value [tokens, key heads, size] give the shapes."""
        if call == len(self.own):
            self.own.append((key[:0, :, None][:, :, :0], value[:0, :, None][:, :, :0]))
        held_slots, _, held_tokens, _ = self.own[call][0].shape
        if slots > held_slots or tokens > held_tokens:
            more_tokens = tokens + tokens // 4 + 16 - held_tokens if tokens > held_tokens else 0
            room = (0, 0, 0, more_tokens, 0, 0, 0, max(slots - held_slots, 0))
            self.own[call] = functional.pad(self.own[call][0], room), functional.pad(self.own[call][1], room)
        return self.own[call]


class _Group(NamedTuple):
    """Chunks of about one length, which attend in one padded call."""

    slots: slice | Tensor
    tokens: Tensor
    """[chunks, length]: their places in the flat row."""
    places: Tensor
    """[chunks, length]: their places in their slots."""
    keys: int


def _longest_in_place(keys: NDArray[np.int64], slots: int) -> int:
    """Slots that are read where they lie are all read as far as the longest, so a few long ones are better copied.

    A copy passes over its keys three times.
    """
    keys = np.sort(keys)
    return int(keys[np.argmin(slots * keys + 3 * keys[-1] * np.arange(len(keys))[::-1])]) if len(keys) else 0


class _Pass:
    """The indices and masks of one pass, made once for all its layers."""

    def __init__(self, cache: Cache, chunks: list[Chunk], device: torch.device) -> None:
        self.cache, self.calls, self._device = cache, 0, device
        slots, shared, held = (np.array([chunk[n] for chunk in chunks]) for n in range(3))
        lengths = np.array([len(chunk.ids) for chunk in chunks])
        starts = np.cumsum(lengths) - lengths
        places = np.arange(lengths.sum()) + np.repeat(held - starts, lengths)
        self.size = int(slots.max()) + 1, int(places.max()) + 1
        self.slots, self.places, self.shared = map(self._put, (slots.repeat(lengths), places, shared.repeat(lengths)))
        self.positions = self.places + self.shared
        self.least_shared = int(shared.min())

        # Single tokens read the slots where they lie, with idle ones between. A copy would cost more than they do.
        stays = (lengths == 1) & (held < _longest_in_place(held[lengths == 1] + 1, self.size[0]))
        alike = defaultdict(list)
        for number, length in enumerate(lengths.tolist()):
            alike[bool(stays[number]), (length - 1).bit_length()].append(number)
        self.groups: list[_Group] = []
        order, done = np.empty(len(places), np.int64), 0
        for (in_place, _), members in alike.items():
            width = int(lengths[members].max())
            rows = slots[members] if in_place else np.arange(len(members))
            tokens = np.full((rows.max() + 1, width), starts[members[0]])
            for row, number in zip(rows, members, strict=True):
                own = np.arange(lengths[number])
                tokens[row, own] = starts[number] + own
                order[starts[number] + own] = done + row * width + own
            where = slice(len(tokens)) if in_place else self._put(slots[members])
            keys = int(places[tokens].max()) + 1
            self.groups.append(_Group(where, self._put(tokens), self._put(places[tokens]), keys))
            done += tokens.size
        self.order = self._put(order)
        """Where each token of the flat row is, among the groups' padded results."""
        self._masks: dict[tuple[int | None, int | None, int], Tensor] = {}

    def _put(self, array: NDArray[np.int64]) -> Tensor:
        return to_device(array, self._device)

    def mask(self, group: int | None, window: int | None, keys: int, like: Tensor, repeats: int) -> Tensor:
        """[chunks, 1, repeats x length, keys], to be added. With no group, over the shared start."""
        if (group, window, repeats) not in self._masks:
            key = torch.arange(keys, device=self._device)
            query = (self.positions[None] if group is None else self.groups[group].places)[..., None]
            hidden = key >= self.shared[None, :, None] if group is None else key > query
            if window:
                hidden |= key <= query - window
            # Finite, since a token may see nothing of the shared start.
            mask = like.new_zeros(hidden.shape).masked_fill_(hidden, torch.finfo(like.dtype).min)
            self._masks[group, window, repeats] = mask.repeat(1, repeats, 1)[:, None]
        return self._masks[group, window, repeats]


_current: ContextVar[_Pass] = ContextVar("pass")


@contextmanager
def extending(cache: Cache, chunks: list[Chunk], device: torch.device) -> Iterator[Tensor]:
    """Inside, the model takes the chunks' tokens as one row. This gives their positions."""
    current = _Pass(cache, chunks, device)
    token = _current.set(current)
    try:
        yield current.positions
    finally:
        _current.reset(token)


def _part(q: Tensor, pair: Pair, mask: Tensor | None, scale: float, softcap: float | None, joins: bool) -> Tensor:
    """[rows, length, heads, size] -> the same, and if it `joins` another part, the log-sum-exp as one more number."""
    (k, v), (rows, length, heads, size) = pair, q.shape
    q = q.transpose(1, 2).reshape(rows, k.shape[1], -1, size)  # the heads that have one key head, as one
    if not (joins or softcap):
        output = functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    else:
        if q.is_cpu and not softcap and size == v.shape[-1]:
            output, log_sum = attend_with_log_sum(q, k, v, mask, scale)
        else:
            scores = (q * scale @ k.mT).float()
            scores = torch.tanh(scores / softcap) * softcap if softcap else scores
            scores = scores if mask is None else scores + mask
            output, log_sum = scores.softmax(-1).to(v.dtype) @ v, scores.logsumexp(-1)
        output = torch.cat([output.float(), log_sum[..., None]], -1) if joins else output
    return output.reshape(rows, heads, length, -1).transpose(1, 2).flatten(0, 1)


class _Window(NamedTuple):
    size: int | None


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    scaling: float | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """query [1, heads, tokens, size], key and value [1, key heads, tokens, size] -> [1, tokens, heads, size]."""
    current, dtype, window = _current.get(), compute_dtype(value), attention_mask.size
    q, k, v = (tensor[0].transpose(0, 1).to(dtype) for tensor in (query, key, value))
    call, current.calls = current.calls, current.calls + 1
    keys, values = current.cache.with_room(call, k, v, *current.size)
    keys[current.slots, :, current.places], values[current.slots, :, current.places] = k, v
    scale, repeats, joins = scaling or q.shape[-1] ** -0.5, q.shape[1] // k.shape[1], bool(current.cache.shared)

    parts = []
    for number, group in enumerate(current.groups):
        pair = keys[:, :, : group.keys][group.slots], values[:, :, : group.keys][group.slots]
        mask = current.mask(number, window, group.keys, q, repeats)
        parts.append(_part(q[group.tokens], pair, mask, scale, softcap, joins))
    own = torch.cat(parts)[current.order]
    if not joins:
        return own[None], None
    pair = current.cache.shared[call]
    length = pair[0].shape[2]
    is_whole = current.least_shared == length and not window
    shared = _part(
        q[None], pair, None if is_whole else current.mask(None, window, length, q, repeats), scale, softcap, True
    )
    share = torch.sigmoid(shared[..., -1:] - own[..., -1:])
    return own[..., :-1].lerp(shared[..., :-1], share).to(dtype)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, lambda local_size=None, **_: _Window(local_size))
