"""Compiled element-wise layers: the model's own norms, and the gated activation.

Shapes are dynamic, so they compile once.
"""

import importlib.util
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

_REPAYING_WORK = 1e16
"""Tokens times weights. From here a run takes minutes on any GPU, against about half a minute of compiling."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def set_compiled_norms(model: nn.Module, enabled: bool) -> None:
    """LayerNorm is one kernel already. The RMSNorm classes of transformers are half a dozen."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            vars(module).pop("forward", None)
            if enabled:
                module.forward = partial(compiled(type(module).forward), module)


def repays_compiling(device: torch.device, work: float) -> bool:
    """Never on a CPU, where compiled layers measure no faster than torch's own."""
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None and work >= _REPAYING_WORK
