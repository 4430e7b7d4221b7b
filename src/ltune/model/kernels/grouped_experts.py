"""A mixture's experts as grouped matmuls over the tokens that chose them.

transformers has those too, but it needs each whole stack at full size. PEFT then adds its adapter to that, and the
backward pass makes a gradient as large. Here a few experts at a time are dequantized, again in the backward pass, and
an adapter is two thin grouped matmuls. Llama 4 would otherwise run every expert on every token, and stacks that train
would be multiplied in float32.
"""

from functools import cached_property, partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import moe

from ltune.model.device import compute_dtype
from ltune.model.gradient_checkpointing import recomputed
from ltune.model.hardware import hardware_of
from ltune.model.kernels.fused_lora import ADAPTER
from ltune.model.kernels.lse_attention import ALIGNMENT
from ltune.model.loading.experts import Packing, packings
from ltune.types import Forward

GROUPED_EXPERTS = "grouped_experts"
"""Its name as a speed-up."""


class _Groups:
    """Each token's choices, sorted by expert."""

    def __init__(self, choices: Tensor, count: int) -> None:
        self.experts, self.order = choices.flatten().sort(stable=True)
        self.stops = torch.searchsorted(self.experts, torch.arange(count, device=choices.device), right=True).int()

    @cached_property
    def bounds(self) -> list[int]:
        """Of each expert's rows. Reading them waits for the device."""
        return [0, *self.stops.tolist()]


def _times_packed(x: Tensor, packed: Tensor, packing: Packing, groups: _Groups, transposed: bool) -> Tensor:
    """Each expert's rows times its matrix. Experts that no token chose are skipped, as far as they fill a run."""
    runs, parts = packing.runs(hardware_of(x.device).expert_weights), []
    for first, stop in runs:
        low, high = (groups.bounds[first], groups.bounds[stop]) if len(runs) > 1 else (0, len(x))
        if low < high:
            stack = packing.unpack_run(packed, first, stop).to(x.dtype)
            parts.append(
                moe._grouped_mm(x[low:high], stack.mT if transposed else stack, groups.stops[first:stop] - low)
            )
            del stack  # before the next is made
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class _PackedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, packing: Packing, groups: _Groups, transposed: bool) -> Tensor:
        ctx.settings = packing, groups, not transposed
        ctx.save_for_backward(packed)
        return _times_packed(x, packed, packing, groups, transposed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _times_packed(grad.contiguous(), *ctx.saved_tensors, *ctx.settings), None, None, None, None


def _unwrapped(module: Any) -> tuple[Any, dict[str, Any]]:
    """The experts, and PEFT's wrapper for each of their stacks that has an adapter."""
    adapters = {}
    while isinstance(module, ParamWrapper):
        adapters[module.parameter_name], module = module, module.base_layer
    return module, adapters


def _is_llama4(experts: nn.Module) -> bool:
    return type(experts).__name__ == "Llama4TextExperts"


def _factors(adapter: Any, experts: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[experts, in, rank] with the LoRA scale, and [experts, rank, out]. The kernel needs an aligned rank."""
    a = adapter.lora_A[ADAPTER].weight.unflatten(0, (adapter.num_experts, -1))
    b = adapter.lora_B[ADAPTER].weight.unflatten(1, (-1, adapter.num_experts)).permute(2, 1, 0)
    first, second = (b, a) if _is_llama4(experts) else (a, b)  # PEFT takes Llama 4's inputs for its outputs
    pair = (first * adapter.scaling[ADAPTER]).to(dtype), second.to(dtype)
    first, second = (functional.pad(factor, (0, 0, 0, -a.shape[1] % ALIGNMENT)).contiguous() for factor in pair)
    return first.mT, second


def _project(experts: Any, adapter: Any, name: str, x: Tensor, groups: _Groups) -> Tensor:
    stack, has_inputs_first = getattr(experts, name), _is_llama4(experts) or experts.is_transposed
    if packing := packings(experts).get(name):
        y = _PackedMatmul.apply(x, stack, packing, groups, not has_inputs_first)
    else:
        y = moe._grouped_mm(x, (stack if has_inputs_first else stack.mT).to(x.dtype), groups.stops)
    if adapter is not None:
        first, second = _factors(adapter, experts, x.dtype)
        y = y + moe._grouped_mm(moe._grouped_mm(x, first, groups.stops), second, groups.stops)
    if getattr(experts, "has_bias", False):
        y = y + getattr(experts, f"{name}_bias").index_select(0, groups.experts).to(y.dtype)
    return y


def _activated(experts: Any, x: Tensor) -> Tensor:
    if _is_llama4(experts):
        gate, up = x.chunk(2, -1)
        return experts.act_fn(gate) * up
    return experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)


def _forward(module: nn.Module, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[tokens, hidden], and [tokens, k] twice -> [tokens, hidden]. Llama 4 weights the inputs, not the outputs."""
    (experts, adapters), dtype = _unwrapped(module), compute_dtype(hidden_states)
    groups, weights = _Groups(top_k_index, experts.num_experts), top_k_weights[..., None]
    first = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    with torch.autocast(hidden_states.device.type, enabled=False):
        x = hidden_states[:, None]
        x = (x * weights if _is_llama4(experts) else x).to(dtype).expand(*top_k_index.shape, -1).flatten(0, 1)
        x = _project(experts, adapters.get(first), first, _Permuted.apply(x, groups.order, False), groups)
        x = recomputed(_activated, False, experts, x).to(dtype)
        x = _project(experts, adapters.get("down_proj"), "down_proj", x, groups)
        if getattr(experts, "has_post_expert_norm", False):
            x = experts._apply_post_expert_norm(x, groups.experts)
        x = _Permuted.apply(x, groups.order, True).unflatten(0, top_k_index.shape)
        return (x if _is_llama4(experts) else x * weights).sum(1).to(hidden_states.dtype)


class _Permuted(torch.autograd.Function):
    """Rows into this order, or back out of it. autograd's own would keep them, or add them up one by one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, back: bool) -> Tensor:
        ctx.order, ctx.back = order, back
        return x.index_select(0, order.argsort() if back else order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, ctx.order if ctx.back else ctx.order.argsort()), None, None


def _llama4_mixture(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = mixture.router(x)
    choices = logits.topk(mixture.top_k, dim=1).indices
    return mixture.shared_expert(x) + mixture.experts(x, choices, scores.gather(1, choices)), logits


def grouped_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    forwards: dict[nn.Module, Forward] = {}
    for mixture in model.modules():
        for module in () if isinstance(mixture, ParamWrapper) else mixture.children():
            experts, _ = _unwrapped(module)
            if _is_llama4(experts):
                forwards |= {mixture: partial(_llama4_mixture, mixture), module: partial(_forward, module)}
            elif hasattr(experts, "_apply_gate") and hasattr(experts, "is_transposed"):
                forwards[module] = partial(_forward, module)
    return forwards
