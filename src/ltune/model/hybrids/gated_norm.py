"""The gated norm after Qwen3.5's delta rule. It keeps its two inputs, where transformers' keeps float32 copies too."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ltune.model.hardware import Hardware
from ltune.model.kernels.norms import RmsNorm, StepwiseRmsNorm
from ltune.types import Forward

_CLASSES = ("Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated")


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: RmsNorm, x: Tensor, gate: Tensor) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x, gate)
        with torch.autocast(x.device.type, enabled=False):
            return norm(x.dtype, x).mul_(functional.silu(gate))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        normed, backward = ctx.norm.recomputed(x.dtype, x.detach())
        return None, backward(grad * functional.silu(gate)), torch.ops.aten.silu_backward(grad * normed, gate)


def gated_norm_forwards(model: nn.Module, hardware: Hardware) -> dict[nn.Module, Forward]:
    """For those that are frozen."""
    kind = RmsNorm if hardware.has_fused_norm else StepwiseRmsNorm
    norms: list[Any] = [module for module in model.modules() if type(module).__name__ in _CLASSES]
    return {norm: partial(_GatedNorm.apply, kind(norm)) for norm in norms if not norm.weight.requires_grad}
