"""A frozen norm as plain functions of tensors: its result, or that again with the way back to its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import vjp
from torch.nn import functional

Backward = Callable[[Tensor], Tensor]
_LAYER_NORM_EPSILON = 1e-5


class RmsNorm:
    """Over the last dimension. The weight is read in each call, since under FSDP it exists only then."""

    def __init__(self, module: Any, has_offset: bool = False) -> None:
        self.module, self.has_offset = module, has_offset
        self.epsilon: float = getattr(module, "variance_epsilon", None) or getattr(module, "eps", _LAYER_NORM_EPSILON)

    @property
    def weight(self) -> Tensor | None:
        return getattr(self.module, "weight", None)

    def _scaled(self, x: Tensor) -> Tensor:
        """1 + weight is never formed, as half precision would round most of the weight away."""
        if self.weight is None:
            return x
        weight = self.weight.to(x.dtype)
        return torch.addcmul(x, x, weight) if self.has_offset else x * weight

    def __call__(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        if self.has_offset or self.weight is None:
            return self._scaled(functional.rms_norm(x, x.shape[-1:], None, self.epsilon)).to(dtype)
        return functional.rms_norm(x, x.shape[-1:], self.weight.to(x.dtype), self.epsilon).to(dtype)

    def recomputed(self, dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Backward]:
        normed, backward, *_ = vjp(partial(self, dtype), x)
        return normed, lambda grad: backward(grad)[0]


class StepwiseRmsNorm(RmsNorm):
    """For a device without a kernel for it, where torch's makes a dozen passes over float32 copies."""

    def _unit(self, x: Tensor) -> tuple[Tensor, Tensor]:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        factor = (length.square() / x.shape[-1] + self.epsilon).rsqrt().to(x.dtype)
        return x * factor, factor

    def __call__(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        return self._scaled(self._unit(x)[0]).to(dtype)

    def recomputed(self, dtype: torch.dtype, x: Tensor) -> tuple[Tensor, Backward]:
        unit, factor = self._unit(x)

        def backward(grad: Tensor) -> Tensor:
            grad = self._scaled(grad.to(x.dtype))
            along = (grad * unit).sum(-1, keepdim=True) / x.shape[-1]
            return torch.addcmul(grad, unit, along, value=-1).mul_(factor)

        return self._scaled(unit).to(dtype), backward


class LayerNorm(RmsNorm):
    """OLMo's, which has no weights."""

    def __call__(self, dtype: torch.dtype, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], eps=self.epsilon).to(dtype)
