"""Saving a model whose weights come a part at a time, in the memory of one shard."""

import json
import sys
from collections.abc import Iterable
from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

_SHARD_BYTES = 10**9


def _size(state: dict[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in state.values())


def fits_one_shard(skeleton: PreTrainedModel) -> bool:
    return _size(skeleton.state_dict()) <= _SHARD_BYTES


def save_in_shards(skeleton: PreTrainedModel, parts: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """A part is never divided, since transformers may join its tensors as it gives them their published form."""
    shards: list[Path] = []
    state: dict[str, Tensor] = {}
    total = 0

    def save() -> None:
        skeleton.save_pretrained(folder, state_dict=dict(state), max_shard_size=sys.maxsize)
        shards.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"shard-{len(shards)}"))
        state.clear()

    for part in parts:
        if state and _size(state) + _size(part) > _SHARD_BYTES:
            save()
        state |= part
        total += _size(part)
    save()
    if len(shards) == 1:
        shards[0].rename(folder / SAFE_WEIGHTS_NAME)
        return
    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        path = shard.rename(folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors")
        with safe_open(path, "pt") as tensors:
            places |= dict.fromkeys(tensors.keys(), path.name)
    index = {"metadata": {"total_size": total}, "weight_map": places}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")
