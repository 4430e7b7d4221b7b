"""A causal depthwise convolution over a forest.

It runs over the whole row as if that were one sequence. The first few tokens of each segment, which have then seen
their neighbour, are computed again from their own ancestors.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ltune.model.device import to_device
from ltune.model.hybrids.row import Row
from ltune.model.kernels.forest import Segment


class _Borders(NamedTuple):
    tokens: Tensor
    sources: Tensor
    """[tokens, taps]: the slot that each tap reads."""
    is_absent: Tensor
    """[tokens, taps, 1]: where that would be before the sequence's start."""

    @classmethod
    def of(cls, segments: list[Segment], device: torch.device, lags: tuple[int, ...]) -> "_Borders":
        previous = np.append(np.arange(-1, segments[-1].stop - 1), -1)  # before nothing is nothing
        for segment in segments:
            previous[segment.start] = -1 if segment.parent is None else segments[segment.parent].stop - 1
        ancestors = [np.concatenate([np.arange(s.start, min(s.start + max(lags), s.stop)) for s in segments])]
        for _ in range(max(lags)):
            ancestors.append(previous[ancestors[-1]])
        sources = np.stack([ancestors[lag] for lag in lags], 1)
        return cls(*(to_device(array, device) for array in (ancestors[0], sources.clip(0), sources[..., None] < 0)))

    def read(self, x: Tensor) -> Tensor:
        """[tokens, taps, channels]"""
        return x[self.sources].masked_fill_(self.is_absent, 0)


class _Convolution(torch.autograd.Function):
    """x [tokens, channels], taps [taps, channels] in float32, each with its lag -> [tokens, channels]"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, lags: tuple[int, ...], borders: _Borders) -> Tensor:
        ctx.lags, ctx.borders = lags, borders
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, taps)
        wide = x.float()
        y = wide * taps[-1]
        for tap, lag in zip(taps, lags[:-1], strict=False):
            y[lag:].addcmul_(wide[:-lag], tap)
        return y.index_copy_(0, borders.tokens, (borders.read(wide) * taps).sum(1)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps), lags, borders = ctx.saved_tensors, ctx.lags, ctx.borders
        inner = grad.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        at_borders = inner[borders.tokens][:, None]
        grad_x, grad_taps = inner.index_fill_(0, borders.tokens, 0) * taps[-1], None
        for tap, lag in zip(taps, lags[:-1], strict=False):
            grad_x[:-lag].addcmul_(inner[lag:], tap)
        to_sources = (at_borders * taps).masked_fill_(borders.is_absent, 0)
        grad_x.index_add_(0, borders.sources.flatten(), to_sources.flatten(0, 1))
        if x is not None:
            grad_taps = torch.stack([(inner[lag:] * x[: max(len(x) - lag, 0)]).sum(0) for lag in lags])
            grad_taps += (at_borders * borders.read(x)).sum(0)
        return grad_x.to(grad.dtype), grad_taps, None, None


def _continued(taps: Tensor, lags: tuple[int, ...], before: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """As a rule, whose state is the last few inputs."""
    (rows, length, channels), reach = x.shape, max(lags)
    whole = torch.cat([x.new_zeros(rows, reach, channels) if before is None else before, x], 1)
    y = x * taps[-1]
    for tap, lag in zip(taps, lags[:-1], strict=False):
        y.addcmul_(whole[:, reach - lag : reach - lag + length], tap)
    return y.to(x.dtype), whole[:, length:]


def convolve(row: Row, x: Tensor, weight: Tensor, dilation: int = 1) -> Tensor:
    """x [tokens, channels], weight [channels, taps] -> [tokens, channels]. The last tap is for the token itself."""
    taps = weight.T.float().contiguous()
    lags = tuple(dilation * back for back in reversed(range(len(taps))))
    if row.stored:
        return row.scan(partial(_continued, taps, lags), x)
    return _Convolution.apply(x, taps, lags, row.derived(_Borders.of, lags))
