"""Folding an adapter into its base, a layer at a time.

The adapter was trained against the quantized weights, so those, dequantized, are what it is added to. The sum is
made in float32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ltune.export.offloaded import layers_of
from ltune.export.rounding import Rounder
from ltune.model.kernels.fused_lora import ADAPTER
from ltune.model.loading.experts import expert_stacks, unpack_permanently
from ltune.model.loading.quantized import QUANTIZED
from ltune.model.network import Network

Original = Callable[[str], Tensor]
"""A weight of the base before it was quantized, by its name."""


def _with_adapter(weight: Tensor, layer: Any) -> Tensor:
    """`weight` is [out, in], and is used up."""
    if isinstance(layer, LoraLayer):
        weight.addmm_(layer.lora_B[ADAPTER].weight, layer.lora_A[ADAPTER].weight, alpha=layer.scaling[ADAPTER])
        if layer.use_dora[ADAPTER]:
            weight *= (layer.lora_magnitude_vector[ADAPTER].weight / weight.norm(dim=1))[:, None]
    return weight


def _dequantize(
    model: PreTrainedModel, skeleton: PreTrainedModel, part: str, original: Original | None, rounded: Rounder
) -> None:
    """The module of this name gets dense weights on the CPU. Those of linear layers have their adapters added."""
    module = model.get_submodule(part)
    present = dict(module.named_modules(prefix=part, remove_duplicate=False))
    for name, dense in skeleton.get_submodule(part).named_modules(prefix=part):
        layer = present.get(name)
        if isinstance(base := getattr(layer, "base_layer", layer), QUANTIZED):
            orient = torch.t if isinstance(dense, Conv1D) else torch.detach
            weight = orient(original(f"{name}.weight")) if original else base.dequantize(base.weight)
            weight = _with_adapter(weight.to(base.weight.device, torch.float32), layer)
            weight = rounded(weight) if isinstance(layer, LoraLayer) else weight
            stand_in = nn.Module()
            stand_in.weight = nn.Parameter(orient(weight).to("cpu", dense.weight.dtype).contiguous())
            stand_in.bias = base.bias
            model.set_submodule(name, stand_in)
    unpack_permanently(module)
    if original:
        for name, stack in expert_stacks(module).items():
            stack.copy_(original(f"{part}.{name}".replace(".base_layer", "").lstrip(".")))


@contextmanager
def _merging_in_float32(module: nn.Module, rounded: Rounder) -> Iterator[None]:
    """PEFT adds an adapter in its weight's own dtype."""
    adapted: list[Any] = [layer for layer in module.modules() if isinstance(layer, LoraLayer)]
    weights = [m.get_param() if isinstance(m, ParamWrapper) else m.get_base_layer().weight for m in adapted]
    for weight in weights:
        weight.data = weight.data.float()
    yield
    for weight in weights:
        weight.data = rounded(weight.data)


def _merged(module: Any) -> nn.Module:
    """PEFT's `merge_and_unload`, which takes only a whole model."""
    if hasattr(module, "unload_and_optionally_merge_module"):
        module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif isinstance(module, LoraLayer):
        module.merge()
        module = module.get_base_layer()
    for name, child in list(module.named_children()):
        setattr(module, name, _merged(child))
    return module


def _set_tied(model: PreTrainedModel, tied: bool) -> None:
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = tied


def _on_the_host(state: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: t.to("cpu", dtype) if t.is_floating_point() else t.cpu() for name, t in state.items()}


@torch.no_grad()
def merged_parts(network: Network, skeleton: PreTrainedModel, original: Original | None) -> Iterator[dict[str, Tensor]]:
    """The weights of each layer, then all others, with the skeleton's names and dtype. The network is used up.

    With the last part, the skeleton's config comes to say whether the output layer is still the embeddings.
    """
    model, layers, rounded = network.language_model, layers_of(skeleton), Rounder(skeleton.dtype)
    head_name = next(name for name, module in skeleton.named_modules() if module is skeleton.get_output_embeddings())
    for name in layers:
        _dequantize(model, skeleton, name, original, rounded)
        with _merging_in_float32(layer := model.get_submodule(name), rounded):
            layer = _merged(layer)
        yield _on_the_host(layer.state_dict(prefix=f"{name}."), skeleton.dtype)
        model.set_submodule(name, nn.Identity())
        for module in {*layer.modules()} - {*model.modules()}:  # a few models share modules between layers
            module.to_empty(device="meta", recurse=False)
    _dequantize(model, skeleton, "", original, rounded)
    if isinstance(network.model, PeftModel):
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        if isinstance(embeddings, LoraLayer) or isinstance(head, LoraLayer):  # each gets its own change
            head = getattr(head, "base_layer", head)
            head.weight = nn.Parameter(head.weight.clone())
            _set_tied(model, False)
        with _merging_in_float32(model, rounded):
            model = network.model.merge_and_unload()
    rest, embeddings = model.state_dict(), model.get_input_embeddings().weight
    _set_tied(skeleton, tied := torch.equal(embeddings, rest[f"{head_name}.weight"].to(embeddings)))
    if tied:
        del rest[f"{head_name}.weight"]
    yield _on_the_host(rest, skeleton.dtype)
