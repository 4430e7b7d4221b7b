"""Trainable weights as a state dict. Frozen weights are never saved, and loading is strict about the rest."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ltune.errors import UserError, require
from ltune.model.loading.sharding import sliced_like, whole
from ltune.model.network import Network

FORMAT_VERSION = 1
"""The version of the checkpoint format."""


def open_checkpoint(path: Path, lazily: bool = True, needs: str = "plan") -> dict[str, Any]:
    """It runs no code that the file may hold. `needs` is a fact that it must have."""
    require(path.is_file(), f"There is no checkpoint file {path}.")
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True, mmap=lazily)
    except pickle.UnpicklingError:
        checkpoint = None
    except (RuntimeError, EOFError, OSError, ValueError):
        raise UserError(
            f"{path} is cut short, damaged or not a checkpoint. Use an earlier one from the same folder."
        ) from None
    require(
        isinstance(checkpoint, dict) and needs in checkpoint.get("ltune", {}),
        f"{path} is not a checkpoint of an ltune run. To start from an adapter, use model.adapter.",
    )
    version = checkpoint["ltune"]["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this ltune reads up to {FORMAT_VERSION}. Upgrade ltune.",
    )
    return checkpoint


def digest_of(tensors: Iterable[Tensor]) -> str:
    """Of their values alone, since a checkpoint and an export name and order them differently."""
    parts = {xxhash.xxh3_64_digest(tensor.contiguous().view(-1).view(torch.uint8).numpy().data) for tensor in tensors}
    return xxhash.xxh3_64_hexdigest(b"".join(sorted(parts)))


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError):
        raise UserError(
            f"{path} is missing, cut short or damaged. Copy it again, or delete its folder to use the last checkpoint."
        ) from None


def stored_tensors(folder: Path) -> Iterator[Tensor]:
    """Those of an adapter or a model."""
    paths = [*folder.glob("adapter_model.safetensors"), *folder.glob("model.safetensors"), *folder.glob("model-*-of-*")]
    for path in paths or [folder / "adapter_model.safetensors"]:
        yield from read_tensors(path).values()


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
