"""What a checkpoint file holds, checked and in today's format, whichever reader opens it."""

import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from ltune.errors import UserError, require
from ltune.run import migrations
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.tensors import read_torch_file

FORMAT_VERSION = 2
_DAMAGE = (RuntimeError, EOFError, OSError, ValueError, TypeError, KeyError, BadZipFile, struct.error)


def open_checkpoint(path: Path, read: Callable[[Path], Any] = read_torch_file, needs: str = "run") -> dict[str, Any]:
    """`needs` is a fact that it must have. Only those that `fit` wrote know their run."""
    require(path.is_file(), f"There is no checkpoint file {path}.")
    try:
        checkpoint = read(path)
    except pickle.UnpicklingError:
        checkpoint = None
    except _DAMAGE:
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
    migrations.checkpoint(checkpoint, RunFolder.of_checkpoint(path).record)
    return checkpoint


@dataclass(frozen=True)
class Resumed:
    """What a checkpoint says of its run. The file itself is let go, or it would stay on the disk after it is pruned."""

    path: Path
    run: dict[str, Any]
    epoch: int
    step: int
    dtype: str | None

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of_checkpoint(self.path)

    def record(self) -> RunRecord | None:
        """The run's own, unless the checkpoint has been taken out of its folder."""
        record = self.folder.read_record() if self.folder.record.exists() else None
        return record if record and record.id == self.run["id"] else None
