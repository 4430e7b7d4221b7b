"""Where a pass has its images, and how their features get into the decoder.

The model is given no pixels. A hook on its decoder puts the features in the place of embeddings, which works alike for
a flat row and a padded batch, and for a part of a sequence.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ltune.errors import require
from ltune.images.families import Family
from ltune.model.device import to_device
from ltune.model.vision.tower import Tower
from ltune.types import Image, image_places

Indices = NDArray[np.int64]


class Part(NamedTuple):
    """One sequence in a pass."""

    ids: NDArray[np.integer]
    """From its start, through the last token that the pass has."""
    images: tuple[Image, ...]
    slots: Indices
    """Where the pass has its last tokens, counted through all rows."""


def _positions(length: int, found: list[tuple[Image, Indices]]) -> Indices:
    """[3, tokens], under M-RoPE. An image at p has its cell (i, j) at (p, p + i, p + j), and takes its longer side."""
    positions = np.tile(np.arange(length), (3, 1))
    for image, places in found:
        assert image.grid
        cells = np.arange(len(places))
        positions[:, places] = positions[0, places[0]] + np.stack([0 * cells, *divmod(cells, image.grid[1])])
        positions[:, places[-1] + 1 :] -= image.tokens - max(image.grid)
    return positions


def tokens_ahead(ids: NDArray[np.integer]) -> Indices:
    """For each token of an image, how many more of it follow without a marker between. 0 for text."""
    numbers, texts = np.arange(len(ids)), np.append(np.flatnonzero(ids >= 0), len(ids))
    return np.maximum(texts[np.searchsorted(texts, numbers)] - numbers - 1, 0)


class Scene:
    def __init__(self, parts: list[Part], shape: tuple[int, ...], family: Family) -> None:
        """`shape` is that of the pass's ids."""
        size, self._shape, self._family = math.prod(shape), shape, family
        self._starts: dict[Image, int] = {}
        """Of each image's features, among those of all."""
        rows, positions, ahead = np.full(size, -1), np.zeros((3, size), np.int64), np.zeros(size, np.int64)
        for ids, images, slots in parts:
            found, first, total = image_places(ids, images), len(ids) - len(slots), sum(i.tokens for i in images)
            require((ids < 0).sum() <= total, "A sequence has an image's ids without the image. Keep its `images`.")
            for image, places in found:
                if places[-1] >= first:
                    start = self._starts.setdefault(image, sum(other.tokens for other in self._starts))
                    rows[slots[places[places >= first] - first]] = start + np.flatnonzero(places >= first)
            if family.has_mrope:
                positions[:, slots] = _positions(len(ids), found)[:, first:]
            if family.is_two_way:
                ahead[slots] = tokens_ahead(ids)[first:]
        self._rows, self._parts = rows, parts
        self._positions = positions.reshape(3, *shape) if family.has_mrope else None
        self.ahead = ahead if ahead.any() else None
        """For each slot, how many later tokens it attends to."""

    @property
    def _is_image(self) -> NDArray[np.bool_]:
        return (self._rows >= 0).reshape(self._shape)

    @property
    def token_types(self) -> dict[str, Indices]:
        """From these, transformers makes the mask of a padded batch."""
        return {} if self.ahead is None else {"token_type_ids": self._is_image.astype(np.int64)}

    def take_positions_from(self, model: PreTrainedModel, mask: Indices) -> None:
        """For a padded batch of whole sequences: the plain path, against which the others are checked."""
        if self._family.has_mrope:
            merge, kinds = model.config.vision_config.spatial_merge_size, torch.tensor(self._is_image).long()
            grids = [image.grid or () for part in self._parts for image, _ in image_places(part.ids, part.images)]
            sizes = torch.tensor([[1, *(side * merge for side in grid)] for grid in grids])
            arguments = {"mm_token_type_ids": kinds, "image_grid_thw": sizes, "attention_mask": torch.tensor(mask)}
            self._positions = model.base_model.get_rope_index(kinds, **arguments)[0].numpy()

    @contextmanager
    def shown_to(self, decoder: PreTrainedModel, tower: Tower, device: torch.device) -> Iterator[None]:
        changes: dict[str, Any] = {"input_ids": None}
        if self._positions is not None:
            changes["position_ids"] = to_device(self._positions, device)
        slots, features = np.flatnonzero(self._rows >= 0), None
        if self._starts:
            whole = torch.cat([tower.features(image, device) for image in self._starts])
            features, *deeper = whole.index_select(0, to_device(self._rows[slots], device)).unbind(1)
            if deeper:  # Qwen3-VL adds these to the outputs of its first layers
                changes |= {"visual_pos_masks": to_device(self._is_image, device), "deepstack_visual_embeds": deeper}

        def show(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embedded: Tensor | None = kwargs.get("inputs_embeds")
            embedded = decoder.get_input_embeddings()(kwargs["input_ids"]) if embedded is None else embedded
            assert embedded is not None
            if features is not None:
                rows = embedded.flatten(0, 1).index_copy(0, to_device(slots, device), features.to(embedded.dtype))
                embedded = rows.view_as(embedded)
            return args, kwargs | changes | {"inputs_embeds": embedded}

        with decoder.register_forward_pre_hook(show, with_kwargs=True):
            yield
