"""Short passes that tell whether a speed-up computes what the plain path does. They leave the model as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ltune.model.kernels.forest import MIN_SHARED
from ltune.model.loading.sharding import local_tensor
from ltune.model.network import Network, SpeedUps
from ltune.types import Ids, Image, Sequence

_SHARED = MIN_SHARED + 1
_SAMPLE = 2**16
"""Gradient entries that are compared for each weight, so that the check needs no second copy of them all."""


def probe_sequences(vocabulary_size: int, seed: int = 0) -> list[Sequence]:
    """Two sequences with a common prefix and one on its own: every kind of edge that a forest has."""
    random = np.random.default_rng(seed)
    prefix, *ends, alone = (random.integers(vocabulary_size, size=n, dtype=np.int32) for n in (_SHARED, 7, 4, 11))
    rows = *(np.concatenate([prefix, end]) for end in ends), alone
    return [Sequence(ids, np.arange(len(ids)) > 2) for ids in rows]


def long_prefix_sequences(vocabulary_size: int, seed: int = 0) -> list[Sequence]:
    """Sequences that are mostly their common prefix, for the kernel that is used for no others."""
    random = np.random.default_rng(seed)
    prefix, *ends = (random.integers(vocabulary_size, size=n, dtype=np.int32) for n in (2 * _SHARED, 5, 3, 4))
    return [Sequence(ids, np.arange(len(ids)) > 2) for ids in (np.concatenate([prefix, end]) for end in ends)]


def made_up_image(name: str) -> list[int]:
    """The ids of one whose features are random. Its rows and columns differ in number, and neither is its length."""
    return Image(name, 6, (2, 3)).id_list()


def image_sequences(vocabulary_size: int, seed: int = 0) -> list[Sequence]:
    """Two questions on one image, and the first of them on another, which a second image follows."""
    random = np.random.default_rng(seed)
    start, question, other = (random.integers(vocabulary_size, size=n).tolist() for n in (_SHARED, 5, 3))
    first, second = (made_up_image(f"{name} {seed}") for name in "ab")
    rows = start + first + question, start + first + other, start + second + question + first + other
    return [Sequence.of(ids, (np.array(ids) >= 0) & (np.arange(len(ids)) > _SHARED)) for ids in rows]


@contextmanager
def probing(network: Network) -> Iterator[None]:
    """No dropout, and a random LoRA B: at its initial zero, it would hide every error in the adapters."""
    matrices = [
        local_tensor(p) for name, p in network.trainable().items() if "lora_B" in name or "lora_embedding_A" in name
    ]
    originals = [matrix.clone() for matrix in matrices]
    generator = torch.Generator().manual_seed(0)
    for matrix in matrices:
        matrix += 0.01 * torch.randn(matrix.shape, generator=generator).to(matrix.device)
    network.language_model.use_kernels = False  # permanently: some have no backward pass, and others only in training
    network.eval()
    try:
        with torch.enable_grad():
            yield
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)
        network.train().zero_grad()


class Measurement(NamedTuple):
    loss: Tensor
    gradients: Tensor

    def error(self, reference: "Measurement") -> float:
        errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(self, reference, strict=True)]
        return float(np.max(errors))  # a NaN stays a NaN, and fails every comparison


def measure(network: Network, speed_ups: SpeedUps, batches: list[list[Sequence]]) -> Measurement:
    network.use(speed_ups)
    network.zero_grad()
    total = torch.zeros(())
    for batch in batches:
        loss = network(batch)["next_token"]
        loss.backward()
        total += loss.detach().cpu()
    grads = [
        local_tensor(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in network.trainable().values()
    ]
    return Measurement(total, torch.cat([grad[:: len(grad) // _SAMPLE + 1] for grad in grads]))


@contextmanager
def without_experts(network: Network) -> Iterator[None]:
    """Experts see one token at a time, but how they round depends on how many others go the same way."""

    def silence(module: nn.Module, inputs: Any, output: Any) -> Any:
        return torch.zeros_like(output) if isinstance(output, Tensor) else output

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if "experts" in name.split(".")[-2:]:
                hooks.enter_context(module.register_forward_hook(silence))
        yield


@torch.no_grad()
def causal_leak(network: Network) -> float:
    """By what fraction the loss of a row's prefix moves when the tokens after it change."""
    size = network.vocabulary.size
    ids = probe_sequences(size)[0].ids
    is_early = np.arange(len(ids)) < _SHARED
    trained = is_early & (np.arange(len(ids)) > 0)
    network.use(frozenset())
    before, after = (
        network([Sequence(np.where(is_early, ids, (ids + shift) % size), trained)])["next_token"]
        for shift in (0, size // 2)
    )
    return float((after / before - 1).abs())


@torch.no_grad()
def rows_are_isolated(network: Network, speed_ups: SpeedUps, seed: int = 0) -> bool:
    """Whether a row's loss stays the same to the last bit when the rows on both sides of it get other tokens.

    Both passes have the same shapes, so they round alike, and any difference is a leak. No tolerance could tell a
    small leak from the rounding of half precision.
    """
    size = network.vocabulary.size
    first, second, alone = (sequence.ids for sequence in probe_sequences(size, seed))
    # A forest is laid out in the order of its tokens, so these put the watched row between the other two.
    first[0], second[0], alone[0], first[_SHARED], second[_SHARED] = 10, 10, 11, 12, 13
    watched = Sequence(second, np.arange(len(second)) > 0)

    def beside(ids: Ids, kept: int, shift: int) -> Sequence:
        return Sequence(np.concatenate([ids[:kept], (ids[kept:] + shift) % size]), np.zeros(len(ids), np.bool_))

    network.use(speed_ups)
    with without_experts(network):
        before, after = (
            network([beside(first, _SHARED + 1, shift), watched, beside(alone, 1, shift)])["next_token"]
            for shift in (0, size // 2)
        )
    return torch.equal(before, after)
