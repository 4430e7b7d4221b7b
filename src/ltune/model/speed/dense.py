"""Linear layers for many passes over weights that no longer change: each is dequantized once, and kept."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ltune.model.device import compute_dtype
from ltune.model.loading.quantized import QUANTIZED
from ltune.model.memory import free_memory
from ltune.model.speed.fused_lora import ADAPTER, dense_weight, is_fusable
from ltune.model.speed.products import Product, onednn_packed, onednn_product, packed_product

Kept = dict[int, Tensor]
"""Dense weights by the address of the stored ones, for models that have those in common."""
_SHARE = 0.5
"""Of the free memory. The rest is for the answers."""


@dataclass(frozen=True)
class Dense:
    """Stands in for a linear layer's `forward`."""

    product: Product
    weight: Tensor
    bias: Tensor | None
    adapter: list[Tensor]

    def of_rows(self, rows: Tensor) -> Tensor:
        """[tokens, in] -> [tokens, out], in the weight's dtype and outside autocast."""
        product, weight, adapter = self.product, self.weight, self.adapter
        y = packed_product(rows, weight, self.bias) if weight.is_mkldnn else product(rows, weight.T, self.bias)
        return product(product(rows, adapter[0].T), adapter[1].T, y) if adapter else y

    def __call__(self, x: Tensor) -> Tensor:
        rows, result_dtype = x.flatten(0, -2).to(self.weight.dtype), compute_dtype(x)
        with torch.autocast(x.device.type, enabled=False):
            y = self.of_rows(rows)
        return y.unflatten(0, x.shape[:-1]).to(result_dtype)


@torch.no_grad()
def dense_forwards(
    model: Any, dtype: torch.dtype, product: Product, with_adapters: bool, kept: Kept | None
) -> dict[nn.Module, Dense]:
    """For as many layers as memory allows.

    An adapter is added into its weight only in float32, where that loses nothing, and only if no other model has a part
    in that weight.
    """
    layers: dict[Any, Any] = {m: m.base_layer for m in model.modules() if with_adapters and is_fusable(m)}
    adapted = set(layers.values())
    layers |= {m: m for m in model.modules() if isinstance(m, QUANTIZED) and m not in adapted}
    if product is onednn_product and type(head := model.get_output_embeddings()) is nn.Linear:
        layers[head] = head
    forwards: dict[nn.Module, Dense] = {}
    room = _SHARE * free_memory(next(model.parameters()).device)
    for layer, base in layers.items():
        own_dtype, address = getattr(base, "compute_dtype", dtype), base.weight.data_ptr()
        merges = layer is not base and own_dtype == torch.float32 and kept is None
        packs = product is onednn_product and own_dtype == torch.float32
        adapter: list[Tensor] = []
        if layer is not base:
            a, b = layer.lora_A[ADAPTER].weight * layer.scaling[ADAPTER], layer.lora_B[ADAPTER].weight
            adapter = [] if merges else [a.to(own_dtype), b.to(own_dtype)]
        if (weight := (kept or {}).get(address)) is None:
            weight = dense_weight(base, base.weight, own_dtype)
            if (room := room - weight.nbytes * (merges or packs or weight.data_ptr() != address)) < 0:
                break
            weight = weight.addmm(b, a) if merges else weight
            weight = onednn_packed(weight) if packs else weight
        if kept is not None:
            kept[address] = weight
        forwards[layer] = Dense(product, weight, base.bias if base.bias is None else base.bias.to(own_dtype), adapter)
    return forwards
