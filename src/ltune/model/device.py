"""Which dtype computes, and how arrays get to a device without waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.errors import require
from ltune.model.hardware import hardware_of

PRECISION_OF = {torch.float32: "32-true", torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}
_DTYPE_OF = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}


def choose_dtype(dtype: str, precision: str | int | None, device: torch.device) -> torch.dtype:
    """The dtype of computation, from `model.dtype` and `trainer.precision`."""
    requested = _DTYPE_OF.get(str(precision).partition("-")[0])
    if precision is not None:
        require(
            requested,
            f"trainer.precision: {precision} is not supported. Use 32, bf16-mixed or 16-mixed.",
            "trainer.precision",
        )
    if dtype == "auto":
        return requested or hardware_of(device).dtype
    named: torch.dtype = getattr(torch, dtype)
    require(
        requested in (None, named) or named == torch.float32,
        f"model.dtype is {dtype}, but trainer.precision is {precision}. Set only one of them.",
        "model.dtype",
    )
    return requested or named


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    half = dtype != torch.float32
    return torch.autocast(device.type, dtype if half else None, enabled=half)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would multiply this tensor."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype


@contextmanager
def without_lightning_casts(device: torch.device) -> Iterator[None]:
    """Lightning wraps whole hooks in its precision. Only forward passes should be, and they cast for themselves."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(default)


def to_device(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    return hardware_of(device).upload(torch.tensor(array, dtype=dtype))
