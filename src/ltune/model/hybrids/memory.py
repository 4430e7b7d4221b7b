"""What a recurrent layer keeps for the backward pass, in the place of attention."""

from typing import Any

import torch

from ltune.model.hybrids.delta_rule import CHUNK_SIZES


def recurrence_bytes(text: Any, dtype: torch.dtype, is_fused: bool, trains_all: bool) -> int:
    """For one token, from the language model's config. Only LFM2's convolutions and gated delta layers are known."""
    size = dtype.itemsize
    if hasattr(text, "conv_L_cache"):
        return size * text.hidden_size * (7 if trains_all else 6)
    if not (heads := getattr(text, "linear_num_value_heads", 0)):
        return 0
    key, value, chunk = text.linear_key_head_dim, text.linear_value_head_dim, max(CHUNK_SIZES)
    convolved = (2 * text.linear_num_key_heads * key + heads * value) * (2 if trains_all else 1)
    in_rule = heads * (2 * key + value + key * value // chunk + 4 * chunk) * (2 if dtype == torch.bfloat16 else 4)
    gated_norm = heads * value * (3 * size if is_fused else 16 + 2 * size)
    return size * (text.hidden_size + convolved) + in_rule + gated_norm
