"""A run's tuned weights at one moment. It takes no lock, so it neither holds up training nor writes to the folder."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path

from ltune.errors import UserError, require
from ltune.run.checkpoints import open_checkpoint
from ltune.run.folder import RunFolder
from ltune.run.tensors import StoredTensor, digest, export_digest, read_safetensors

Tensors = dict[str, StoredTensor]
_Version = dict[Path, tuple[int, int]]


def _version(paths: Iterable[Path]) -> _Version:
    """It changes when one of the files is written, replaced or removed."""
    found = {}
    try:
        for path in paths:
            if path.exists():
                status = path.stat()
                found[path] = status.st_mtime_ns, status.st_size
    except FileNotFoundError:
        return {}
    return found


def _version_of(export: Path) -> _Version:
    return _version(export.glob("*.safetensors"))


@lru_cache(maxsize=64)
def _digest_of(export: Path, _version: object) -> str:
    return export_digest(export)


@dataclass(frozen=True)
class Snapshot:
    step: int
    checkpoint: Path | None
    """Where the weights were, if not in `result`. Training may have pruned it since, so use `tensors`."""
    tensors: Tensors | None
    """Of that checkpoint, or of the exported adapter. A whole exported model is loaded by name, under `unchanged`."""
    result: Path
    _version: _Version

    @classmethod
    def take(cls, folder: RunFolder, result: Path, step: int | None = None) -> "Snapshot":
        """Of the checkpoint of `step`, or else of the export in `result`, or else of the best or last checkpoint."""

        def state() -> _Version:
            return _version([folder.record, folder.last]) | _version_of(result)

        while True:  # until a reading in which `fit` replaced nothing
            before = state()
            try:
                snapshot = cls(*_read(folder, result, step), result, _version_of(result))
            except (UserError, FileNotFoundError):
                if state() == before:
                    raise
                continue
            if state() == before:
                break
        if snapshot.tensors and result == folder.adapter:  # over NFS, a mapped file is lost when another host prunes it
            copies = {name: tensor._replace(data=tensor.data.copy()) for name, tensor in snapshot.tensors.items()}
            return replace(snapshot, tensors=copies)
        return snapshot

    @classmethod
    def of_export(cls, result: Path, step: int) -> "Snapshot":
        """Of weights that no record names yet."""
        return cls(step, None, None, result, _version_of(result))

    @classmethod
    def pending(cls, result: Path, step: int) -> "Snapshot":
        """Stands for weights that are still to be written."""
        return cls(step, None, {}, result, _version_of(result))

    @cached_property
    def digest(self) -> str:
        if self.tensors is not None:
            return digest(tensor.data for tensor in self.tensors.values())
        with self.unchanged():
            return _digest_of(self.result, frozenset(self._version.items()))

    @property
    def is_replaced(self) -> bool:
        """Whether weights have been exported to `result` since. Within a `turn`, the answer holds."""
        return _version_of(self.result) != self._version

    def check(self) -> None:
        require(
            not self.is_replaced,
            f"Another command has replaced the weights in {self.result} since this one began. Run it again.",
        )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Around reading `result` by its name."""
        try:
            yield
        except Exception:
            self.check()  # which is then the cause
            raise
        self.check()


def _read(folder: RunFolder, result: Path, step: int | None) -> tuple[int, Path | None, Tensors | None]:
    record, steps = folder.read_record(), folder.saved_steps()
    listed = ", ".join(map(str, steps)) or "none"
    if step is not None:
        require(
            step in steps,
            f"{folder.path} has no checkpoint of step {step}. It has: {listed}. checkpoint.keep decides how many stay.",
        )
        return step, folder.checkpoint(step), open_checkpoint(folder.checkpoint(step))["state_dict"]
    require(not record.breakdown, f"{folder.path} has broken down, and has no weights to use. {record.breakdown}")
    if record.exported_step is not None and result.is_dir():
        tensors = read_safetensors(result / "adapter_model.safetensors") if result == folder.adapter else None
        return record.exported_step, None, tensors
    path = folder.find_checkpoint()
    require(path, f"{folder.path} has neither exported weights nor a checkpoint. Run `ltune fit` first.")
    assert path
    saved = open_checkpoint(path)
    if (best := saved["ltune"]["best_step"]) in steps:
        path = folder.checkpoint(best)
        saved = open_checkpoint(path)
    return saved["global_step"], path, saved["state_dict"]
