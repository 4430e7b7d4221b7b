"""Modules that find a token's position for themselves, and would get it wrong in a flat row or a long batch."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ltune.model.hybrids.row import current_row


def _reset_dynamic_rope(rotary: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Dynamic NTK scaling keeps the frequencies of the longest row so far, until a short one resets them."""
    arguments = inspect.signature(rotary.forward).bind(*args, **kwargs).arguments
    rotary.forward(**arguments | {"position_ids": torch.zeros_like(arguments["position_ids"][..., :1])})


def _has_temperature(attention: Any) -> bool:
    return getattr(attention, "attn_temperature_tuning", False) and not attention.use_rope


def _with_temperature(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Llama 4 scales a query by its index in the batch's row, in which padding counts too. This takes its position."""
    attention = layer.self_attn
    steps = torch.floor((kwargs["position_ids"].float() + 1) / attention.floor_scale)
    scales = torch.log1p(steps)[..., None] * attention.attn_scale + 1
    attention.attn_temperature_tuning = False
    try:
        with attention.q_proj.register_forward_hook(lambda _, __, q: (q * scales).to(q.dtype)):
            return type(layer).forward(layer, *args, **kwargs)
    finally:
        attention.attn_temperature_tuning = True


def _looked_up(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The decoders of BART's family number the row's tokens, whatever positions they are given."""
    row, is_numbered = current_row.get(), getattr(kwargs.get("position_ids"), "ndim", 0) == 1
    return args, (kwargs | {"position_ids": row.positions} if row and is_numbered else kwargs)


def _count(before: Tensor | None, counted: Tensor) -> tuple[Tensor, Tensor]:
    counts = counted.cumsum(1) if before is None else counted.cumsum(1) + before
    return counts, counts[:, -1:]


def _counted(embeddings: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """RoBERTa's positions start after its pad token's id, and skip that token."""
    if row := current_row.get():
        counted = kwargs["input_ids"] != embeddings.padding_idx
        return args, kwargs | {"position_ids": row.scan(_count, counted[0]) * counted + embeddings.padding_idx}
    return args, kwargs if kwargs.get("input_ids") is None else kwargs | {"position_ids": None}


def counts_positions(module: nn.Module) -> bool:
    """Its count is a state, like that of a recurrent layer."""
    return hasattr(module, "create_position_ids_from_input_ids") and hasattr(module, "word_embeddings")


def correct_positions(model: nn.Module) -> None:
    """Permanently. A sequence that runs alone gets just what it got before."""
    for name, module in model.named_modules():
        if "dynamic" in str(getattr(module, "rope_type", "")):
            module.register_forward_pre_hook(_reset_dynamic_rope, with_kwargs=True)
        elif _has_temperature(getattr(module, "self_attn", None)):
            module.forward = partial(_with_temperature, module)
        elif name.endswith("decoder.embed_positions"):
            module.register_forward_pre_hook(_looked_up, with_kwargs=True)
        elif counts_positions(module):
            module.register_forward_pre_hook(_counted, with_kwargs=True)
