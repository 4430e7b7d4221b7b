"""Ranks add up their gradients, which is right only if all train the same model on the same data in the same way."""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import xxhash
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ltune.config import Config
from ltune.datamodule import DataModule
from ltune.errors import UserError
from ltune.hub import identify, identify_adapter, identify_base
from ltune.training.module import Module
from ltune.version import __version__

_MUST_MATCH = (
    *("model.", "objective", "optimizer.", "checkpoint.", "trainer.", "module", "datamodule", "seed_everything"),
    *("data.global_batch_size", "data.shuffle", "data.seed", "data.packing", "data.cutoff_len", "data.streaming"),
    *("data.val_score", "export.weights"),
)
"""The settings that decide an update, or when ranks must meet. The others show in the tokens, or do no harm."""
_PER_NODE = (
    *("model.name_or_path", "model.revision", "model.config_name_or_path", "model.cache_dir"),
    *("model.adapter.name_or_path", "model.adapter.revision"),
    *("trainer.devices", "trainer.default_root_dir", "trainer.logger", "trainer.enable_progress_bar"),
)
"""These may differ. What the paths lead to is compared instead."""
_MODEL_FILES = ("config.json", "adapter_config.json", "*.safetensors", "*model*.bin", "*.py")
_LIBRARIES = ("ltune", "lightning", "torch", "builtins", "abc", "typing")
_SAME_FILES = "Give every node the same files."
_REMEDIES = {
    "the checkpoint": "Put output_dir where every node sees it, or copy it from the first node to the others.",
    "the base model": "Give every node the same copy of model.name_or_path, or pin model.revision.",
    "model.adapter": "Give every node the same copy of it, or pin model.adapter.revision.",
    "model.config_name_or_path": _SAME_FILES,
    "the training data": _SAME_FILES,
    "the validation data": _SAME_FILES,
    "the tokens of the model": "Give every node the same tokenizer and template.",
    "your own code": _SAME_FILES,
    "the dtype": "Set model.dtype to one that all devices have.",
    "the version of ltune": "Install the same one on every node.",
}


def _digest(paths: Iterable[Path]) -> str:
    """Of every byte. The samples that tell two models apart would miss a copy that differs in one tensor."""
    digest = xxhash.xxh3_64()
    for path in paths:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def _contents(name: str, commit: Callable[[], str | None]) -> str | None:
    """A model on the Hub is known by its commit."""
    path = Path(name)
    if path.is_dir():
        return _digest(sorted({file for pattern in _MODEL_FILES for file in path.glob(pattern)}))
    return _digest([path]) if path.is_file() else commit()


def _files(config: Config, checkpoint: Path | None) -> dict[str, object]:
    model, other = config.model, config.model.config_name_or_path
    return {
        "the checkpoint": checkpoint and _digest([checkpoint]),
        "the base model": _contents(model.name_or_path, lambda: identify_base(config)),
        "model.adapter": model.adapter and _contents(model.adapter.name_or_path, lambda: identify_adapter(config)),
        "model.config_name_or_path": other and identify(other, model.revision, model.cache_dir),
    }


def _own_code(*parts: object) -> str:
    kinds = [kind for part in parts for kind in type(part).__mro__]
    modules = [inspect.getmodule(kind) for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES]
    return _digest(Path(file) for module in modules if (file := getattr(module, "__file__", None)))


class Agreement(Callback):
    """It must come first, so that it runs before any rank loads weights or a checkpoint."""

    def __init__(self, data: DataModule, checkpoint: Path | None, settings: dict[str, Any], dtype: torch.dtype) -> None:
        """`settings` are the run's, by their dotted keys."""
        self._data, self._checkpoint, self._settings, self._dtype = data, checkpoint, settings, dtype

    def _facts(self, trainer: Trainer, module: Module) -> dict[str, Any]:
        data = self._data
        callbacks = [callback for callback in trainer.callbacks if not isinstance(callback, ProgressBar)]  # type: ignore[attr-defined]
        facts: dict[str, Any] = {"the version of ltune": __version__}
        if trainer.num_nodes > 1 and trainer.local_rank == 0:  # the ranks of one node see the same files
            facts |= _files(module.config, self._checkpoint)
        for key, value in self._settings.items():
            if key.startswith(_MUST_MATCH) and not key.startswith(_PER_NODE):
                facts[key] = value
        return facts | {
            "the training data": data.fingerprint,
            "the validation data": data.val_fingerprint,
            "the tokens of the model": data.vocabulary,
            "the dtype": str(self._dtype),
            "your own code": _own_code(module, data, module.terms.objective, *callbacks),
            "trainer.callbacks": [type(callback).__name__ for callback in callbacks],
        }

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if trainer.world_size == 1:
            return
        everyone: list[Any] = [None] * trainer.world_size
        torch.distributed.all_gather_object(everyone, self._facts(trainer, pl_module))
        for rank, theirs in enumerate(everyone):
            if fault := _difference(everyone[0], theirs):
                raise UserError(f"Rank {rank}, on node {rank // trainer.num_devices}, differs from rank 0 in {fault}")


def _difference(first: dict[str, Any], other: dict[str, Any]) -> str | None:
    for key in other | first:
        ours, theirs = first.get(key), other.get(key)
        if key in _REMEDIES:
            if key in other and ours != theirs:
                missing = ", which only one of them has" if None in (ours, theirs) else ""
                return f"{key}{missing}. {_REMEDIES[key]}"
        elif ours != theirs:
            return f"{key}: {theirs} against {ours}. Give every node the same config and flags."
    return None
