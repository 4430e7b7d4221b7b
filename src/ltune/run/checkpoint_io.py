"""Checkpoint files: written atomically, and read without running any code in them."""

import pickle
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ltune.atomic import replacing
from ltune.errors import UserError, require
from ltune.model.weights import FORMAT_VERSION


def read_checkpoint(path: Path, lazily: bool = True) -> dict[str, Any]:
    """`lazily` maps the tensors instead of reading them."""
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
        isinstance(checkpoint, dict) and "run" in checkpoint.get("ltune", {}),
        f"{path} is not a checkpoint of an ltune run. To start from an adapter, use model.adapter.",
    )
    version = checkpoint["ltune"]["format_version"]
    require(
        version <= FORMAT_VERSION,
        f"{path} has format version {version}, and this ltune reads up to {FORMAT_VERSION}. Upgrade ltune.",
    )
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the temp folder, so a kill can leave half a file, and it ignores some failures."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch reports a failed write as its own, after the system's error
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path), lazily=False)
