"""A LoRA layer as one autograd function.

PEFT's layer makes three more tensors of the output's size, and its backward pass as many again. This one adds
the adapter into the base's output in place, and keeps only its input and the rank-sized projection. What is cheap
is made again in the backward pass: a dequantized weight, a dropout mask, and the gated activation that feeds an MLP's
last layer.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ltune.model.device import compute_dtype
from ltune.model.hardware import hardware_of
from ltune.model.kernels.matmuls import Matmul
from ltune.model.loading.quantized import QUANTIZED
from ltune.types import Forward

ADAPTER = "default"
_GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}

Gating = Callable[[Tensor, Tensor], Tensor]


class Dropout(NamedTuple):
    """One use of dropout. Its seed stands for its masks, so they are not stored."""

    probability: float
    seed: int

    @classmethod
    def draw(cls, probability: float) -> "Dropout | None":
        """From the host's generator, which a step seeds and gradient checkpointing rewinds."""
        return cls(probability, int(torch.randint(2**62, (), device="cpu"))) if probability else None

    def masks(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
        """1 for what is kept, and 0 for the rest."""
        sizes = list(map(math.prod, shapes))
        kept = hardware_of(device).bernoulli(sum(sizes), 1 - self.probability, self.seed, dtype)
        return [part.view(shape) for part, shape in zip(kept.split(sizes), shapes, strict=True)]


def dropout_of(layer: Any) -> float:
    return getattr(layer.lora_dropout[ADAPTER], "p", 0.0)


class _Settings(NamedTuple):
    base: nn.Module
    scale: float
    """LoRA's, times dropout's."""
    dropout: Dropout | None
    matmul: Matmul
    gating: Gating | None
    """Makes the layer's input from `x` and `gate`."""

    def mask(self, x: Tensor) -> Tensor | None:
        return self.dropout.masks([x.shape], x.dtype, x.device)[0] if self.dropout else None


def dense_weight(base: Any, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """[out, in]"""
    if isinstance(base, QUANTIZED):
        return base.dequantize(weight).to(dtype)
    return (weight.T if isinstance(base, Conv1D) else weight).to(dtype)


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
        kept, scaled_a = settings.mask(x), (a.T * settings.scale).to(x.dtype).contiguous()
        low = matmul(inputs if kept is None else inputs * kept, scaled_a)
        ctx.settings = settings
        ctx.save_for_backward(x, gate, a, b, weight, low)
        return matmul(low, b.to(x.dtype).T, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, a, b, weight, low = ctx.saved_tensors
        settings, matmul, inputs, grad_x, grad_gate = ctx.settings, ctx.settings.matmul, x, None, None
        if gate is not None:
            with torch.enable_grad():
                x, gate = x.detach().requires_grad_(), gate.detach().requires_grad_()
                inputs = settings.gating(x, gate)
        kept, grad_low = settings.mask(x), matmul(grad, b.to(x.dtype)).mul_(settings.scale)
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
    dropout = dropout_of(layer) if layer.training else 0.0
    settings = _Settings(base, layer.scaling[ADAPTER] / (1 - dropout), Dropout.draw(dropout), matmul, gating)
    rows = [t if t is None else t.flatten(0, -2).to(getattr(base, "compute_dtype", result_dtype)) for t in (x, gate)]
    weights = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, base.bias, base.weight
    with torch.autocast(x.device.type, enabled=False):
        y = _LoraLinear.apply(*rows, *weights, settings)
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
