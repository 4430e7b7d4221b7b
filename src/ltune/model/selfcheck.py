"""The start-up check: speed-ups prove themselves on this model and this hardware before they are used.

A few short sequences go through the plain path and the fast one, and the loss and the gradients must agree. When all
levers pass together, that costs two small forward and backward passes.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from ltune.config import ModelConfig
from ltune.errors import first_line, require
from ltune.model.attention import Declined
from ltune.model.compiling import repays_compiling
from ltune.model.forest import MIN_SHARED
from ltune.model.fused_lora import has_fusable_layers
from ltune.model.network import Levers, Network
from ltune.model.objectives import NextToken
from ltune.model.quantized import product_dtype
from ltune.model.sharding import local, recover
from ltune.types import Sequence

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""The relative error allowed in float32."""
_NOISE_MULTIPLE = 4
_SAMPLE = 2**16
"""Gradient entries that are compared for each weight, so that the check needs no second copy of them all."""
_NEEDS = {"share_prefixes": "flatten", "varlen": "flatten"}


def probe_sequences(vocabulary_size: int) -> list[Sequence]:
    """Two sequences with a common start and one on its own: every kind of edge that a forest has."""
    random = np.random.default_rng(0)
    start, first, second, alone = (
        random.integers(vocabulary_size, size=n, dtype=np.int32) for n in (MIN_SHARED + 1, 7, 4, 11)
    )
    rows = np.concatenate([start, first]), np.concatenate([start, second]), alone
    return [Sequence(ids, np.arange(len(ids)) > 2) for ids in rows]


@contextmanager
def _probing(network: Network) -> Iterator[None]:
    """No dropout, and a random LoRA B: at its initial zero, it would hide every error in the adapters."""
    matrices = [local(p) for name, p in network.trainable().items() if "lora_B" in name or "lora_embedding_A" in name]
    originals, objective = [matrix.clone() for matrix in matrices], network.objective
    generator = torch.Generator().manual_seed(0)
    for matrix in matrices:
        matrix += 0.01 * torch.randn(matrix.shape, generator=generator).to(matrix.device)
    network.objective = NextToken()
    network.eval()
    try:
        with torch.enable_grad():
            yield
    finally:
        for matrix, original in zip(matrices, originals, strict=True):
            matrix.copy_(original)
        network.objective = objective
        network.train().zero_grad()


def _measure(network: Network, levers: Levers, batches: list[list[Sequence]]) -> tuple[Tensor, Tensor]:
    network.use(levers)
    network.zero_grad()
    total = torch.zeros(())
    for batch in batches:
        loss = network(batch)["next_token"]
        loss.backward()
        total += loss.detach().cpu()
    grads = [local(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in network.trainable().values()]
    return total, torch.cat([grad[:: len(grad) // _SAMPLE + 1] for grad in grads])


def _error(result: tuple[Tensor, Tensor], reference: tuple[Tensor, Tensor]) -> float:
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(result, reference, strict=True)]
    return float(np.max(errors))  # a NaN stays a NaN, and fails every comparison


def _wanted(network: Network, options: ModelConfig, work: float) -> list[str]:
    switches = asdict(options.speed)
    if switches["fused_lora"] == "auto" and not has_fusable_layers(network):
        switches["fused_lora"] = False
    if switches["flatten"] is False:
        switches["share_prefixes"] = False
    if switches["compile"] == "auto":
        switches["compile"] = repays_compiling(network.device, work)
    wanted = [name for name, switch in switches.items() if switch]
    half_on_cuda = network.device.type == "cuda" and network.dtype != torch.float32
    if (
        half_on_cuda
        and "flatten" in wanted
        and options.attention != "eager"
        and torch.cuda.get_device_capability(network.device)[0] >= 8
    ):
        wanted.insert(1, "varlen")
    return wanted


def choose_levers(
    network: Network, options: ModelConfig, work: float = 0, all_agree: Callable[[bool], bool] = bool
) -> Levers:
    """The levers that `model.speed` asks for and that pass.

    `work` is the run's tokens times the model's weights. `all_agree` tells whether a verdict holds on every rank.
    """
    wanted = _wanted(network, options, work)
    if not wanted:
        return frozenset()
    sequences = probe_sequences(network.vocabulary.size)
    with _probing(network):
        reference = _measure(network, frozenset(), [sequences])
        tolerance = TOLERANCE
        epsilon = max(torch.finfo(d).eps for d in (network.dtype, product_dtype(options.quantization, network.dtype)))
        if epsilon > TOLERANCE:
            # Kernels that give a row the same bits in any batch show no noise, yet another kernel rounds differently.
            noise = _error(_measure(network, frozenset(), [[sequence] for sequence in sequences]), reference)
            tolerance = _NOISE_MULTIPLE * max(noise, 2 * epsilon)

        def objection(levers: Levers) -> str | None:
            try:
                error = _error(_measure(network, levers, [sequences]), reference)
                reason = None if error < tolerance else f"its results differ from the plain path's by {error:.1e}"
            except Exception as error:  # unknown models fail in unknown ways, and each one means no
                recover(network)
                reason = (
                    str(error)
                    if isinstance(error, Declined)
                    else f"it fails with {type(error).__name__}: {first_line(error)}"
                )
            return None if all_agree(reason is None) else reason or "it fails on another rank"

        passed = frozenset(wanted)
        if objection(passed):
            passed = frozenset()
            reasons: dict[str | None, str] = {}
            for lever in wanted:
                needed = _NEEDS.get(lever)
                if reason := reasons.get(needed) or objection(passed | {lever}):
                    reasons[lever] = reason
                    require(
                        getattr(options.speed, lever, "auto") == "auto",
                        f"model.speed.{lever} is true, but it cannot be used with this model: {reason}. "
                        "Set it to auto.",
                    )
                    if needed not in reasons:
                        log.warning(f"Training without {lever} on this model: {reason}.")
                else:
                    passed |= {lever}
    network.use(passed)
    return passed
