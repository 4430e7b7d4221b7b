"""Forest attention on the CPU, without copying a shared prefix for each of its descendants.

A segment attends causally to itself, and all of its descendants attend to it in one call. The parts are joined
through their log-sum-exps. torch's CPU FlashAttention returns those only through private operators.
"""

from typing import Any

import torch
from torch import Tensor

from ltune.model.kernels.forest import Segment
from ltune.model.kernels.lse_attention import Attended, cpu_attention

_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LARGE_BLOCK = 2**17


def _blocks(segments: list[Segment]) -> list[tuple[slice, slice]]:
    """(queries, keys). Those on the diagonal are causal, and come first."""
    own = [slice(segment.start, segment.stop) for segment in segments]
    below = [
        (slice(s.stop, s.subtree_stop), keys) for s, keys in zip(segments, own, strict=True) if s.stop < s.subtree_stop
    ]
    return [(keys, keys) for keys in own] + below


def _block_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, output: Tensor, log_sum: Tensor, causal: bool, scale: float | None
) -> tuple[Tensor, ...]:
    """Given the joined output and log-sum-exp, a block's gradients are its exact part of the whole."""
    heads, groups = k.shape[1], q.shape[1] // k.shape[1]
    if groups == 1 or heads % torch.get_num_threads() == 0 or q.shape[2] * k.shape[2] < _LARGE_BLOCK:
        return _backward(grad, q, k, v, output, log_sum, 0.0, causal, scale=scale)
    # The kernel hands each key head to one thread, which leaves some idle. A copy for each query head evens that out.
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    grad_q, *shared = _backward(grad, q, k, v, output, log_sum, 0.0, causal, scale=scale)
    return grad_q, *(part.unflatten(1, (heads, groups)).sum(2) for part in shared)


class BlockAttention(torch.autograd.Function):
    """q [1, heads, tokens, size], k and v [1, key heads, tokens, size] -> [1, tokens, heads, size]."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: list[Segment], scale: float | None) -> Tensor:
        ctx.blocks, ctx.scale = _blocks(segments), scale
        _, heads, tokens, size = q.shape
        result = q.new_empty(1, tokens, heads, size)
        output = result.transpose(1, 2)
        log_sum = q.new_empty(1, tokens, heads, dtype=torch.float32).transpose(1, 2)
        for rows, keys in ctx.blocks:
            part = cpu_attention(q[:, :, rows], k[:, :, keys], v[:, :, keys], None, scale, causal=rows == keys)
            if rows == keys:
                output[:, :, rows], log_sum[:, :, rows] = part
            else:
                log_sum[:, :, rows] = Attended(output[:, :, rows], log_sum[:, :, rows]).join(part).log_sum
        ctx.save_for_backward(q, k, v, result, log_sum)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, result, log_sum = ctx.saved_tensors
        grad, output = grad.contiguous().transpose(1, 2), result.transpose(1, 2)
        grads = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        for rows, keys in ctx.blocks:
            inputs = grad[:, :, rows], q[:, :, rows], k[:, :, keys], v[:, :, keys]
            parts = _block_gradients(*inputs, output[:, :, rows], log_sum[:, :, rows], rows == keys, ctx.scale)
            for whole, part, where in zip(grads, parts, (rows, keys, keys), strict=True):
                if rows == keys:
                    whole[:, :, where] = part
                else:
                    whole[:, :, where].add_(part)
        return *grads, None, None
