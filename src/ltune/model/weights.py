"""Trainable weights as a state dict. Frozen weights are never saved, and loading is strict about the rest."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ltune.errors import require
from ltune.model.network import Network
from ltune.model.sharding import sliced_like, whole

FORMAT_VERSION = 1
"""The version of the checkpoint format."""


def gather_weights(network: Network, keep: bool = True) -> dict[str, Tensor]:
    """Whole and on the host. Every rank must call this; those that pass `keep=False` get nothing."""
    gathered = ((name, whole(parameter.detach())) for name, parameter in network.trainable().items())
    return {name: tensor.cpu() for name, tensor in gathered if keep}


def restore_weights(network: Network, weights: Mapping[str, Tensor]) -> None:
    trainable = network.trainable()
    shapes, saved = ({name: tensor.shape for name, tensor in group.items()} for group in (trainable, weights))
    differing = sorted({name for name, _ in shapes.items() ^ saved.items()})
    require(
        not differing,
        f"The saved weights do not fit this model: {len(differing)} differ, such as {differing and differing[0]}. "
        "Use the model, tokenizer and LoRA settings that wrote them.",
    )
    with torch.no_grad():
        for name, parameter in trainable.items():
            parameter.copy_(sliced_like(weights[name], parameter))
