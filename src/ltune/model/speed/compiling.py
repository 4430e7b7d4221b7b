"""Compiling: the halves of fused layers, or else the model's own norms and the gated activation.

Lengths are dynamic, so a new one compiles nothing.
"""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ltune.types import Forward

_REPAYING_WORK = 1e16
"""Tokens times weights. From here a run takes minutes on any GPU, against about half a minute of compiling."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def compiled_norms(model: nn.Module) -> dict[nn.Module, Forward]:
    """LayerNorm is one kernel already. The RMSNorm classes of transformers are half a dozen."""
    norms = (module for module in model.modules() if type(module).__name__.endswith("RMSNorm"))
    return {norm: partial(compiled(type(norm).forward), norm) for norm in norms}


def repays_compiling(device: torch.device, work: float) -> bool:
    """Never on a CPU, where compiled layers measure no faster than torch's own."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None and work >= _REPAYING_WORK
