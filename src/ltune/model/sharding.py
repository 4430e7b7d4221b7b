"""FSDP2: each rank keeps a slice of every weight, the packed 4-bit ones included, and gathers one layer at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ltune.compat import reset_sharded
from ltune.config import Config
from ltune.errors import require
from ltune.model.quantized import Linear4bit


def check_shardable(config: Config, dtype: torch.dtype) -> None:
    def refuse(condition: object, what: str, instead: str) -> None:
        require(not condition, f"trainer.strategy: fsdp cannot run {what}. Use {instead}, or trainer.strategy: ddp.")

    model, quantization = config.model, config.model.quantization
    refuse(dtype == torch.float16, "float16", "bfloat16")
    refuse(quantization and quantization.type == "int8", "int8 weights", "nf4")
    refuse(quantization and model.lora and model.lora.use_dora, "DoRA on quantized weights", "plain LoRA")
    refuse(config.optimizer.name not in ("adamw", "sgd"), f"the optimizer {config.optimizer.name}", "adamw")


def shard(
    network: nn.Module, layer_classes: Any, mesh: DeviceMesh, device: torch.device, gather_as: torch.dtype | None
) -> None:
    """Shard a model that was loaded on the CPU. Layers move to the device one by one, each as it is sharded.

    `gather_as` is for float32 weights under autocast, whose half-precision copies would otherwise stay whole.
    """
    policy = MixedPrecisionPolicy(gather_as, gather_as and torch.float32, cast_forward_inputs=False)
    for module in network.modules():
        if isinstance(module, Linear4bit):
            module.weight = nn.Parameter(module.weight.data, requires_grad=False)
            module.quant_state.to(device)
    for layer in [module for module in network.modules() if type(module).__name__ in (layer_classes or ())][::-1]:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, mp_policy=policy, reshard_after_forward=True)


def recover(network: nn.Module) -> None:
    """Make a sharded model usable again after a pass that raised."""
    if isinstance(network, FSDPModule):
        reset_sharded(network)


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All of it. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sliced_like(tensor: Tensor, model: Tensor) -> Tensor:
    """A whole tensor, sharded as `model` is. Every rank has it already, so nothing is sent."""
    if not isinstance(model, DTensor) or tensor.shape != model.shape:
        return tensor
    return distribute_tensor(tensor, model.device_mesh, model.placements, src_data_rank=None)
