"""Quantized linear layers: bitsandbytes' storage, with forward passes that change nothing.

The library's own cast a trainable bias in place, repack the weight after an evaluation on some CPUs so that
later gradients are wrong, and in int8 make a row's result depend on its neighbours.
"""

from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor, nn

from ltune.model.device import compute_dtype


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not x.is_floating_point():
        raise TypeError(
            "the model casts a layer's input to the dtype of its weight, which is an integer once quantized"
        )
    return x.to(dtype)


class Linear4bit(bnb.nn.Linear4bit):
    def dequantize(self, packed: Tensor) -> Tensor:
        """[out, in]. `packed` is this layer's weight, which under FSDP exists only during its passes."""
        return bnb.functional.dequantize_4bit(packed.data.view(-1, 1), self.quant_state)

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.compute_dtype)
        with torch.autocast(x.device.type, enabled=False):
            y = bnb.matmul_4bit(_cast(x, self.compute_dtype), self.weight, self.quant_state, bias=bias)
        return y.to(compute_dtype(x))


class Linear8bit(bnb.nn.Linear8bitLt):
    compute_dtype: torch.dtype

    def dequantize(self, packed: Tensor) -> Tensor:
        return bnb.functional.int8_vectorwise_dequant(packed.data, self.weight.SCB)

    def forward(self, x: Tensor) -> Tensor:
        y = _DequantizedMatmul.apply(_cast(x, self.compute_dtype), self).to(compute_dtype(x))
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _DequantizedMatmul(torch.autograd.Function):
    """Dequantizes again in the backward pass, instead of keeping the weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Linear8bit) -> Tensor:
        ctx.layer = layer
        with torch.autocast(x.device.type, enabled=False):
            return x @ layer.dequantize(layer.weight).to(x.dtype).T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.layer.dequantize(ctx.layer.weight).to(grad.dtype), None


QUANTIZED = (Linear4bit, Linear8bit)


def cast_unquantized(model: nn.Module, dtype: torch.dtype) -> None:
    """transformers leaves the other weights of a quantized checkpoint in their publisher's half precision."""
    for parameter in model.parameters():
        if parameter.dtype in (torch.bfloat16, torch.float16) and not isinstance(parameter, bnb.nn.Params4bit):
            parameter.data = parameter.data.to(dtype)


def replace_bnb_layers(model: nn.Module, dtype: torch.dtype, matmul_dtype: torch.dtype) -> None:
    """Give the layers that transformers quantized the forward passes above."""
    for layer in model.modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            layer.__class__ = Linear4bit
            layer.quant_state, layer.support_avx512bf16_for_cpu = layer.weight.quant_state, False
            layer.quant_state.dtype = dtype  # a checkpoint that came quantized has its publisher's
        elif isinstance(layer, bnb.nn.Linear8bitLt):
            layer.__class__ = Linear8bit
            layer.weight.CB = None  # a second name for the data, which would keep it on the GPU when the model leaves
        else:
            continue
        layer.compute_dtype = matmul_dtype
