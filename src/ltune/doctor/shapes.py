"""The architectures of the random models."""

from typing import Any


def _shape(
    kind: str, layers: int, hidden: int, inner: int, heads: tuple[int, int, int], vocabulary: int
) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": kind, **sizes, **attention, "tie_word_embeddings": hidden < 4096}


SMALL = _shape("llama", 2, 128, 512, (2, 1, 64), 1024)
MIXTURE = SMALL | {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
OUTLIERS: dict[str, Any] = SMALL | {
    "attention_bias": True,
    "tie_word_embeddings": False,
    "rope_parameters": {"rope_theta": 1e6},
}
"""For `add_outliers`."""
NAMED = {
    "135M": _shape("llama", 30, 576, 1536, (9, 3, 64), 49_152),
    "0.6B": _shape("qwen3", 28, 1024, 3072, (16, 8, 128), 151_936),
    "4B": _shape("qwen3", 36, 2560, 9728, (32, 8, 128), 151_936),
    "8B": _shape("qwen3", 36, 4096, 12_288, (32, 8, 128), 151_936),
}
"""Those of SmolLM2-135M, and of Qwen3 in three sizes."""
