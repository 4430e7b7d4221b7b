"""The gated delta rule over a forest (Yang, Kautz and Hatamizadeh, "Gated Delta Networks").

    S <- exp(g) S;   S <- S + beta k (v - k S);   output = q S

Each segment is cut into chunks. What happens within a chunk is a few matmuls, made for all chunks at once. Only the
states are passed on in a loop, from each chunk to its children, so a shared prefix is computed once.

Norms, decays, the triangular system and the state that is passed on are float32. So are the other matmuls,
except in training in bfloat16, where they take that type, as flash-linear-attention's do.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ltune.model.device import to_device
from ltune.model.hybrids.row import Row
from ltune.model.kernels.forest import Segment

CHUNK_SIZES = (1, 4, 16, 32, 64)
_STATE_COST = 24
"""Passing a state on takes about as long as so many tokens of a chunk."""
_FORGOTTEN = -44.0
"""A decay below 2 to this power leaves nothing at all, which keeps slow subnormal numbers out of the matmuls."""
_EPSILON = 1e-6


class _Chunks(NamedTuple):
    """In the order of their level, which is how many chunks come before them in their sequence."""

    levels: list[slice]
    slots: Tensor
    """[chunks, size]. A short chunk repeats its last token."""
    is_token: Tensor
    """[chunks, 1, size, 1]"""
    places: Tensor
    """For each token of the row, its chunk and its place there, as one number."""
    parents: Tensor
    lasts: Tensor
    """Each segment's last chunk."""

    @classmethod
    def of(cls, segments: list[Segment], device: torch.device) -> "_Chunks":
        lengths = np.array([segment.stop - segment.start for segment in segments])

        def cost(size: int) -> int:
            counts = -(-lengths // size)
            return int(counts.sum() * (size + _STATE_COST) + counts.max() * _STATE_COST)

        size, chunks, lasts = min(CHUNK_SIZES, key=cost), list[tuple[int, int, int, int]](), list[int]()
        for segment in segments:
            parent = -1 if segment.parent is None else lasts[segment.parent]
            for start in range(segment.start, segment.stop, size):
                chunks.append((chunks[parent][0] + 1 if parent >= 0 else 0, start, segment.stop, parent))
                parent = len(chunks) - 1
            lasts.append(parent)
        order = np.argsort([level for level, *_ in chunks], kind="stable")
        (levels, starts, stops, parents), ranks = np.array(chunks)[order].T, np.argsort(order)
        slots = starts[:, None] + np.arange(size)
        is_token = slots < stops[:, None]
        places = np.flatnonzero(is_token)[np.argsort(slots[is_token])]
        arrays = np.minimum(slots, stops[:, None] - 1), is_token[:, None, :, None], places, ranks[parents]
        bounds = [slice(*pair) for pair in pairwise([0, *np.cumsum(np.bincount(levels)).tolist()])]
        return cls(bounds, *(to_device(array, device) for array in (*arrays, ranks[lasts])))

    def gather(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """[tokens, heads, width] -> [chunks, heads, size, width]"""
        rows = x.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape).transpose(1, 2)
        return rows.new_empty(rows.shape, dtype=dtype).copy_(rows)

    def scatter(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        rows = x.transpose(1, 2)
        return rows.new_empty(rows.shape, dtype=dtype).copy_(rows).flatten(0, 1).index_select(0, self.places)


def _decay(exponent: Tensor) -> Tensor:
    """In powers of 2, since a CPU's `exp2` is several times as fast as its `exp`."""
    return functional.threshold(exponent, _FORGOTTEN, -torch.inf).exp2_()


def _dot(x: Tensor, y: Tensor) -> Tensor:
    return (x * y).sum(-1, keepdim=True)


def _add_product(total: Tensor, x: Tensor, y: Tensor, sign: int = 1) -> Tensor:
    """total += sign * x @ y"""
    if total.dtype != x.dtype:
        return total.add_(x @ y, alpha=sign)
    total.flatten(0, 1).baddbmm_(x.flatten(0, 1), y.flatten(0, 1), alpha=sign)
    return total


class _Within(NamedTuple):
    """What follows from a chunk's own tokens by element-wise steps. Each is [chunks, heads, size, ...]."""

    q: Tensor
    k: Tensor
    q_factor: Tensor
    k_factor: Tensor
    """What normalized those two."""
    beta: Tensor
    from_start: Tensor
    to_end: Tensor
    between: Tensor
    """The decay from the chunk's start to each token, from there to its end, and to there from each earlier token."""

    @classmethod
    def of(cls, chunks: _Chunks, q: Tensor, k: Tensor, g: Tensor, beta: Tensor) -> "_Within":
        q, k = chunks.gather(q), chunks.gather(k)
        q_factor, k_factor = ((x.norm(dim=-1, keepdim=True).square_() + _EPSILON).rsqrt_() for x in (q, k))
        g, beta = (chunks.gather(x[..., None]) * chunks.is_token for x in (g, beta))
        total = g.cumsum(2).div_(math.log(2))
        decays = _decay(total), _decay(total[:, :, -1:] - total), _decay((total - total.mT).tril_()).tril_()
        return cls(q.mul_(q_factor), k.mul_(k_factor), q_factor, k_factor, beta, *decays)


class _DeltaRule(torch.autograd.Function):
    """It keeps each chunk's first state, and what is no larger than its inputs."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, row: Row) -> Tensor:
        dtype = v.dtype if v.dtype == torch.bfloat16 and not row.stored else torch.float32
        chunks, scale = row.derived(_Chunks.of), q.shape[-1] ** -0.5
        within, identity = _Within.of(chunks, q, k, g, beta), torch.eye(chunks.slots.shape[1], device=q.device)
        overlaps = (within.k @ within.k.mT).mul_(within.between)  # the solve would magnify their rounding
        inverse = torch.linalg.solve_triangular(overlaps * within.beta, identity, upper=False, unitriangular=True)
        rounded = [tensor.to(dtype) for tensor in (*within, overlaps, inverse)]
        q, k, _, _, beta, from_start, to_end, between, _, inverse = rounded
        scores, across = (q @ k.mT).mul_(between).mul_(scale), within.from_start[:, :, -1:]
        errors, writing = chunks.gather(v, dtype), inverse * beta.mT
        reading, adding = k * from_start, (k * to_end).mT
        starts, written = q.new_empty(*q.shape[:2], q.shape[-1], v.shape[-1]), torch.empty_like(errors)
        ends, stored = torch.empty_like(starts, dtype=torch.float32), row.stored.load() if row.stored else None
        for level in chunks.levels:
            if level.start:
                ends[level] = ends.index_select(0, chunks.parents[level])
            else:
                ends[level] = 0 if stored is None else stored
            _add_product(errors[level], reading[level], starts[level].copy_(ends[level]), -1)
            torch.matmul(writing[level], errors[level], out=written[level])
            _add_product(ends[level].mul_(across[level]), adding[level], written[level])
        if row.stored:
            row.stored.store(ends.index_select(0, chunks.lasts))
        output = _add_product((q @ starts).mul_(from_start * scale), scores, written)
        ctx.chunks, ctx.dtype = chunks, v.dtype
        ctx.save_for_backward(*rounded, across, starts, errors, scores)
        return chunks.scatter(output, v.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (*within, overlaps, inverse, across, starts, errors, scores), chunks = ctx.saved_tensors, ctx.chunks
        q, k, q_factor, k_factor, beta, from_start, to_end, between = within
        grad, scale = chunks.gather(grad, q.dtype).mul_(chunks.is_token.to(q.dtype)), q.shape[-1] ** -0.5
        written, adding, reading = (inverse * beta.mT) @ errors, k * to_end, k * from_start
        grad_written, grad_starts = scores.mT @ grad, (q * (from_start * scale)).mT @ grad
        carried = torch.zeros_like(starts, dtype=torch.float32)
        grad_ends, grad_weighted, grad_v = torch.empty_like(starts), torch.empty_like(grad), torch.empty_like(grad)
        for level in reversed(chunks.levels):
            _add_product(grad_written[level], adding[level], grad_ends[level].copy_(carried[level]))
            torch.matmul(inverse[level].mT, grad_written[level], out=grad_weighted[level])
            torch.mul(grad_weighted[level], beta[level], out=grad_v[level])
            if level.start:
                own = _add_product(grad_starts[level], reading[level].mT, grad_v[level], -1).float()
                carried.index_add_(0, chunks.parents[level], own.addcmul_(carried[level], across[level]))

        # Through the states, and then through the products of a chunk's tokens with each other.
        grad_q, grad_k = (grad @ starts.mT).mul_(from_start * scale), (grad_v @ starts.mT).mul_(-from_start)
        grad_added = (written @ grad_ends.mT).mul_(to_end)
        by_end = _dot(grad_added, k).float()  # most of these terms cancel in the sum over tokens
        grad_total = _dot(grad_q, q) - by_end + _dot(grad_k, k)
        kept = _dot(grad_ends.flatten(2), starts.flatten(2))[..., None] * across
        grad_total[:, :, -1:] += by_end.sum(2, keepdim=True) + kept
        grad_scores, grad_system = grad @ written.mT, (grad_weighted @ written.mT).tril_(-1).neg_()
        by_overlaps = grad_system * overlaps
        grad_beta = _dot(grad_weighted, errors) + by_overlaps.sum(-1, keepdim=True)
        by_pairs = by_overlaps.mul_(beta).addcmul_(grad_scores, scores).tril_(-1).float()
        grad_total += (by_pairs.sum(-1) - by_pairs.sum(-2))[..., None]
        grad_scores, grad_overlaps = grad_scores.mul_(between).mul_(scale), grad_system.mul_(between).mul_(beta)
        _add_product(grad_q, grad_scores, k)
        _add_product(_add_product(grad_k.add_(grad_added), grad_scores.mT, q), grad_overlaps + grad_overlaps.mT, k)

        grad_q, grad_k = (
            part.addcmul_(x, _dot(part, x), value=-1).mul_(factor)
            for part, x, factor in ((grad_q, q, q_factor), (grad_k, k, k_factor))
        )
        wide = (chunks.scatter(part, ctx.dtype) for part in (grad_q, grad_k, grad_v))
        narrow = (chunks.scatter(part, torch.float32) for part in (grad_total.flip(2).cumsum(2).flip(2), grad_beta))
        return *wide, *(part[..., 0] for part in narrow), None


def gated_delta_rule(row: Row, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """q, k and v [tokens, heads, size], g and beta [tokens, heads] -> like v. It normalizes q and k, and scales q."""
    with torch.autocast(q.device.type, enabled=False):
        return _DeltaRule.apply(q, k, v, g, beta, row)
