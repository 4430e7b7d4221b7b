"""Rounding merged weights to half precision without losing a small update.

A frozen weight is already a half-precision number, so the nearest one to its sum with less than half a step is that
weight again. At the learning rates of preference training, that is so for nearly all of them.
"""

import torch
from torch import Tensor

_PIECE = 2**18
"""Weights that are rounded at once."""


class Rounder:
    """To either neighbour, by chances that make the mean exact. The same calls always give the same results."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype, self._calls = dtype, 0

    def __call__(self, weight: Tensor) -> Tensor:
        """`weight` is float32."""
        if weight.dtype == self._dtype:
            return weight
        self._calls += 1
        generator = torch.Generator(weight.device).manual_seed(self._calls)
        result = weight.to(self._dtype, memory_format=torch.contiguous_format)
        for exact, nearest in zip(weight.flatten().split(_PIECE), result.view(-1).split(_PIECE), strict=True):
            rest = exact - nearest
            other = nearest.nextafter((rest * torch.inf).to(self._dtype))  # NaN without a rest, and then never chosen
            draws = torch.rand(len(rest), generator=generator, device=rest.device)
            nearest.copy_(other.where(draws < rest / (other - nearest), nearest))
        return result
