"""Forest attention on the CPU, without copying a shared prefix for each of its descendants.

A segment attends causally to itself, and all of its descendants attend to it in one call. The parts are joined
through their log-sum-exps. torch's CPU FlashAttention returns those only through private operators.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltune.model.kernels import onednn_attention
from ltune.model.kernels.forest import Segment
from ltune.model.kernels.lse_attention import Attended, cpu_attention

_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LARGE_BLOCK = 2**17
_SMALL_BLOCK = 2**13
"""Of queries times keys. Below it, oneDNN's many calls cost more than they gain."""


class _Block(NamedTuple):
    rows: slice
    keys: slice
    on_onednn: bool

    @property
    def is_causal(self) -> bool:
        return self.rows == self.keys


def _blocks(segments: list[Segment], onednn: bool) -> list[_Block]:
    """Those on the diagonal come first. The very first counts as large, so that the start-up check tries oneDNN."""
    own = [(slice(s.start, s.stop),) * 2 for s in segments]
    below = [(slice(s.stop, s.subtree_stop), slice(s.start, s.stop)) for s in segments if s.stop < s.subtree_stop]
    return [
        _Block(rows, keys, onednn and (not n or (rows.stop - rows.start) * (keys.stop - keys.start) >= _SMALL_BLOCK))
        for n, (rows, keys) in enumerate(own + below)
    ]


def _flash_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, joined: Attended, causal: bool, scale: float
) -> tuple[Tensor, ...]:
    heads, groups, (output, log_sum) = k.shape[1], q.shape[1] // k.shape[1], joined
    if (size := q.shape[2] * k.shape[2]) < _SMALL_BLOCK:  # the kernel's fixed cost is several times less in float32
        grad, q, k, v, output = (tensor.float() for tensor in (grad, q, k, v, output))
    if groups == 1 or heads % torch.get_num_threads() == 0 or size < _LARGE_BLOCK:
        return _backward(grad, q, k, v, output, log_sum, 0.0, causal, scale=scale)
    # The kernel hands each key head to one thread, which leaves some idle. A copy for each query head evens that out.
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    grad_q, *shared = _backward(grad, q, k, v, output, log_sum, 0.0, causal, scale=scale)
    return grad_q, *(part.unflatten(1, (heads, groups)).sum(2) for part in shared)


class BlockAttention(torch.autograd.Function):
    """q [1, heads, tokens, size], k and v [1, key heads, tokens, size] -> [1, tokens, heads, size]."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: list[Segment], scale: float | None, onednn: bool
    ) -> Tensor:
        _, heads, tokens, size = q.shape
        ctx.blocks, ctx.scale = _blocks(segments, onednn), scale or size**-0.5
        result = q.new_empty(1, tokens, heads, size)
        output = result.transpose(1, 2)
        log_sum = q.new_empty(1, tokens, heads, dtype=torch.float32).transpose(1, 2)
        for block in ctx.blocks:
            rows, keys, on_onednn = block
            kernel = onednn_attention.attention if on_onednn else partial(cpu_attention, mask=None)
            part = kernel(q[:, :, rows], k[:, :, keys], v[:, :, keys], causal=block.is_causal, scale=ctx.scale)
            if block.is_causal:
                output[:, :, rows], log_sum[:, :, rows] = part
            else:
                log_sum[:, :, rows] = Attended(output[:, :, rows], log_sum[:, :, rows]).join(part).log_sum
        ctx.save_for_backward(q, k, v, result, log_sum)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Given the joined output and log-sum-exp, a block's gradients are its exact part of the whole."""
        q, k, v, result, log_sum = ctx.saved_tensors
        grad, output = grad.contiguous().transpose(1, 2), result.transpose(1, 2)
        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        for block in ctx.blocks:
            rows, keys, on_onednn = block
            kernel = onednn_attention.gradients if on_onednn else _flash_gradients
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys]
            parts = kernel(*inputs, Attended(output[:, :, rows], log_sum[:, :, rows]), block.is_causal, ctx.scale)
            for whole, part, where in zip(grads, parts, (rows, keys, keys), strict=True):
                if block.is_causal:
                    whole[:, :, where] = part
                else:
                    whole[:, :, where].add_(part)
        return *grads, None, None, None
