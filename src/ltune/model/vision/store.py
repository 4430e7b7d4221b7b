"""What a frozen tower has made of each image, so that it sees none twice."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from torch import Tensor

from ltune.memo import Memo

log = logging.getLogger(__name__)

RECENT_BYTES = 2**27
"""The last images stay in memory, for the next micro-batch, chunk or request."""


class FeatureStore:
    """All models share one file, so that its limit is the limit of them all."""

    def __init__(self, folder: Path, gib: float) -> None:
        self._memo, self._gib = Memo(folder / "image-features.sqlite", "features", "the features of images"), gib
        self._recent, self._recent_bytes, self._is_full = OrderedDict[bytes, bytes](), 0, False

    def get(self, key: bytes, compute: Callable[[], dict[str, Tensor]], on_disk: bool) -> dict[str, Tensor]:
        """On the host, and the same whether they were stored or not."""
        on_disk = on_disk and bool(self._gib)
        if key in self._recent:
            self._recent.move_to_end(key)
            return safetensors.torch.load(self._recent[key])
        (stored,) = self._memo.recall([key]) if on_disk else [None]
        if stored is None:
            stored = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in compute().items()})
            if on_disk:
                self._write(key, stored)
        self._recent[key], self._recent_bytes = stored, self._recent_bytes + len(stored)
        while self._recent_bytes > RECENT_BYTES:
            self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        return safetensors.torch.load(stored)

    def _write(self, key: bytes, stored: bytes) -> None:
        if self._memo.path.stat().st_size + len(stored) <= self._gib * 2**30:
            self._memo.remember({key: stored})
        elif not self._is_full:
            self._is_full = True
            log.info(
                f"The stored features have reached data.image_store_gib, which is {self._gib:g}, so the tower sees the "
                f"other images again in each epoch. Raise it, or delete {self._memo.path} to make room."
            )
