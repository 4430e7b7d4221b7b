"""How much memory a run will take, from the model's shapes, and the micro-batch that fits."""

from bisect import bisect_right
from collections import Counter
from typing import NamedTuple

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from ltune.compat import VARLEN_OPTIONS
from ltune.config import Config
from ltune.model.batches import Budget
from ltune.model.gradient_checkpointing import TILE, Checkpointing
from ltune.model.hardware import Hardware
from ltune.model.hybrids.memory import recurrence_bytes
from ltune.model.kernels.fused_lora import is_fusable_mlp
from ltune.model.loading.experts import expert_stacks
from ltune.model.loading.prequantized import effective_quantization
from ltune.model.loading.quantizer import quantized_weights
from ltune.model.network import Network, SpeedUps
from ltune.model.optimizers import state_bytes
from ltune.model.planning.dimensions import Dimensions
from ltune.model.vision.memory import image_bytes
from ltune.model.vision.store import RECENT_BYTES

_BACKWARD_FACTOR = 3
"""A layer in its backward pass holds this many times what it kept."""
_HEADROOM = 0.85
"""The fraction of free memory that a plan may count on. The rest is for fragmentation."""


class Footprint(NamedTuple):
    """One device's bytes, from the model's shapes alone."""

    weights: int
    optimizer: int
    """Gradients, optimizer state and the reference's weights."""
    workspace: int
    """What a pass needs whatever its size: a chunk of logits, and weights at their full size."""
    layers: int
    layer: int
    """This and the next three are for one token. What a layer keeps for the backward pass."""
    mlp: int
    """Its MLP's part of that."""
    layer_input: int
    logits: int
    """With whatever else it needs outside the layers, such as an image's features."""
    choices: list[Checkpointing]
    shared_cost: float = 0.0
    """See `Budget.shared_cost`."""

    def per_token(self, checkpointing: Checkpointing) -> int:
        recomputed, tiled, offloaded = checkpointing
        in_backward = _BACKWARD_FACTOR * (self.layer - self.mlp if tiled else self.layer) if recomputed else 0
        kept = (self.layers - recomputed + 1) * self.layer if recomputed < self.layers else 0
        return max(kept, in_backward) + (0 if offloaded else recomputed * self.layer_input) + self.logits

    def activations(self, tokens: int, checkpointing: Checkpointing) -> int:
        tile = _BACKWARD_FACTOR * self.mlp * min(tokens, TILE) if checkpointing.tiled else 0
        return self.workspace + tile + tokens * self.per_token(checkpointing)

    def most_tokens(self, free: int, checkpointing: Checkpointing) -> int:
        """In one pass. `free` is what is left beside the weights."""
        room = int(_HEADROOM * free) - self.optimizer
        return bisect_right(range(1, 2**31), room, key=lambda tokens: self.activations(tokens, checkpointing))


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
        copies = 2 if ".base_layer." in name else 0
        if quantization and quantization.packs_experts:
            copies += 1
        layers[name.rpartition(".")[0]] += copies * stack.numel()
    return max([0, *linear, *layers.values()])


def footprint(
    skeleton: Network,
    config: Config,
    speed_ups: SpeedUps,
    hardware: Hardware,
    ranks: int,
    sharded: bool,
    trains_token_rows: bool,
    uses_reference: bool = False,
    largest_image: int = 0,
) -> Footprint:
    """`trains_token_rows` comes from the caller, since only real weights show which markers are untrained.

    `largest_image` is in tokens.
    """
    shards = ranks if sharded else 1
    model, size = skeleton.language_model, skeleton.dtype.itemsize
    shape, head = Dimensions.of(model.config), model.get_output_embeddings()
    trained = sum(p.numel() for p in skeleton.trainable().values())
    # PEFT writes trained rows into a copy of the whole head, and that copy gets a whole gradient.
    head_copies = 2 * head.weight.numel() if trains_token_rows else 0

    copies = 8 if ranks > 1 and not sharded else 4  # bytes of gradients, of which DDP keeps a second copy
    if uses_reference and (config.model.lora or not hardware.has_own_memory):  # or else its weights are on the host
        copies += 4
    layer, mlp = _layer_bytes(skeleton, config, speed_ups, hardware)
    logits = 0 if "fused_loss" in speed_ups else 3 * 4 * head.weight.shape[0]
    casts = size * trained if size < 4 and shards == 1 else 0  # autocast's copies of float32 weights
    chunks = 4 * 4 * hardware.chunk_logits if "fused_loss" in speed_ups else 0
    slack = hardware.memory_slack
    tower, per_token = image_bytes(skeleton, largest_image)
    recent = RECENT_BYTES if largest_image and not hardware.has_own_memory else 0
    return Footprint(
        weights=weight_bytes(skeleton, config) // shards,
        optimizer=int(trained * (copies + state_bytes(config.optimizer))) // shards,
        workspace=casts + chunks + size * (_dense_copies(skeleton, config) + head_copies) + int(slack * tower) + recent,
        layers=len(skeleton.layers) or shape.layers,
        layer=int(slack * layer),
        mlp=int(slack * mlp),
        layer_input=int(slack * size * shape.hidden),
        logits=logits + per_token,
        choices=skeleton.checkpointing_choices(config, hardware),
        shared_cost=0.0 if hardware.has_block_attention else 2 * size * shape.key_width / layer,
    )


def _layer_bytes(skeleton: Network, config: Config, speed_ups: SpeedUps, hardware: Hardware) -> tuple[int, int]:
    """What one decoder layer keeps of a token for the backward pass, and its MLP's part of that."""
    size, lora = skeleton.dtype.itemsize, config.model.lora
    _, hidden, query_width, key_width, inner, routed = Dimensions.of(skeleton.language_model.config)
    has_fused_mlp = "fused_layer" in speed_ups and not routed
    recomputes = has_fused_mlp or ("fused_lora" in speed_ups and lora and any(map(is_fusable_mlp, skeleton.modules())))

    norms = 2 * hidden * (4 + size * (1 if lora else 2))  # the input in float32, and the output
    attention = size * 2 * (query_width + key_width)
    # transformers copies keys and values for each query head, and so must a variable-length call before torch 2.12.
    if "flatten" not in speed_ups or ("varlen" in speed_ups and "enable_gqa" not in VARLEN_OPTIONS):
        attention += size * 2 * (query_width - key_width)
    elif "varlen" not in speed_ups and not hardware.has_block_attention:  # each segment's output, and all as one row
        attention += size * query_width
    if any(name.endswith("q_norm") for name, _ in skeleton.named_modules()):
        attention += (size if "fused_layer" in speed_ups else 4) * (query_width + key_width)
    text = skeleton.language_model.config.get_text_config()
    attention = max(attention, recurrence_bytes(text, skeleton.dtype, "fused_layer" in speed_ups, not lora))
    if "fused_layer" in speed_ups and lora:
        norms = size * (2 * hidden + 7 * lora.r)  # their inputs, and the adapters' projections
    masks = (6 * hidden + inner) * 2 * size if lora and lora.dropout and "fused_lora" not in speed_ups else 0
    in_steps = any(isinstance(module, NewGELUActivation) for module in skeleton.modules())  # each keeps its input
    mlp = size * inner * (2 if recomputes else 6 if in_steps else 4) + size * routed
    return norms + attention + mlp + masks, mlp


def fit_memory(
    config: Config, needs: Footprint, free: int, longest: int, hardware: Hardware
) -> tuple[Budget, Checkpointing]:
    """The micro-batch budget, and the fastest checkpointing with which the longest row fits."""
    requested = config.data.micro_batch_tokens
    largest = longest if requested == "auto" else max(requested, longest)
    fitting = (choice for choice in needs.choices if needs.most_tokens(free, choice) >= largest)
    checkpointing = next(fitting, needs.choices[-1])
    if requested != "auto":
        return Budget(requested, requested, config.data.micro_batch_size), checkpointing
    tokens = max(needs.most_tokens(free, checkpointing), 1)
    tokens = 1 << tokens.bit_length() - 1  # a power of two, so that a little more free memory changes nothing
    preferred = max(hardware.micro_batch_tokens, longest)  # that row sets the peak in any case
    return Budget(tokens, preferred, config.data.micro_batch_size, needs.shared_cost), checkpointing
