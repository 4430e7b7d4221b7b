"""Memory for time, in steps: recompute some layers, then all, then MLPs in tiles, then keep inputs on the host."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from ltune.errors import require
from ltune.types import Forward

TILE = 2048
"""Tokens. Enough for a GPU's full speed."""


class Checkpointing(NamedTuple):
    layers: int = 0
    """The first so many keep only their input. The backward pass reaches them last, when the others have made room."""
    tiled: bool = False
    offloaded: bool = False

    def __str__(self) -> str:
        parts = {
            f"gradient checkpointing of {self.layers} {'layers' if self.layers > 1 else 'layer'}": self.layers,
            "MLPs in tiles": self.tiled,
            "layer inputs on the host": self.offloaded,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


def choices(switch: bool | Literal["auto"], layers: int, can_tile: bool, can_offload: bool) -> list[Checkpointing]:
    """What `model.gradient_checkpointing` allows. Each is slower than the one before it, and needs less memory."""
    require(
        layers or switch is not True,
        "model.gradient_checkpointing: this model does not say which of its modules are layers. Set it to auto.",
        "model.gradient_checkpointing",
    )
    if not (switch and layers):
        return [Checkpointing()]
    steps = [Checkpointing(count) for count in range(0 if switch == "auto" else layers, layers + 1)]
    if can_tile:
        steps.append(Checkpointing(layers, tiled=True))
    if can_offload:
        steps.append(Checkpointing(layers, can_tile, offloaded=True))
    return steps


def decoder_layers(model: PreTrainedModel, decoder: nn.Module) -> list[nn.Module]:
    """The outermost modules that transformers marks as layers."""
    found: list[nn.Module] = []
    for module in decoder.children():
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in (model._no_split_modules or ()):
            found.append(module)
        else:
            found += decoder_layers(model, module)
    return found


def _on_the_host() -> saved_tensors_hooks:
    """Both copies are queued on the device's stream, and neither is waited for. torch's `save_on_cpu` would wait."""
    return saved_tensors_hooks(
        lambda tensor: (tensor.device, tensor.to("cpu", non_blocking=True)),
        lambda saved: saved[1].to(saved[0], non_blocking=True),
    )


def recomputed(forward: Forward, offloaded: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with _on_the_host() if offloaded else nullcontext():
        # The re-entrant kind would hide the adapters' gradients from DDP.
        # On a GPU, the second call is on another thread, which would not know the flat row.
        return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)


def in_tiles(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """For a function that treats each token on its own. The inputs are [..., tokens, width]."""
    if inputs[0].shape[-2] <= TILE:
        return function(*inputs)
    tiles = zip(*(tensor.split(TILE, -2) for tensor in inputs), strict=True)
    return torch.cat([recomputed(function, False, *tile) for tile in tiles], -2)
