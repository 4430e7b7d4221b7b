"""The start-up check: speed-ups prove themselves on this model and this hardware before they are used.

A few short sequences go through the plain path and the fast one. The loss and the gradients must agree, and no row may
feel its neighbours. When all speed-ups pass together, that costs six small passes, of which two go backward too.
With FlashAttention, those two are each made on a second micro-batch as well.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict

import torch

from ltune.config import ModelConfig
from ltune.config.model import SPEED_NEEDS
from ltune.errors import UserError, first_line, is_out_of_memory, require
from ltune.model.loading.quantized import product_dtype
from ltune.model.loading.sharding import recover
from ltune.model.network import SINGLE_ROWS, Network, SpeedUps
from ltune.model.planning.lengths import longest_together
from ltune.model.planning.probes import (
    Measurement,
    crowded_prefix,
    foresight,
    measure,
    probe_sequences,
    probing,
    rows_are_isolated,
)
from ltune.model.speed.attention import Declined
from ltune.model.speed.compiling import repays_compiling
from ltune.model.speed.products import onednn_is_faster
from ltune.types import Sequence

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""The relative error allowed in float32."""
_NOISE_MULTIPLE = 4
_HALF_PRECISION_PROBES = 3
"""Rounding has a long tail, and one probe in a dozen can land in it. A real error shows in every probe."""
NEEDS = SPEED_NEEDS | {"varlen": ("flatten",), "varlen_prefixes": ("flatten", "share_prefixes", "varlen")}
_LAYOUT = frozenset({"flatten", "share_prefixes", "varlen"})
_SPECIAL = ("fused_lora", "fused_layer", "onednn")
"""Where one of these does not apply, that is nothing to warn of."""


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """It starts with Ampere. ROCm numbers all of its GPUs higher, and leaves it to the check."""
    return device.type == "cuda" and dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8


def wanted_speed_ups(network: Network, options: ModelConfig, device: torch.device, work: float = 0) -> list[str]:
    """Those to check, in that order. `network` may be a skeleton."""
    switches = asdict(options.speed)
    for name, switch in switches.items():
        is_supported = all(switches[need] for need in NEEDS.get(name, ()))
        if switch == "auto" and (not is_supported or (name in _SPECIAL and network.obstacle(name, device))):
            switches[name] = False
    if switches["onednn"] == "auto":
        switches["onednn"] = switches["compile"] is not True and onednn_is_faster(device, network.dtype)
    # After the layers that it compiles, so that a fault of the compiler does not count against them.
    compiling = switches.pop("compile")
    switches["compile"] = repays_compiling(device, work) if compiling == "auto" else compiling
    # Last, so that a kernel that misplaces a shared prefix is left off, and not the sharing.
    switches["varlen"] = (
        switches["flatten"] and options.attention != "eager" and has_flash_attention(network.device, network.dtype)
    )
    switches["varlen_prefixes"] = switches["varlen"] and switches["share_prefixes"]
    return [name for name, switch in switches.items() if switch]


class Judge:
    """Compares speed-ups with the plain path, on a network that is `probing`.

    `all_agree` tells whether a verdict holds on every rank. Under FSDP they must all make the same passes.
    """

    def __init__(
        self, network: Network, options: ModelConfig, all_agree: Callable[[bool], bool] = bool, seed: int = 0
    ) -> None:
        self._network, self._all_agree, self._seed = network, all_agree, seed
        dtypes = network.dtype, product_dtype(options.quantization, network.dtype)
        self._epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        self._references: dict[int, tuple[Measurement, float]] = {}
        self._isolated: dict[SpeedUps, bool] = {}
        try:
            self._reference(seed)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise UserError(
                f"model.name_or_path: {options.name_or_path} cannot be trained on {network.device.type}. Even without "
                f"speed-ups, a short row fails with {type(error).__name__}: {first_line(error)}\n"
                "Try model.quantization: null or other model.lora.target_modules. `ltune doctor` checks the machine."
            ) from error

    def _probes(self, seed: int) -> list[list[Sequence]]:
        """Micro-batches that between them reach every attention kernel of this device."""
        network, size = self._network, self._network.vocabulary.size
        crowded = [crowded_prefix(size, seed)] if has_flash_attention(network.device, network.dtype) else []
        return [probe_sequences(size, seed), *crowded]

    def _rows(self, seed: int) -> list[list[Sequence]]:
        return [[sequence] for batch in self._probes(seed) for sequence in batch]

    def _reference(self, seed: int) -> tuple[Measurement, float]:
        """The plain path's result, and how far from it another may be."""
        if seed not in self._references:
            network, tolerance = self._network, TOLERANCE
            reference = measure(network, frozenset(), self._probes(seed))
            if self._epsilon > TOLERANCE:
                # Kernels that give a row the same bits in any batch show no noise, yet another rounds differently.
                noise = measure(network, frozenset(), self._rows(seed)).error(reference)
                tolerance = _NOISE_MULTIPLE * max(noise, 2 * self._epsilon)
            self._references[seed] = reference, tolerance
        return self._references[seed]

    def _difference(self, speed_ups: SpeedUps) -> str | None:
        network, least = self._network, math.inf
        for seed in range(self._seed, self._seed + (_HALF_PRECISION_PROBES if self._epsilon > TOLERANCE else 1)):
            reference, tolerance = self._reference(seed)
            error = measure(network, speed_ups, self._probes(seed)).error(reference)
            if self._all_agree(error < tolerance):
                return None
            least = min(error, least)
        return f"its results differ from the plain path's by {least:.1e}"

    def _leak(self, layout: SpeedUps) -> str | None:
        if layout not in self._isolated:
            self._isolated[layout] = self._all_agree(rows_are_isolated(self._network, layout, self._seed))
        return None if self._isolated[layout] else "its rows would leak into each other"

    def is_causal(self) -> bool:
        return self._all_agree(not foresight(self._network) > self._reference(self._seed)[1])

    def trusts_padding(self) -> bool:
        """Whether the plain path gives a row in a padded batch what it gives that row alone."""
        network, (reference, tolerance) = self._network, self._reference(self._seed)
        rows = self._rows(self._seed)
        # In half precision, this very error is what the tolerance is made from.
        agrees = self._epsilon > TOLERANCE or measure(network, frozenset(), rows).error(reference) < tolerance
        return self._all_agree(agrees) and not self._leak(frozenset())

    def objection(self, speed_ups: SpeedUps) -> str | None:
        try:
            return self._difference(speed_ups) or (self._leak(speed_ups & _LAYOUT) if "flatten" in speed_ups else None)
        except Exception as error:  # unknown models fail in unknown ways, and each one means no
            recover(self._network)
            self._all_agree(False)  # the other ranks are waiting for this rank's verdict
            if isinstance(error, Declined):
                return str(error)
            return f"it fails with {type(error).__name__}: {first_line(error)}"


def _inherited(speed_up: str, objections: dict[str, str | None]) -> str | None:
    return next(filter(None, map(objections.get, NEEDS.get(speed_up, ()))), None)


def examine_speed_ups(
    network: Network, options: ModelConfig, work: float = 0, all_agree: Callable[[bool], bool] = bool
) -> dict[str, str | None]:
    """Each speed-up that `model.speed` asks for, with the reason to leave it off, if any. The others are then in use.

    `work` is the run's tokens times the model's weights.
    """
    objections: dict[str, str | None] = dict.fromkeys(wanted_speed_ups(network, options, network.device, work))
    passed = frozenset(objections)
    with probing(network):
        judge = Judge(network, options, all_agree)
        if passed and judge.objection(passed):
            passed = frozenset()
            for speed_up in objections:
                objections[speed_up] = _inherited(speed_up, objections) or judge.objection(passed | {speed_up})
                passed |= set() if objections[speed_up] else {speed_up}
        if "flatten" not in passed:  # a model that agrees with a forest has shown both of these
            require(
                judge.is_causal(),
                f"model.name_or_path: {options.name_or_path} sees the tokens that it is to predict, so it would learn "
                "nothing. Use a causal language model.",
            )
            passed |= set() if judge.trusts_padding() else {SINGLE_ROWS}
        network.use(passed)
        network.longest_together = longest_together(network, all_agree)
    return objections


def choose_speed_ups(
    network: Network, options: ModelConfig, work: float = 0, all_agree: Callable[[bool], bool] = bool
) -> SpeedUps:
    """The speed-ups that pass. One that does not is a warning, or an error if the config insists on it."""
    objections = examine_speed_ups(network, options, work, all_agree)
    for speed_up, reason in objections.items():
        if reason:
            require(
                getattr(options.speed, speed_up, "auto") == "auto",
                f"model.speed.{speed_up} is true, but it cannot be used with this model: {reason}. Set it to auto.",
            )
            if not _inherited(speed_up, objections):
                log.warning(f"Training without {speed_up} on this model: {reason}.")
    if SINGLE_ROWS in network.speed_ups:
        log.warning("This model's results depend on the other rows of a batch, so each row runs alone.")
    elif network.longest_together:
        log.info(
            f"On this model, a row of over {network.longest_together:,} tokens changes its batch, so it runs alone."
        )
    return network.speed_ups
