"""A LoRA layer as one autograd function.

PEFT's layer makes three more tensors of the output's size, and its backward pass as many again. This one adds
the adapter into the base's output in place, and keeps only its input and the rank-sized projection. What is cheap
is made again in the backward pass: a dequantized weight, and the gated activation that feeds an MLP's last layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ltune.model.device import compute_dtype
from ltune.model.kernels.matmuls import Matmul
from ltune.model.loading.quantized import QUANTIZED
from ltune.types import Forward

ADAPTER = "default"
_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}

Gating = Callable[[Tensor, Tensor], Tensor]


class _Settings(NamedTuple):
    base: nn.Module
    scale: float
    dropout: float
    matmul: Matmul
    gating: Gating | None
    """Makes the layer's input from `x` and `gate`."""


def dense_weight(base: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if isinstance(base, QUANTIZED):
        return base.dequantize(weight).to(dtype)
    return (weight.T if isinstance(base, Conv1D) else weight).to(dtype)


def _dropout_mask(x: Tensor, probability: float) -> Tensor:
    """As bytes, by which a CPU multiplies up to four times as fast as by booleans."""
    return (torch.rand_like(x, dtype=torch.float32) >= probability).view(torch.uint8)


class _LoraLinear(torch.autograd.Function):
    """x and gate [tokens, in], a [rank, in], b [out, rank] -> [tokens, out]"""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        settings: _Settings,
    ) -> Tensor:
        inputs = settings.gating(x.detach(), gate.detach()) if settings.gating and gate is not None else x
        matmul, dense = settings.matmul, dense_weight(settings.base, weight, x.dtype)
        y = matmul(inputs, dense.T, None if bias is None else bias.to(x.dtype))
        kept = _dropout_mask(x, settings.dropout) if settings.dropout else None
        scaled_a = (a.T * (settings.scale / (1 - settings.dropout))).to(x.dtype).contiguous()
        low = matmul(inputs if kept is None else inputs * kept, scaled_a)
        ctx.settings = settings
        ctx.save_for_backward(x, gate, a, b, weight, low, kept)
        return matmul(low, b.to(x.dtype).T, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, a, b, weight, low, kept = ctx.saved_tensors
        settings, matmul, inputs, grad_x, grad_gate = ctx.settings, ctx.settings.matmul, x, None, None
        if gate is not None:
            with torch.enable_grad():
                x, gate = x.detach().requires_grad_(), gate.detach().requires_grad_()
                inputs = settings.gating(x, gate)
        grad_low = matmul(grad, b.to(x.dtype)).mul_(settings.scale / (1 - settings.dropout))
        grad_a, grad_b = matmul(grad_low.T, inputs if kept is None else inputs * kept), matmul(grad.T, low)
        if any(ctx.needs_input_grad[:2]):
            grad_x = matmul(grad, dense_weight(settings.base, weight, x.dtype))
            if kept is None:
                grad_x = matmul(grad_low, a.to(x.dtype), grad_x)
            else:
                grad_x.addcmul_(matmul(grad_low, a.to(x.dtype)), kept)
            if gate is not None:
                grad_x, grad_gate = torch.autograd.grad(inputs, (x, gate), grad_x)
        grad_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[4] else None
        return grad_x, grad_gate, grad_a, grad_b, grad_bias, None, None


def _forward(layer: Any, matmul: Matmul, x: Tensor, gate: Tensor | None = None, gating: Gating | None = None) -> Tensor:
    base, result_dtype = layer.base_layer, compute_dtype(x)
    dropout = getattr(layer.lora_dropout[ADAPTER], "p", 0.0) if layer.training else 0.0
    rows = [t if t is None else t.flatten(0, -2).to(getattr(base, "compute_dtype", result_dtype)) for t in (x, gate)]
    weights = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, base.bias, base.weight
    with torch.autocast(x.device.type, enabled=False):
        y = _LoraLinear.apply(*rows, *weights, _Settings(base, layer.scaling[ADAPTER], dropout, matmul, gating))
    return y.unflatten(0, x.shape[:-1]).to(result_dtype)


def gated(activation: nn.Module, x: Tensor, gate: Tensor) -> Tensor:
    return activation.forward(gate) * x


def _gated_forward(mlp: Any, matmul: Matmul, gating: Gating, x: Tensor) -> Tensor:
    return _forward(mlp.down_proj, matmul, gate=mlp.gate_proj(x), x=mlp.up_proj(x), gating=gating)


def is_fusable(layer: Any) -> bool:
    """A plain LoRA layer on a linear one. DoRA, embeddings and experts stay with PEFT."""
    return (
        isinstance(layer, LoraLayer)
        and isinstance(layer.base_layer, nn.Linear | Conv1D)
        and not (layer.lora_variant or layer.lora_bias.get(ADAPTER) or layer.base_layer.weight.requires_grad)
    )


def is_gated_mlp(module: Any) -> bool:
    """Its forward names its four parts and nothing else: no dropout or clamp, which a short check would miss."""
    code = getattr(type(module).forward, "__code__", None)
    return code is not None and set(code.co_names) == _GATED_MLP


def is_fusable_mlp(module: Any) -> bool:
    return is_gated_mlp(module) and is_fusable(module.down_proj) and not list(module.act_fn.parameters())


def fused_lora_forwards(model: nn.Module, matmul: Matmul, gating: Callable[..., Tensor]) -> dict[nn.Module, Forward]:
    forwards: dict[nn.Module, Forward] = {}
    for module in model.modules():
        if is_fusable(module):
            forwards[module] = partial(_forward, module, matmul)
        elif is_fusable_mlp(module):
            forwards[module] = partial(_gated_forward, module, matmul, partial(gating, module.act_fn))
    return forwards
