"""Linear layers for passes without gradients, and dense copies that spare frozen weights their dequantizing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ltune.model.device import compute_dtype
from ltune.model.hardware import Hardware
from ltune.model.kernels.fused_lora import ADAPTER, dense_weight, is_fusable
from ltune.model.kernels.matmuls import Matmul, onednn_linear, onednn_matmul, onednn_packed
from ltune.model.loading.quantized import QUANTIZED, Linear4bit

_MEMORY_FRACTION = 0.5
"""Of the free memory. The rest is for the answers."""


@dataclass
class Kept:
    """Dense copies that several models have in common, under one budget."""

    weights: dict[int, Tensor] = field(default_factory=dict)
    """By the address of the stored weight."""
    room: dict[torch.device, float] = field(default_factory=dict)


class Copy(NamedTuple):
    weight: Tensor
    has_adapter: bool


@dataclass(frozen=True)
class InferenceLinear:
    """Stands in for a linear layer's `forward`."""

    base: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    adapter: tuple[Tensor, Tensor] | None
    """[in, rank] with the LoRA scale, and [rank, out]."""

    def of_rows(self, rows: Tensor) -> Tensor:
        """[tokens, in] -> [tokens, out], in its dtype and outside autocast."""
        y = self.base(rows)
        return y.addmm_(rows @ self.adapter[0], self.adapter[1]) if self.adapter else y

    def __call__(self, x: Tensor) -> Tensor:
        rows, result_dtype = x.flatten(0, -2).to(self.dtype), compute_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            y = self.of_rows(rows)
        return y.unflatten(0, x.shape[:-1]).to(result_dtype)


def _layers(model: Any, matmul: Matmul, with_adapters: bool) -> dict[Any, Any]:
    """Those that may be replaced, each with its base layer."""
    layers: dict[Any, Any] = {m: m.base_layer for m in model.modules() if with_adapters and is_fusable(m)}
    adapted = set(layers.values())
    layers |= {m: m for m in model.modules() if isinstance(m, QUANTIZED) and m not in adapted}
    if matmul is onednn_matmul and type(head := model.get_output_embeddings()) is nn.Linear and head not in adapted:
        layers[head] = head
    return layers


def _adapter(layer: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    a, b = layer.lora_A[ADAPTER].weight * layer.scaling[ADAPTER], layer.lora_B[ADAPTER].weight
    return a.to(dtype).T, b.to(dtype).T


def _with_live_adapters(layers: dict[Any, Any]) -> set[Any]:
    """The adapter of a base model is zero."""
    adapted = [layer for layer, base in layers.items() if layer is not base]
    are_live = torch.stack([layer.lora_B[ADAPTER].weight.any() for layer in adapted]).tolist() if adapted else []
    return {layer for layer, is_live in zip(adapted, are_live, strict=True) if is_live}


@torch.no_grad()
def dense_copies(
    model: Any, dtype: torch.dtype, matmul: Matmul, with_adapters: bool, kept: Kept | None, hardware: Hardware
) -> dict[nn.Module, Copy]:
    """For as many layers as memory allows.

    An adapter is added into its weight only in float32, where that loses nothing, and only without `kept`.
    """
    layers, copies, may_merge, kept = _layers(model, matmul, with_adapters), {}, kept is None, kept or Kept()
    merged = _with_live_adapters(layers) if may_merge else set()
    kept.room.setdefault(hardware.device, _MEMORY_FRACTION * hardware.free_memory())
    for layer, base in layers.items():
        own_dtype, address = getattr(base, "compute_dtype", dtype), base.weight.data_ptr()
        merges = layer in merged and own_dtype == torch.float32
        packs = matmul is onednn_matmul and own_dtype in (torch.float32, dtype)
        if (weight := kept.weights.get(address)) is None:
            weight = dense_weight(base, base.weight, own_dtype)
            if merges or packs or weight.data_ptr() != address:
                kept.room[hardware.device] -= weight.nbytes
            if kept.room[hardware.device] < 0:
                break
            if merges:
                a, b = _adapter(layer, own_dtype)
                weight = weight.addmm(b.T, a.T)
            weight = onednn_packed(weight) if packs else weight
        if not may_merge:
            kept.weights[address] = weight
        copies[layer] = Copy(weight, merges)
    return copies


def _base_forward(base: Any, copy: Copy | None, matmul: Matmul, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    bias = None if base.bias is None else base.bias.to(dtype)
    if copy and copy.weight.is_mkldnn:
        return partial(onednn_linear, weight=copy.weight, bias=bias)
    if copy:
        return partial(matmul, y=copy.weight.T, plus=bias)
    if isinstance(base, Linear4bit) and matmul is not onednn_matmul:
        return base.forward  # on a GPU, bitsandbytes multiplies a small batch by the 4-bit weight itself
    return lambda rows: matmul(rows, dense_weight(base, base.weight, dtype).T, bias)


@torch.no_grad()
def inference_linears(
    model: Any, dtype: torch.dtype, matmul: Matmul, with_adapters: bool, copies: dict[nn.Module, Copy]
) -> dict[nn.Module, InferenceLinear]:
    """With the adapters as they are now."""
    layers, linears = _layers(model, matmul, with_adapters), {}
    live = _with_live_adapters(layers)
    for layer, base in layers.items():
        copy, own_dtype = copies.get(layer), getattr(base, "compute_dtype", dtype)
        if copy or layer is not base:
            adapter = _adapter(layer, own_dtype) if layer in live and not (copy and copy.has_adapter) else None
            linears[layer] = InferenceLinear(_base_forward(base, copy, matmul, own_dtype), own_dtype, adapter)
    return linears
