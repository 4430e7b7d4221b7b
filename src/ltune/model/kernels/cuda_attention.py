"""Forest attention on CUDA, without copying a long shared prefix for each of its descendants.

One variable-length call has every segment attend to all that it sees but its root. A second has all the descendants of
each root attend to it together. The two are joined through their log-sum-exps, which torch's FlashAttention takes back
in the backward pass only through the private operators below. Attention sinks are joined in the same way.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.model.device import to_device
from ltune.model.kernels.forest import Forest
from ltune.model.kernels.lse_attention import Attended

_forward = torch.ops.aten._flash_attention_forward
_backward = torch.ops.aten._flash_attention_backward

Slots = list[NDArray[np.int64]]


class Call(NamedTuple):
    """Runs of queries, each with its own run of keys."""

    queries: Tensor
    keys: Tensor
    """Their slots in the row, one run after another."""
    lengths: tuple[Tensor, Tensor, int, int]
    """Where each run of queries starts, and of keys; then the longest of each."""

    @classmethod
    def of(cls, queries: Slots, keys: Slots, device: torch.device) -> "Call":
        def offsets(runs: Slots) -> Tensor:
            return to_device(np.cumsum([0, *map(len, runs)], dtype=np.int32), device)

        lengths = offsets(queries), offsets(keys), max(map(len, queries)), max(map(len, keys))
        return cls(to_device(np.concatenate(queries), device), to_device(np.concatenate(keys), device), lengths)

    def select(self, *keys_or_values: Tensor) -> list[Tensor]:
        return [tensor.index_select(0, self.keys) for tensor in keys_or_values]


def plan_calls(forest: Forest, device: torch.device) -> tuple[Call, Call] | None:
    """None while the copies of the roots would be fewer than the row's tokens: they then cost less than the joining."""
    near, root_length, copies = [], 0, 0
    for segment in forest.segments:
        skipped = root_length if segment.depth else 0
        near.append(forest.visible(segment)[skipped:])
        root_length, copies = skipped or len(near[-1]), copies + skipped
    if copies < len(forest.ids):
        return None
    roots = [s for s in forest.segments if not s.depth and s.stop < s.subtree_stop]
    below, far = [np.arange(s.stop, s.subtree_stop) for s in roots], [np.arange(s.start, s.stop) for s in roots]
    return Call.of([np.arange(s.start, s.stop) for s in forest.segments], near, device), Call.of(below, far, device)


def _add_up(shape: torch.Size, *parts: tuple[Tensor, Tensor]) -> Tensor:
    """The gradients of copies, each with its slots. In half precision, a sum of many would be rounded many times."""
    total = parts[0][1].new_zeros(shape, dtype=torch.float32)
    for slots, grad in parts:
        total.index_add_(0, slots, grad.float())
    return total.to(parts[0][1].dtype)


class Copies(torch.autograd.Function):
    """[tokens, ...] -> those in these slots."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, slots: Tensor) -> Tensor:
        ctx.shape, ctx.slots = tensor.shape, slots
        return tensor.index_select(0, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _add_up(ctx.shape, (ctx.slots, grad)), None


class JoinedAttention(torch.autograd.Function):
    """q [tokens, heads, size], k and v [tokens, key heads, size], sinks [heads] -> [tokens, heads, size]."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        near: Call,
        far: Call | None,
        scale: float | None,
        sinks: Tensor | None = None,
        window: int | None = None,
    ) -> Tensor:
        """A window is for the first call alone."""
        options = {"scale": scale} | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})
        output, total, *state, _ = _forward(q, *near.select(k, v), *near.lengths, 0.0, True, False, **options)
        if far:
            rows = far.queries
            part, log_sum, *_ = _forward(q[rows], *far.select(k, v), *far.lengths, 0.0, False, False, **options)
            # The operator's log-sum-exps are [heads, tokens].
            joined = Attended(output[rows], total.index_select(1, rows).T).join(Attended(part, log_sum.T))
            output.index_copy_(0, rows, joined.output)
            total.index_copy_(1, rows, joined.log_sum.T)
        if sinks is not None:
            total = Attended(output, total.T).with_sinks(sinks).log_sum.T.contiguous()
        ctx.calls, ctx.state, ctx.options = (near, far), state, options
        ctx.save_for_backward(q, k, v, sinks, output, total)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joined output and log-sum-exp, a call's gradients are its exact part of the whole."""
        (q, k, v, sinks, output, total), (near, far), grad = ctx.saved_tensors, ctx.calls, grad.contiguous()
        inputs = grad, q, *near.select(k, v), output, total
        grad_q, *of_near = _backward(*inputs, *near.lengths, 0.0, True, *ctx.state, **ctx.options)
        parts = [(near.keys, of_near)]
        if far:
            rows = far.queries
            inputs = grad[rows], q[rows], *far.select(k, v), output[rows], total.index_select(1, rows)
            part, *of_far = _backward(*inputs, *far.lengths, 0.0, False, *ctx.state, **ctx.options)
            grad_q.index_add_(0, rows, part)
            parts.append((far.keys, of_far))
        grad_k, grad_v = (_add_up(t.shape, *((keys, own[n]) for keys, own in parts)) for n, t in enumerate((k, v)))
        grad_sinks = None
        if sinks is not None and ctx.needs_input_grad[6]:
            grad_sinks = Attended(output, total.T).sink_gradient(sinks, grad)
        return grad_q, grad_k, grad_v, None, None, None, grad_sinks, None
