"""FSDP2: each rank keeps a slice of every weight, the packed 4-bit ones included, and gathers one layer at a time."""

import gc
import math

import torch
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from ltune.compat import sharding_integers
from ltune.config import Config
from ltune.errors import require
from ltune.model import host_memory
from ltune.model.hardware import HOST
from ltune.model.loading.prequantized import effective_quantization
from ltune.model.loading.quantized import Linear4bit
from ltune.model.loading.towers import tower_parameters
from ltune.model.network import Network
from ltune.model.optimizers import is_elementwise
from ltune.types import Vocabulary

_HOST_FRACTION = 0.7
"""Of the free host memory, what the ranks' copies of the model may take. Loading needs some beside them."""


def check_shardable(config: Config, dtype: torch.dtype) -> None:
    def refuse(condition: object, what: str, instead: str) -> None:
        require(
            not condition,
            f"trainer.strategy: fsdp cannot run {what}. Use {instead}, or trainer.strategy: ddp.",
            "trainer.strategy",
        )

    model, quantization = config.model, effective_quantization(config.model)
    refuse(dtype == torch.float16, "float16", "bfloat16")
    refuse(quantization and quantization.type == "int8", "int8 weights", "nf4")
    refuse(quantization and model.lora and model.lora.use_dora, "DoRA on quantized weights", "plain LoRA")
    refuse(not is_elementwise(config.optimizer), f"the optimizer {config.optimizer.name}", "adamw")


def loading_turns(model_bytes: int, ranks_on_node: int, free_host_bytes: int) -> int:
    """In how many turns a node's ranks must load, for their copies to fit in its memory."""
    return math.ceil(ranks_on_node / max(int(_HOST_FRACTION * free_host_bytes) // model_bytes, 1))


def load_sharded(
    config: Config, vocabulary: Vocabulary, dtype: torch.dtype, model_bytes: int, strategy: ModelParallelStrategy
) -> Network:
    """A rank holds the whole model in host memory only from loading it to sharding it, which needs no other rank."""
    device = strategy.root_device
    needed = loading_turns(model_bytes, strategy.num_processes, host_memory.free())
    for turn in range(turns := int(strategy.reduce(torch.tensor(needed, device=device), reduce_op="max"))):
        if turn == strategy.local_rank % turns:
            network = Network.load(config, vocabulary, HOST, dtype, quantize_on=device)
            with host_memory.returning_large_blocks(), sharding_integers():
                _shard(network, config, strategy.device_mesh["data_parallel"], device)
                gc.collect()
        strategy.barrier()
    return network


def _shard(network: Network, config: Config, mesh: DeviceMesh, device: torch.device) -> None:
    """Layers move to the device one by one, each as it is sharded. What is frozen of a tower stays whole."""
    # Under autocast, the half-precision copies of float32 weights would otherwise stay whole.
    gather_as = None if config.model.lora else network.dtype
    policy = MixedPrecisionPolicy(gather_as, gather_as and torch.float32, cast_forward_inputs=False)
    for module in network.modules():
        if isinstance(module, Linear4bit):
            module.weight = nn.Parameter(module.weight.data, requires_grad=False)
            module.quant_state.to(device)
    model = network.language_model
    towers = {parameter for parameter in tower_parameters(model, config.model) if not parameter.requires_grad}
    layer_classes = model._no_split_modules or ()
    for layer in [module for module in network.decoder.modules() if type(module).__name__ in layer_classes][::-1]:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    fully_shard(network, mesh=mesh, mp_policy=policy, reshard_after_forward=True, ignored_params=towers)


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def full_tensor(tensor: Tensor) -> Tensor:
    """All of it. If it is sharded, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(tensor: Tensor, like: Tensor) -> Tensor:
    """A whole tensor, sharded as `like` is. Every rank has it already, so nothing is sent."""
    if not isinstance(like, DTensor) or tensor.shape != like.shape:
        return tensor
    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
