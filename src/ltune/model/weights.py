"""Trainable weights as a state dict. Frozen weights are never saved, and loading is strict about the others."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ltune.errors import require
from ltune.model.loading.sharding import full_tensor, sharded_like
from ltune.model.network import Network
from ltune.run.tensors import StoredTensor, digest


def digest_of(tensors: Iterable[Tensor]) -> str:
    """The same as of a file that holds them."""
    return digest(tensor.contiguous().view(-1).view(torch.uint8).numpy() for tensor in tensors)


def as_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(t.data).view(getattr(torch, t.dtype)).view(t.shape) for name, t in stored.items()}


def gather_weights(network: Network, keep: bool = True) -> dict[str, Tensor]:
    """Whole and on the host. Every rank must call this; those that pass `keep=False` get nothing."""
    gathered = ((name, full_tensor(parameter.detach())) for name, parameter in network.trainable().items())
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
            parameter.copy_(sharded_like(weights[name], parameter))
