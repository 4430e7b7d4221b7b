"""One block of attention as oneDNN's matmuls, for the CPUs on which the MKL inside torch's kernel is slow.

The queries that share a key head are the rows of one matrix, taken a tile at a time. Scores are float32, and in units
of log 2, since torch's `exp2` is several times as fast as its `exp`. Tensors are [1, heads, tokens, size].
"""

import math
from collections.abc import Iterator
from functools import cache

import torch
from torch import Tensor

from ltune.model.kernels.lse_attention import Attended
from ltune.model.kernels.matmuls import onednn_linear, onednn_matmul

_TILE = 128
_LOG_2 = math.log(2)


def _by_key_head(x: Tensor, heads: int) -> Tensor:
    """[1, heads * group, tokens, ...] -> [heads, tokens * group, ...]"""
    return x[0].unflatten(0, (heads, -1)).transpose(1, 2).flatten(1, 2).contiguous()


def _by_query_head(x: Tensor, tokens: int) -> Tensor:
    return x.unflatten(1, (tokens, -1)).transpose(1, 2).flatten(0, 1)[None]


def _scaled(k: Tensor, scale: float) -> Tensor:
    return k[0].contiguous().float() * (scale / _LOG_2)


@cache
def _causal_mask(group: int, keys_first: bool) -> Tensor:
    mask = torch.full((_TILE, _TILE), -torch.inf).triu_(1).repeat_interleave(group, 0)
    return mask.T.contiguous() if keys_first else mask


def _tiles(tokens: int, keys: int, group: int, causal: bool) -> Iterator[tuple[slice, int, int]]:
    """Some rows of queries, how many keys they see, and of how many of those a row sees only a part."""
    step = _TILE if causal else _TILE * max(4 * _TILE // keys, 1)
    for start in range(0, tokens, step):
        count = min(step, tokens - start)
        rows = slice(start * group, (start + count) * group)
        yield (rows, start + count, count) if causal else (rows, keys, 0)


def _matmuls(x: Tensor, y: Tensor) -> Tensor:
    """For each head. torch hands a batch to oneDNN only in half precision."""
    return torch.stack(list(map(onednn_matmul, x, y))) if x.dtype == torch.float32 else x @ y


@torch.autocast("cpu", enabled=False)
def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Attended:
    heads, group, tokens = k.shape[1], q.shape[1] // k.shape[1], q.shape[2]
    queries, keys = _by_key_head(q, heads).float(), _scaled(k, scale)
    output, top, total = torch.empty_like(queries, dtype=q.dtype), *queries.new_empty(2, *queries.shape[:2], 1)
    for rows, seen, own in _tiles(tokens, k.shape[2], group, causal):
        weights = q.new_empty(heads, rows.stop - rows.start, seen)
        parts = queries[:, rows], keys[:, :seen], weights, top[:, rows], total[:, rows]
        for query, key, its_weights, its_top, its_total in zip(*parts, strict=True):
            scores = onednn_linear(query, key)
            if own:
                scores[:, -own:].add_(_causal_mask(group, False)[: own * group, :own])
            scores.sub_(torch.amax(scores, 1, True, out=its_top)).exp2_()
            its_weights.copy_(scores.div_(torch.sum(scores, 1, True, out=its_total)))
        output[:, rows] = _matmuls(weights, v[0, :, :seen].contiguous())
    log_sum = total.log().add_(top, alpha=_LOG_2)[..., 0]
    return Attended(_by_query_head(output, tokens), _by_query_head(log_sum, tokens))


def gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, attended: Attended, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    """A tile is [keys, queries] here, so that what a query subtracts is a bias, which comes before any rounding."""
    heads, group, tokens = k.shape[1], q.shape[1] // k.shape[1], q.shape[2]
    of_queries = q, grad, attended.log_sum / -_LOG_2, (grad.float() * attended.output).sum(-1).neg_()
    queries, grads, shifts, means = (_by_key_head(x, heads) for x in of_queries)
    keys = _scaled(k, scale)
    grad_q, grad_k, grad_v = torch.empty_like(queries), *keys.new_zeros(2, *keys.shape)
    for rows, seen, own in _tiles(tokens, k.shape[2], group, causal):
        tile, above, seen_keys, values = (
            x.contiguous() for x in (queries[:, rows], grads[:, rows], k[0, :, :seen], v[0, :, :seen])
        )
        weights, grad_scores = q.new_empty(2, heads, seen, rows.stop - rows.start)
        for head, query in enumerate(tile.float()):
            scores = onednn_linear(keys[head, :seen], query, shifts[head, rows])
            if own:
                scores[-own:].add_(_causal_mask(group, True)[:own, : own * group])
            grad_weights = onednn_linear(values[head], above[head], means[head, rows])
            torch.mul(weights[head].copy_(scores.exp2_()), grad_weights, out=grad_scores[head])
        grad_v[:, :seen].add_(_matmuls(weights, above))
        grad_k[:, :seen].add_(_matmuls(grad_scores, tile))
        torch.mul(_matmuls(grad_scores.mT, seen_keys), scale, out=grad_q[:, rows])
    return _by_query_head(grad_q, tokens), grad_k.mul_(scale)[None], grad_v[None]
