"""How much memory a run will take, from the model's shapes, and the micro-batch that fits."""

from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ltune.config import Config
from ltune.model.batches import Budget
from ltune.model.dimensions import Dimensions
from ltune.model.loading.experts import expert_stacks
from ltune.model.loading.prequantized import effective_quantization
from ltune.model.loading.quantizer import quantized_weights
from ltune.model.network import Network, SpeedUps
from ltune.model.optim import state_bytes
from ltune.model.speed.cross_entropy import chunk_logits
from ltune.model.speed.fused_lora import is_gated_mlp

_HEAP_SLACK = 1.9
"""Resident bytes for each byte of activations on a CPU. glibc cannot reuse many of the holes between aligned blocks."""
_HEADROOM = 0.85
"""The share of free memory that a plan may count on. The rest is for fragmentation."""


def preferred_tokens(device: torch.device) -> int:
    """A larger micro-batch would take more memory and run no faster."""
    return 8192 if device.type == "cuda" else 768


class Footprint(NamedTuple):
    """One device's bytes, from the model's shapes alone."""

    weights: int
    optimizer: int
    """Gradients, optimizer state and the reference's weights."""
    workspace: int
    """What a pass needs whatever its size: a chunk of logits, and weights at their full size."""
    per_token: int
    per_token_checkpointed: int
    shared_cost: float = 0.0
    """See `Budget.shared_cost`."""

    def activations(self, tokens: int, checkpointing: bool) -> int:
        return self.workspace + tokens * (self.per_token_checkpointed if checkpointing else self.per_token)


def weight_bytes(skeleton: Network, config: Config) -> int:
    """The whole model, as it is loaded."""
    model, frozen_size = skeleton.language_model, 4 if config.model.dtype == "float32" else skeleton.dtype.itemsize
    total = sum(p.numel() * (4 if p.requires_grad else frozen_size) for p in model.parameters())
    if quantization := effective_quantization(config.model):
        bits = 8 if quantization.type == "int8" else 4.127 if quantization.double_quant else 4.5
        total -= int(sum(p.numel() for p in quantized_weights(model, config.model)) * (frozen_size - bits / 8))
    return total


def _dense_copies(skeleton: Network, config: Config) -> int:
    """The weights that a pass holds at full size for a moment: one linear layer's, or one layer's experts'."""
    linear = (m.weight.numel() for m in skeleton.decoder.modules() if isinstance(m, nn.Linear | Conv1D))
    quantization, layers = effective_quantization(config.model), Counter[str]()
    for name, stack in expert_stacks(skeleton).items():
        # With an adapter there are also the stack's sum with it, and that sum's gradient.
        copies = bool(quantization and quantization.packs_experts) + 2 * (".base_layer." in name)
        layers[name.rpartition(".")[0]] += copies * stack.numel()
    return max([0, *linear, *layers.values()])


def footprint(
    skeleton: Network,
    config: Config,
    speed_ups: SpeedUps,
    device: torch.device,
    ranks: int,
    sharded: bool,
    trains_token_rows: bool,
    uses_reference: bool = False,
) -> Footprint:
    """`trains_token_rows` is the caller's to say, since only real weights show which markers are untrained."""
    shards, buckets = (ranks, 0) if sharded else (1, 4 * (ranks > 1))  # DDP keeps a second copy of the gradients
    model, size = skeleton.language_model, skeleton.dtype.itemsize
    shape, head = Dimensions.of(model.config), model.get_output_embeddings()
    trained = sum(p.numel() for p in skeleton.trainable().values())
    # PEFT writes trained rows into a copy of the whole head, and that copy gets a whole gradient.
    head_copies = 2 * head.weight.numel() * trains_token_rows

    # The reference's copy of them stays on the host if all weights train.
    copies = 4 + buckets + 4 * bool(uses_reference and (config.model.lora or device.type == "cpu"))
    layer = _layer_bytes(skeleton, config, speed_ups)
    logits = 0 if "fused_loss" in speed_ups else 3 * 4 * head.weight.shape[0]
    casts = size * trained if size < 4 and shards == 1 else 0  # autocast's copies of float32 weights
    chunks = 4 * 4 * chunk_logits(device) if "fused_loss" in speed_ups else 0
    slack = _HEAP_SLACK if device.type == "cpu" else 1
    return Footprint(
        weights=weight_bytes(skeleton, config) // shards,
        optimizer=int(trained * (copies + state_bytes(config.optimizer))) // shards,
        workspace=casts + chunks + size * (_dense_copies(skeleton, config) + head_copies),
        per_token=int(slack * (shape.layers + 1) * layer) + logits,
        per_token_checkpointed=int(slack * (shape.layers * size * shape.hidden + 3 * layer)) + logits,
        shared_cost=0.0 if device.type == "cpu" else 2 * size * shape.hidden / layer,
    )


def _layer_bytes(skeleton: Network, config: Config, speed_ups: SpeedUps) -> int:
    """What one decoder layer keeps of a token for the backward pass."""
    size, lora = skeleton.dtype.itemsize, config.model.lora
    _, hidden, query_width, key_width, inner = Dimensions.of(skeleton.language_model.config)
    recomputes = "fused_lora" in speed_ups and lora and any(map(is_gated_mlp, skeleton.modules()))

    norms = 2 * hidden * (4 + size * (1 if lora else 2))  # the input in float32, and the output
    attention = size * 2 * (query_width + key_width)
    masks = (6 * hidden + inner) * (1 if "fused_lora" in speed_ups else 2 * size) if lora and lora.dropout else 0
    in_steps = any(isinstance(module, NewGELUActivation) for module in skeleton.modules())  # each keeps its input
    return norms + attention + size * inner * (2 if recomputes else 6 if in_steps else 4) + masks


def fit_memory(config: Config, needs: Footprint, free: int, longest: int, device: torch.device) -> tuple[Budget, bool]:
    """The micro-batch budget, and whether to checkpoint. `free` is what is left beside the weights."""
    room = int(_HEADROOM * free) - needs.optimizer
    asked, checkpointing = config.data.micro_batch_tokens, config.model.gradient_checkpointing
    if checkpointing == "auto":
        checkpointing = needs.activations(longest if asked == "auto" else max(asked, longest), False) > room
    if asked != "auto":
        return Budget(asked, asked, config.data.micro_batch_size), checkpointing
    per_token = needs.per_token_checkpointed if checkpointing else needs.per_token
    tokens = max((room - needs.workspace) // per_token, 1)
    tokens = 1 << tokens.bit_length() - 1  # a power of two, so that a little more free memory changes nothing
    return Budget(tokens, preferred_tokens(device), config.data.micro_batch_size, needs.shared_cost), checkpointing
