"""A language model's sizes, for estimates. Where its layers differ, each size is the largest."""

from typing import NamedTuple

from transformers import PreTrainedConfig


class Dimensions(NamedTuple):
    layers: int
    hidden: int
    query_width: int
    """Of all heads together."""
    key_width: int
    inner: int
    """The MLP's width for one token, over all its active experts."""
    routed: int
    """The width of a router's input, and of each active expert's input and output. 0 without experts."""

    @classmethod
    def of(cls, architecture: PreTrainedConfig) -> "Dimensions":
        text = architecture.get_text_config()
        layers = list(text.per_layer_config) if getattr(text, "is_heterogeneous", False) else [text]

        def size(name: str) -> int:
            values = (getattr(layer, name, None) or 0 for layer in layers)
            return max(max(value) if isinstance(value, list) else value for value in values)

        hidden, heads = size("hidden_size"), size("num_attention_heads") or 1
        head = size("head_dim") or hidden // heads
        inner = size("moe_intermediate_size") or size("intermediate_size") or 4 * hidden
        key_heads, active = size("num_key_value_heads") or heads, size("num_experts_per_tok")
        routed = hidden * (1 + 2 * active) if active else 0
        return cls(text.num_hidden_layers, hidden, heads * head, key_heads * head, inner * (active or 1), routed)
