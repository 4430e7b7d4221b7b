"""Compiling: fused layers before and after their attention, or else the model's own norms and the gated activation.

Lengths are dynamic, so a new one compiles nothing.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from ltune.types import Forward

MIN_WORK_TO_COMPILE = 1e16
"""Tokens times weights. From here a run takes minutes on any GPU, against about half a minute of compiling."""


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)


def compiled_norms(model: nn.Module) -> dict[nn.Module, Forward]:
    """LayerNorm is one kernel already. The RMSNorm classes of transformers are half a dozen."""
    norms = (module for module in model.modules() if type(module).__name__.endswith("RMSNorm"))
    return {norm: partial(compiled(type(norm).forward), norm) for norm in norms}
