"""The start-up check: speed-ups prove themselves on this model and this hardware before they are used.

A few short sequences go through the plain path and the fast one. The loss and the gradients must agree, and no row may
depend on its neighbours. When all speed-ups pass together, that costs six small passes, of which two go backward too.
With FlashAttention, and with images, those two are each made on a further micro-batch as well.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from ltune.compat import reset_sharded
from ltune.config import ModelConfig
from ltune.config.model import SPEED_NEEDS
from ltune.errors import UserError, first_line, is_out_of_memory, require
from ltune.model.hardware import Hardware
from ltune.model.hybrids.fla import FLA, has_fla
from ltune.model.hybrids.functions import GATED_DELTA
from ltune.model.kernels.attention import Declined
from ltune.model.kernels.compiling import MIN_WORK_TO_COMPILE
from ltune.model.kernels.grouped_experts import GROUPED_EXPERTS
from ltune.model.loading.quantized import QUANTIZED
from ltune.model.network import SINGLE_ROWS, Network, SpeedUps
from ltune.model.planning import probes
from ltune.model.planning.lengths import max_batchable_length
from ltune.types import Sequence

log = logging.getLogger(__name__)

TOLERANCE = 1e-4
"""The relative error allowed in float32."""
_NOISE_MULTIPLE = 4
_HALF_PRECISION_PROBES = 3
"""Rounding has a long tail, and one probe in a dozen can land in it. A real error shows in every probe."""
NEEDS = SPEED_NEEDS | {
    "varlen": ("flatten",),
    "varlen_prefixes": ("flatten", "share_prefixes", "varlen"),
    FLA: ("flatten",),
}
_LAYOUT = frozenset({"flatten", "share_prefixes", "varlen", FLA})
_OPTIONAL = ("fused_lora", "fused_layer", "onednn")
"""Where one of these does not apply, that is nothing to warn of."""


def wanted_speed_ups(network: Network, options: ModelConfig, hardware: Hardware, work: float = 0) -> list[str]:
    """Those to check, in that order. `network` may be a skeleton."""
    switches = asdict(options.speed)
    for name, switch in switches.items():
        is_supported = all(switches[need] for need in NEEDS.get(name, ()))
        if switch == "auto" and (
            not is_supported or (name in _OPTIONAL and network.unsupported_reason(name, hardware))
        ):
            switches[name] = False
    if switches["onednn"] == "auto":
        switches["onednn"] = switches["compile"] is not True and hardware.gains_from_onednn(network.dtype)
    is_allowed = options.speed.fused_lora  # it is to experts what that one is to linear layers
    switches[GROUPED_EXPERTS] = is_allowed and not network.unsupported_reason(GROUPED_EXPERTS)
    # After the layers that it compiles, so that a fault of the compiler does not count against them.
    compiling = switches.pop("compile")
    pays_off = hardware.gains_from_compiling and work >= MIN_WORK_TO_COMPILE
    switches["compile"] = pays_off if compiling == "auto" else compiling
    # Last, so that a kernel that misplaces a shared prefix is left off, and not the sharing.
    has_flash = options.attention != "eager" and hardware.has_flash_attention(network.dtype)
    switches["varlen"] = switches["flatten"] and has_flash
    switches["varlen_prefixes"] = switches["varlen"] and switches["share_prefixes"]
    switches[FLA] = switches["flatten"] and _gains_from_fla(network, hardware) and has_fla()
    return [name for name, switch in switches.items() if switch]


def _gains_from_fla(network: Network, hardware: Hardware) -> bool:
    """Its kernels need the GPUs and the half precision that FlashAttention does."""
    return GATED_DELTA in network.recurrences and hardware.has_flash_attention(network.dtype)


class Rounding(NamedTuple):
    """How far apart two right computations may be."""

    epsilon: float

    @classmethod
    def of(cls, network: Network) -> "Rounding":
        dtypes = {network.dtype, *(m.compute_dtype for m in network.modules() if isinstance(m, QUANTIZED))}
        return cls(max(torch.finfo(dtype).eps for dtype in dtypes))

    @property
    def is_half(self) -> bool:
        return self.epsilon > TOLERANCE

    @property
    def probes(self) -> int:
        return _HALF_PRECISION_PROBES if self.is_half else 1

    def tolerance(self, noise: float) -> float:
        """`noise` is the plain path's own. Kernels that give a row the same bits in any batch show none."""
        return _NOISE_MULTIPLE * max(noise, 2 * self.epsilon) if self.is_half else TOLERANCE


class SpeedUpChecker:
    """Compares speed-ups with the plain path, on a network that is `probing`.

    `all_agree` tells whether a result holds on every rank. Under FSDP they must all make the same passes.
    """

    def __init__(
        self, network: Network, options: ModelConfig, all_agree: Callable[[bool], bool] = bool, seed: int = 0
    ) -> None:
        self._network, self._all_agree, self._seed = network, all_agree, seed
        self._rounding = Rounding.of(network)
        self._references: dict[int, tuple[probes.Measurement, float]] = {}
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
        has_flash = network.hardware.has_flash_attention(network.dtype)
        return [
            probes.probe_sequences(size, seed),
            *([probes.long_prefix_sequences(size, seed)] if has_flash else []),
            *([probes.image_sequences(size, seed)] if network.is_checked_on_images else []),
        ]

    def _rows(self, seed: int) -> list[list[Sequence]]:
        return [[sequence] for batch in self._probes(seed) for sequence in batch]

    def _reference(self, seed: int) -> tuple[probes.Measurement, float]:
        """The plain path's result without any attention kernel, and how far from it another may be."""
        if seed not in self._references:
            network, rounding = self._network, self._rounding
            with sdpa_kernel(SDPBackend.MATH):  # torch's plain operators, in float32
                reference = probes.measure(network, frozenset(), self._probes(seed))
            noise = probes.measure(network, frozenset(), self._rows(seed)).error(reference) if rounding.is_half else 0
            self._references[seed] = reference, rounding.tolerance(noise)
        return self._references[seed]

    def _difference(self, speed_ups: SpeedUps) -> str | None:
        network, least = self._network, math.inf
        for seed in range(self._seed, self._seed + self._rounding.probes):
            reference, tolerance = self._reference(seed)
            error = probes.measure(network, speed_ups, self._probes(seed)).error(reference)
            if self._all_agree(error < tolerance):
                return None
            least = min(error, least)
        return f"its results differ from the plain path's by {least:.1e}"

    def _leak(self, layout: SpeedUps) -> str | None:
        if layout not in self._isolated:
            self._isolated[layout] = self._all_agree(probes.rows_are_isolated(self._network, layout, self._seed))
        return None if self._isolated[layout] else "its rows would leak into each other"

    def is_causal(self) -> bool:
        return self._all_agree(not probes.causal_leak(self._network) > self._reference(self._seed)[1])

    def padding_is_exact(self) -> bool:
        """Whether the plain path gives a row in a padded batch what it gives that row alone."""
        network, (reference, tolerance) = self._network, self._reference(self._seed)
        rows = self._rows(self._seed)
        # In half precision, this very error is what the tolerance is made from.
        agrees = self._rounding.is_half or probes.measure(network, frozenset(), rows).error(reference) < tolerance
        return self._all_agree(agrees) and not self._leak(frozenset())

    def failure(self, speed_ups: SpeedUps) -> str | None:
        try:
            return self._difference(speed_ups) or (self._leak(speed_ups & _LAYOUT) if "flatten" in speed_ups else None)
        except Exception as error:  # unknown models fail in unknown ways, and each one means no
            if isinstance(self._network, FSDPModule):
                reset_sharded(self._network)
            self._all_agree(False)  # the other ranks are waiting for this rank's result
            if isinstance(error, Declined):
                return str(error)
            return f"it fails with {type(error).__name__}: {first_line(error)}"


def _failed_dependency(speed_up: str, failures: dict[str, str | None]) -> str | None:
    return next(filter(None, map(failures.get, NEEDS.get(speed_up, ()))), None)


def check_speed_ups(
    network: Network,
    options: ModelConfig,
    work: float = 0,
    all_agree: Callable[[bool], bool] = bool,
    images: bool = True,
) -> dict[str, str | None]:
    """Each speed-up that `model.speed` asks for, with the reason to leave it off, if any. The others are then in use.

    `work` is the run's tokens times the model's weights. `images` says whether any may come.
    """
    network.is_checked_on_images = images and network.tower is not None
    failures: dict[str, str | None] = dict.fromkeys(wanted_speed_ups(network, options, network.hardware, work))
    passed = frozenset(failures)
    with probes.probing(network):
        checker = SpeedUpChecker(network, options, all_agree)
        if passed and checker.failure(passed):
            passed = frozenset()
            for speed_up in failures:
                failures[speed_up] = _failed_dependency(speed_up, failures) or checker.failure(passed | {speed_up})
                if not failures[speed_up]:
                    passed |= {speed_up}
        if "flatten" not in passed:  # a model that agrees with a forest has shown both of these
            require(
                checker.is_causal(),
                f"model.name_or_path: {options.name_or_path} sees the tokens that it is to predict, so it would learn "
                "nothing. Use a causal language model.",
            )
            if not checker.padding_is_exact():
                passed |= {SINGLE_ROWS}
        network.use(passed)
        network.max_batchable_length = max_batchable_length(network, all_agree)
    return failures


def choose_speed_ups(
    network: Network,
    options: ModelConfig,
    work: float = 0,
    all_agree: Callable[[bool], bool] = bool,
    images: bool = True,
) -> SpeedUps:
    """The speed-ups that pass. One that does not is a warning, or an error if the config insists on it."""
    failures = check_speed_ups(network, options, work, all_agree, images)
    for speed_up, reason in failures.items():
        if reason:
            require(
                getattr(options.speed, speed_up, "auto") == "auto",
                f"model.speed.{speed_up} is true, but it cannot be used with this model: {reason}. Set it to auto.",
            )
            if not _failed_dependency(speed_up, failures):
                log.warning(f"Running without {speed_up} on this model: {reason}.")
    if _gains_from_fla(network, network.hardware) and not has_fla():
        log.warning("This model's linear attention is faster on a GPU after `pip install flash-linear-attention`.")
    if SINGLE_ROWS in network.speed_ups:
        log.warning("This model's results depend on the other rows of a batch, so each row runs alone.")
    elif length := network.max_batchable_length:
        log.info(f"On this model, a row of over {length:,} tokens changes its batch, so it runs alone.")
    return network.speed_ups
