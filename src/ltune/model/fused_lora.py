"""A LoRA layer as one autograd function.

PEFT's layer makes three more tensors of the output's size, and its backward pass as many again. This one adds
the adapter into the base's product in place, and keeps only its input and the rank-sized projection. A quantized
weight is dequantized again in the backward pass.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ltune.model.precision import compute_dtype
from ltune.model.quantized import QUANTIZED

ADAPTER = "default"


def _dense(base: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if isinstance(base, QUANTIZED):
        return base.dequantize(weight).to(dtype)
    return (weight.T if isinstance(base, Conv1D) else weight).to(dtype)


class _LoraLinear(torch.autograd.Function):
    """x [tokens, in], a [rank, in], b [out, rank] -> [tokens, out]"""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        base: nn.Module,
        scale: float,
        dropout: float,
    ) -> Tensor:
        dense = _dense(base, weight, x.dtype)
        y = x @ dense.T if bias is None else torch.addmm(bias.to(x.dtype), x, dense.T)
        kept = torch.rand_like(x, dtype=torch.float32) >= dropout if dropout else None
        low = (x if kept is None else x * kept) @ a.to(x.dtype).T
        ctx.base, ctx.scale = base, scale / (1 - dropout)
        ctx.save_for_backward(x, a, b, weight, low, kept)
        return y.addmm_(low, b.to(x.dtype).T, alpha=ctx.scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, b, weight, low, kept = ctx.saved_tensors
        grad_low = (grad @ b.to(x.dtype)).mul_(ctx.scale)
        grad_a = grad_low.T @ (x if kept is None else x * kept)
        grad_b = grad.T @ (low * ctx.scale)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = grad @ _dense(ctx.base, weight, x.dtype)
            if kept is None:
                grad_x.addmm_(grad_low, a.to(x.dtype))
            else:
                grad_x.addcmul_(grad_low @ a.to(x.dtype), kept)
        grad_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        return grad_x, grad_a, grad_b, grad_bias, None, None, None, None


def _forward(layer: Any, x: Tensor) -> Tensor:
    base, result_dtype = layer.base_layer, compute_dtype(x)
    a, b = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
    dropout = getattr(layer.lora_dropout[ADAPTER], "p", 0.0) if layer.training else 0.0
    rows = x.reshape(-1, x.shape[-1]).to(getattr(base, "compute_dtype", result_dtype))
    with torch.autocast(x.device.type, enabled=False):
        y = _LoraLinear.apply(rows, a, b, base.bias, base.weight, base, layer.scaling[ADAPTER], dropout)
    return y.view(*x.shape[:-1], -1).to(result_dtype)


def fusable_layers(model: nn.Module) -> list[nn.Module]:
    """The plain LoRA layers on linear layers. DoRA, embeddings and experts stay with PEFT."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, LoraLayer)
        and isinstance(layer.base_layer, nn.Linear | Conv1D)
        and not (layer.lora_variant or layer.lora_bias.get(ADAPTER) or layer.base_layer.weight.requires_grad)
    ]


def set_fused_lora(model: nn.Module, enabled: bool) -> None:
    for layer in fusable_layers(model):
        vars(layer).pop("forward", None)
        if enabled:
            layer.forward = partial(_forward, layer)
