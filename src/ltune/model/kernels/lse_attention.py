"""Attention that also gives its log-sum-exp, by which its results over separate runs of keys are joined.

Scores are float32 in all of it. Qwen2.5's biases lift them into the thousands, where bfloat16 has steps of 16 and more.
q, k and v are [rows, heads, tokens, size], and a mask is added to the scores.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ALIGNMENT = 8
"""CUDA's memory-efficient kernel needs every stride but the last to be a multiple of this."""
_HIDDEN = -1e30
"""That kernel scales scores up, and takes a row that has overflowed to -inf for one with a log-sum-exp of 0."""


class Attended(NamedTuple):
    output: Tensor
    log_sum: Tensor
    """Float32, in the output's shape without its last dimension."""

    def join(self, other: "Attended") -> "Attended":
        """As over the keys of both. The output is changed in place."""
        fraction = torch.sigmoid(other.log_sum - self.log_sum).unsqueeze(-1).to(self.output.dtype)
        return Attended(self.output.lerp_(other.output, fraction), torch.logaddexp(self.log_sum, other.log_sum))

    def with_sinks(self, sinks: Tensor) -> "Attended":
        """A sink is the score of one more key, whose value is zero. The output is changed in place."""
        log_sum = torch.logaddexp(self.log_sum, sinks.float())
        return Attended(self.output.mul_((self.log_sum - log_sum).exp_().unsqueeze(-1)), log_sum)

    def sink_gradient(self, sinks: Tensor, grad: Tensor) -> Tensor:
        """For a result that has the sinks in it, and its output's gradient."""
        weights = (sinks.float() - self.log_sum).exp_()
        return (weights * (grad.float() * self.output).sum(-1)).sum_to_size(sinks.shape).neg_()


def additive_mask(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    """Finite, since a query may see none of these keys, and laid out so that no kernel needs a copy."""
    *others, keys = hidden.shape
    mask = hidden.new_zeros(*others, keys + -keys % ALIGNMENT, dtype=dtype)[..., :keys]
    return mask.masked_fill_(hidden, max(torch.finfo(dtype).min, _HIDDEN))


def explicit_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float | None = None,
    dropout: float = 0,
    sinks: Tensor | None = None,
) -> Attended:
    """For what no kernel takes. It holds all scores at once."""
    with torch.autocast(q.device.type, enabled=False):
        scores = q.float() * scale @ k.float().mT
        scores = torch.tanh(scores / softcap) * softcap if softcap else scores
        scores = scores if mask is None else scores + mask
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[..., None].expand(*scores.shape[:-1], 1)], -1)
        output = functional.dropout(scores.softmax(-1)[..., : k.shape[-2]].to(v.dtype), dropout) @ v
        return Attended(output, scores.detach().logsumexp(-1))


def cpu_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, causal: bool = False
) -> Attended:
    operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return Attended(*operator(q, k, v, 0.0, causal, attn_mask=mask, scale=scale))


class CpuAttentionWithSinks(torch.autograd.Function):
    """Causal, unless it has a mask. Given the result with its sinks, the kernel's own backward pass is exact."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        attended = cpu_attention(q, k, v, mask, scale, causal=mask is None).with_sinks(sinks)
        ctx.mask, ctx.scale = mask, scale
        ctx.save_for_backward(sinks, q, k, v, *attended)
        return attended.output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (sinks, *saved), operator = (
            ctx.saved_tensors,
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward,
        )
        grads = operator(grad, *saved, 0.0, ctx.mask is None, attn_mask=ctx.mask, scale=ctx.scale)
        return *grads, Attended(*saved[3:]).sink_gradient(sinks, grad) if ctx.needs_input_grad[3] else None, None, None


def cuda_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Attended:
    """The memory-efficient kernel, which every GPU has. It pads the log-sum-exps."""
    bias = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    output, log_sum, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    return Attended(output, log_sum[..., : q.shape[2]])
