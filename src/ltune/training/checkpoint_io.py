"""Checkpoint files: written atomically, and read without running any code in them."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ltune.atomic import replacing
from ltune.run.checkpoints import open_checkpoint


def read_checkpoint(path: Path, lazily: bool = True, needs: str = "run") -> dict[str, Any]:
    """With torch's tensors. `lazily` maps them instead of reading them."""
    return open_checkpoint(path, partial(torch.load, map_location="cpu", weights_only=True, mmap=lazily), needs)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the temp folder, so a kill can leave half a file, and it ignores some failures."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as unfinished, unfinished.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch reports a failed write as its own, after the system's error
                raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return read_checkpoint(Path(path), lazily=False)
