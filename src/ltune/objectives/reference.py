"""The reference model: the weights that training started from, and what they have said of each sequence.

Frozen weights are the model's own, so the reference is a copy of the trained ones alone, swapped in for a pass. Its
log-probabilities never change, so each is computed once and stored under a digest of those weights and its tokens.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import xxhash

from ltune.config import Config
from ltune.hub import cache_folder, identify_adapter, identify_base
from ltune.memo import Memo
from ltune.model.hardware import HOST
from ltune.model.loading.sharding import full_tensor, local_tensor
from ltune.model.network import Network
from ltune.model.weights import digest_of
from ltune.types import Sequence
from ltune.version import __version__


def store_path(network: Network, config: Config) -> Path:
    """Named by all that decides what the network computes. Every rank must call this."""
    model = config.model
    key = [
        *(__version__, identify_base(config), identify_adapter(config), model.adapter and model.adapter.merge),
        *(model.config_name_or_path, model.code_revision, model.load_as, model.dtype, str(network.dtype)),
        *(part and asdict(part) for part in (model.quantization, model.lora)),
        *(
            config.module,
            config.seed_everything,
            network.vocabulary,
            network.language_model.config.to_dict() | {"_name_or_path": ""},
        ),
        digest_of(full_tensor(parameter.detach()).cpu() for parameter in network.trainable().values()),
    ]
    name = xxhash.xxh3_128_hexdigest(json.dumps(key, sort_keys=True, default=str).encode())
    return cache_folder(config) / f"reference-{name}.sqlite"


def key_of(sequence: Sequence) -> bytes:
    return xxhash.xxh3_128_digest(sequence.ids.tobytes() + sequence.trained.tobytes())


class Reference:
    def __init__(self, network: Network, config: Config, path: Path | None) -> None:
        """`network` is as training found it. Without a `path`, the log-probabilities last as long as this object."""
        place = network.device if config.model.lora else HOST
        self._weights = [local_tensor(parameter).to(place, copy=True) for parameter in network.trainable().values()]
        self._memo = Memo(path, "log_probs", "reference log-probabilities") if path else None
        self._memory: dict[bytes, float] = {}

    @contextmanager
    def in_place(self, network: Network) -> Iterator[None]:
        self._swap(network)
        try:
            yield
        finally:
            self._swap(network)

    def _swap(self, network: Network) -> None:
        for parameter, other in zip(network.trainable().values(), self._weights, strict=True):
            held = local_tensor(parameter).clone()
            local_tensor(parameter).copy_(other)
            other.copy_(held)

    def recall(self, keys: list[bytes]) -> list[float | None]:
        return self._memo.recall(keys) if self._memo else list(map(self._memory.get, keys))

    def remember(self, values: dict[bytes, float]) -> None:
        if self._memo:
            self._memo.remember(values)
        else:
            self._memory |= values
