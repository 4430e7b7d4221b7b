"""Matmuls for the fused layers and the fused loss: torch's own, or oneDNN's.

torch multiplies float32 on a CPU with MKL, which leaves AVX-512 unused on AMD's processors. It also ships oneDNN, which
uses it, but offers that only through the private operators below.
"""

import os
from typing import Protocol

import torch
from torch import Tensor

_USUAL_ROWS = 256

# oneDNN, and torch's wrapper of it, each keep the kernels of their last 1,024 shapes. Nearly every micro-batch has a
# new number of tokens, and old kernels pin a gigabyte or more of freed heap. A pass needs about 40, and
# attention a few for each sequence.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")
os.environ.setdefault("LRU_CACHE_CAPACITY", "256")


class Matmul(Protocol):
    def __call__(self, x: Tensor, y: Tensor, plus: Tensor | None = None) -> Tensor:
        """x @ y + plus. `plus` is a bias, or has the result's shape and may be overwritten."""


def torch_matmul(x: Tensor, y: Tensor, plus: Tensor | None = None) -> Tensor:
    if plus is None:
        return x @ y
    return torch.addmm(plus, x, y) if plus.ndim == 1 else plus.addmm_(x, y)


def onednn_matmul(x: Tensor, y: Tensor, plus: Tensor | None = None) -> Tensor:
    """It has no gradient of its own."""
    if x.dtype != torch.float32 or not (x.numel() and y.numel()):
        return torch_matmul(x, y, plus)
    if plus is None and not x.is_contiguous() and x.numel() > y.numel():  # the operator would copy x
        return onednn_matmul(y.T, x.T).T
    linear, weight = torch.ops.mkldnn._linear_pointwise, y.T if y.is_contiguous() else y.T.contiguous()
    if plus is None or plus.ndim == 1:
        return linear(x, weight, plus, "none", [], "")
    return linear.binary(x, plus, weight, None, "add")


def onednn_packed(weight: Tensor) -> Tensor:
    """[out, in] in the layout that oneDNN would otherwise copy it to for every matmul."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    return packed


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight may be packed. The bias is added before the result is rounded, and may be float32."""
    if not len(x):
        return x.new_empty(0, weight.shape[0])
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
