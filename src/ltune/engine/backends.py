"""The two ways to run a pass: one flat row over the engine's cache, or padded batches over the model's own.

Each is given the reads that are due, the oldest first, and computes as many of them as its budgets allow. The oldest
always runs. Sequences go by any hashable key.
"""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.engine import attention
from ltune.engine.cache import Cache, Path
from ltune.engine.reads import MOST_ASKED, Read
from ltune.engine.states import SLOTS_PER_SEQUENCE, States
from ltune.model.device import to_device
from ltune.model.hybrids.row import Row, running_on
from ltune.model.kernels.forest import Segment
from ltune.model.network import Network
from ltune.model.planning.dimensions import Dimensions
from ltune.model.vision.scene import Part, Scene
from ltune.types import images_in

Reads = dict[Hashable, Read]
Logits = tuple[list[Hashable], Tensor]
"""The reads that a pass has finished, and [positions, vocabulary] for them."""

_HEADROOM = 16
"""Tokens that each running sequence can add before a newcomer has to give its place up again."""
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
"""What the versions of transformers and their models call it."""


def cached_bytes(network: Network) -> int:
    """For one token."""
    shape = Dimensions.of(network.language_model.config)
    return network.dtype.itemsize * 2 * shape.layers * shape.key_width


def _scene(network: Network, sequences: list[tuple[list[int], range]], shape: tuple[int, ...]) -> Scene | None:
    """Each sequence so far, with the slots of its last tokens in this pass."""
    images = [images_in(ids) for ids, _ in sequences] if network.tower else []
    if not any(images):
        return None
    parts = [Part(np.array(ids), own, np.array(slots)) for (ids, slots), own in zip(sequences, images, strict=True)]
    return network.scene(parts, shape)


def _after_image(ids: list[int], end: int) -> int:
    """A chunk ends only where an image does, since its tokens may attend both ways."""
    while 0 < end < len(ids) and ids[end - 1] < 0 and ids[end] < 0:
        end += 1
    return end


class _Model:
    def __init__(self, network: Network) -> None:
        self._model, self._device = network.language_model, network.device
        self.arguments = inspect.signature(self._model.forward).parameters

    def logits(self, inputs: dict[str, Any], columns: list[int] | range) -> tuple[Tensor, Any]:
        """[rows, columns, vocabulary], and the model's whole output."""
        kept = to_device(np.array(columns, np.int64), self._device)
        if "logits_to_keep" in self.arguments:
            output = self._model(**inputs | {"logits_to_keep": kept})
            return output.logits.float(), output
        output = self._model(**inputs)
        return output.logits[:, kept].float(), output


class Flat:
    """A sequence joins or leaves at any pass, and a long prompt is taken in chunks."""

    def __init__(self, network: Network, memory: int, shares_prefixes: bool) -> None:
        self._network, self._model, self._memory = network, _Model(network), memory
        self._shares_prefixes = shares_prefixes
        self.cache = Cache(cached_bytes(network))
        self.states = States() if network.has_states else None
        self._paths: dict[Hashable, Path] = {}

    def release(self, key: Hashable) -> None:
        if path := self._paths.pop(key, None):
            self.cache.truncate(path, 0)
        if self.states:
            self.states.release(key)

    @property
    def _held(self) -> int:
        """The tokens in use, and as many more as the sequences' states take the memory of."""
        states = SLOTS_PER_SEQUENCE * self.states.slot_bytes * len(self._paths) if self.states else 0
        return self.cache.tokens_in_use + states // self.cache.token_bytes

    def _admitted(self, reads: Reads, budget: int) -> list[Hashable]:
        """Those that go on, answers under way first. If they outgrow the budget, the youngest are read again later."""
        running = [key for key in reads if key in self._paths]
        for key in running:
            self.cache.seek(self._paths[key], reads[key].ids[: -reads[key].asked])
        missing = {key: len(reads[key].ids) - len(self._paths[key].ids) for key in running}
        while len(missing) > 1 and self._held + sum(missing.values()) >= budget:
            self.release(missing.popitem()[0])
        return sorted(missing, key=lambda key: missing[key] > 1)

    def _admits(self, key: Hashable, read: Read, budget: int) -> bool:
        path = self._paths[key] = Path()
        self.cache.seek(path, read.ids[: -read.asked])
        needed = self._held + len(read.ids) - len(path.ids) + _HEADROOM * len(self._paths)
        if len(self._paths) > 1 and needed >= budget:
            self.release(key)
        return key in self._paths

    def _stop(self, key: Hashable, read: Read) -> int | None:
        """Where the read's next chunk should end. Its path is moved to that chunk's start. None: it must wait."""
        if not self.states:
            return len(read.ids)
        path = self._paths[key]
        self.cache.seek(path, read.ids[: -read.asked])  # the chunks before it may have brought its prefix
        if span := self.states.span(key, read, len(path.ids)):
            self.cache.truncate(path, span[0])
        return span[1] if span else None

    def step(self, reads: Reads) -> Logits:
        cache, network, budget = self.cache, self._network, self._memory // self.cache.token_bytes
        running = self._admitted(reads, budget)
        room, taken, finished, columns = network.hardware.engine_tokens, [], [], list[int]()
        for key in running + [key for key in reads if key not in self._paths]:
            read = reads[key]
            if not room or len(columns) + read.asked > MOST_ASKED:
                break
            if key not in self._paths and not self._admits(key, read, budget):
                break
            if (stop := self._stop(key, read)) is None:
                continue
            start = len((path := self._paths[key]).ids)
            is_whole = stop - start <= room
            end = stop if is_whole else _after_image(read.ids, min(start + room, len(read.ids) - read.asked))
            if ids := read.ids[start:end]:
                taken.append((ids, cache.extend(path, ids), path))
                room -= len(ids)
                if self.states:
                    self.states.add(key, list(path.ids), start, is_shared=is_whole and stop < len(read.ids))
            if not is_whole:
                break
            if stop == len(read.ids):
                finished.append(key)
                end = network.hardware.engine_tokens - room
                columns += range(end - read.asked, end)
        cache.assign_slots(budget)
        chunks = [attention.Chunk(ids, is_new, cache.slots(path)) for ids, is_new, path in taken]
        return finished, self._pass(chunks, [path for *_, path in taken], columns)

    def _pass(self, chunks: list[attention.Chunk], paths: list[Path], columns: list[int]) -> Tensor:
        network = self._network
        ids = to_device(np.concatenate([chunk.ids for chunk in chunks]).clip(0)[None], network.device)
        stops = accumulate(len(chunk.ids) for chunk in chunks)
        segments = [
            Segment(stop - len(c.ids), stop, c.start, None, stop) for c, stop in zip(chunks, stops, strict=True)
        ]
        stored = self.states.begin_pass(network.device) if self.states else None
        scene = _scene(
            network, [(p.ids, range(s.start, s.stop)) for p, s in zip(paths, segments, strict=True)], ids.shape
        )
        ahead = scene.ahead if scene else None
        with (
            network.showing(scene),
            network.attending(attention.NAME),
            attention.extending(self.cache, chunks, network.hardware, self._shares_prefixes, ahead) as positions,
            running_on(Row(segments, positions, stored)),
        ):
            # With a mask given, transformers does not search the positions for packed sequences.
            inputs = {"input_ids": ids, "position_ids": positions[None], "attention_mask": torch.ones_like(ids)}
            logits, _ = self._model.logits(inputs | {"use_cache": False}, columns or [0])
        return logits[0, : len(columns)]


@dataclass(eq=False)
class _Batch:
    """Sequences that began together, padded on the left. One that has left keeps its row, with padding for tokens."""

    rows: dict[Hashable, int]
    ids: dict[Hashable, list[int]]
    mask: NDArray[np.int64]
    past: Any = None


class Padded:
    """A model's own cache takes no new row, and goes on only by one token. Any other read starts a new batch."""

    def __init__(self, network: Network, memory: int, is_batched: bool, is_cached: bool) -> None:
        self._network, self._model, self._is_batched = network, _Model(network), is_batched
        names = (name for name in _CACHE_NAMES if name in self._model.arguments)
        self._cache_name = next(names, None) if is_cached else None
        # A prompt is not taken in chunks, so its activations count too.
        activations = 16 * network.dtype.itemsize * Dimensions.of(network.language_model.config).hidden
        self._budget = memory // (cached_bytes(network) + activations)
        self._batches: list[_Batch] = []

    def release(self, key: Hashable) -> None:
        for batch in self._batches:
            batch.rows.pop(key, None)
        self._batches = [batch for batch in self._batches if batch.rows]

    def _goes_on(self, batch: _Batch, key: Hashable, read: Read) -> bool:
        """Not past the length at which the rotary frequencies change, nor past the model's positions."""
        is_next = read.asked == 1 and read.ids[:-1] == batch.ids[key]
        has_room = batch.mask.shape[1] < self._network.max_positions
        return is_next and has_room and len(read.ids) - 1 != self._network.max_batchable_length

    def _joining(self, waiting: Reads) -> Reads:
        """They fill half of the budget at most, since they will grow."""
        joining: Reads = {}
        held, width, asked = sum(batch.mask.size for batch in self._batches), 0, 0
        for key, read in waiting.items():
            width, asked, count = max(width, len(read.ids)), max(asked, read.asked), len(joining) + 1
            can_share = self._is_batched and width <= (self._network.max_batchable_length or width)
            if joining and (not can_share or count * asked > MOST_ASKED):
                break
            if (joining or held) and held + count * width > self._budget / 2:
                break
            joining[key] = read
        return joining

    def step(self, reads: Reads) -> Logits:
        for batch in self._batches:
            batch.rows = {key: row for key, row in batch.rows.items() if self._goes_on(batch, key, reads[key])}
        self._batches = [batch for batch in self._batches if batch.rows and batch.past is not None]
        masks = [batch.mask for batch in self._batches]
        if sum(map(len, masks)) > 1 and sum(mask.size for mask in masks) > self._budget:
            self._batches = []
        running = {key for batch in self._batches for key in batch.rows}
        if joining := self._joining({key: read for key, read in reads.items() if key not in running}):
            self._batches.append(
                _Batch({key: n for n, key in enumerate(joining)}, {}, np.empty((len(joining), 0), int))
            )
        logits = [part for batch in self._batches for part in self._pass(batch, reads)]
        return [key for batch in self._batches for key in batch.rows], torch.cat(logits)

    def _pass(self, batch: _Batch, reads: Reads) -> list[Tensor]:
        network, is_first = self._network, not batch.ids
        new = {key: reads[key].ids if is_first else reads[key].ids[-1:] for key in batch.rows}
        width, asked = max(map(len, new.values())), max(reads[key].asked for key in batch.rows)
        ids = np.full((len(batch.mask), width), network.vocabulary.pad_id)
        mask = np.zeros_like(ids)
        for key, row in batch.rows.items():
            ids[row, -len(new[key]) :], mask[row, -len(new[key]) :], batch.ids[key] = new[key], 1, reads[key].ids
        batch.mask = np.concatenate([batch.mask, mask], 1)
        ends = {key: (row + 1) * width for key, row in batch.rows.items()}
        scene = _scene(network, [(reads[k].ids, range(end - len(new[k]), end)) for k, end in ends.items()], ids.shape)
        arrays = {"input_ids": ids.clip(0), "attention_mask": batch.mask} | (scene.token_types if scene else {})
        if "position_ids" in self._model.arguments:
            arrays["position_ids"] = (batch.mask.cumsum(1) - 1).clip(0)[:, -width:]
        inputs: dict[str, Any] = {name: to_device(array, network.device) for name, array in arrays.items()}
        if self._cache_name:
            inputs |= {self._cache_name: batch.past, "use_cache": True, "is_first_iteration": is_first}
            inputs = network.language_model.prepare_inputs_for_generation(**inputs)
        with network.showing(scene):
            logits, output = self._model.logits({"use_cache": False} | inputs, range(width - asked, width))
        if self._cache_name:
            batch.past = next((output[name] for name in _CACHE_NAMES if name in output.keys()), None)  # noqa: SIM118
        return [logits[row, -reads[key].asked :] for key, row in batch.rows.items()]
