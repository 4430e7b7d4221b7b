"""The decoder layers that can be fused, each by the names of its parts. The defaults are Llama's.

    x += after_attention(attention(before_attention(x)))
    x += after_mlp(mlp(before_mlp(x)))

A family belongs here only if its `forward` does nothing else. The start-up check would miss what only long rows show,
such as a scale that grows with the position.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from torch import Tensor


class Family(NamedTuple):
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    norm: Literal["rms", "rms_offset", "layer"] = "rms"
    """`rms_offset` scales by 1 + its weight, and `layer` is a layer norm without weights."""

    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_norms: tuple[str, str, str] = ("q_norm", "k_norm", "v_norm")
    """Those of them that it has. Each spans one head or all, as its weight does."""
    clips: bool = False
    """It heeds its config's `clip_qkv`."""
    caps_scores: bool = False
    """It heeds its config's `attn_logit_softcapping`. Gemma 3 has that key too, and does not."""
    mixers: tuple[str, ...] = ()
    """Modules in the attention's place that run their own `forward`."""
    shares_keys: bool = False
    """Later layers take an earlier one's keys and values from `shared_kv_states`."""

    mlp: str = "mlp"
    """One that lacks these layers, such as a mixture of experts, runs its own `forward`."""
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    activation: str | None = "act_fn"
    """None is SiLU."""
    with_experts: Callable[[Any, Tensor, Tensor], Tensor] | None = None
    """The layer, x and its MLP's result -> what `after_mlp` reads."""
    finish: Callable[..., Tensor] | None = None
    """The layer, x and its further inputs for each token -> the layer's output."""


def _gemma4_experts(layer: Any, x: Tensor, dense: Tensor) -> Tensor:
    if not layer.enable_moe_block:
        return dense
    _, weights, chosen = layer.router(x)
    mixed = layer.experts(layer.pre_feedforward_layernorm_2(x), chosen, weights)
    return layer.post_feedforward_layernorm_1(dense) + layer.post_feedforward_layernorm_2(mixed)


def _gemma4_finish(layer: Any, x: Tensor, embedding: Tensor | None = None) -> Tensor:
    if embedding is not None:
        gated = layer.act_fn(layer.per_layer_input_gate(x[None])) * embedding
        x = x + layer.post_per_layer_input_norm(layer.per_layer_projection(gated))[0]
    return (x * layer.layer_scalar).to(x.dtype)


_LLAMA = Family()
_GEMMA2 = Family(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    norm="rms_offset",
)
_OLMO2 = _GEMMA2._replace(before_attention=None, before_mlp=None, norm="rms")
_QWEN3_5 = Family(norm="rms_offset", mixers=("linear_attn", "self_attn"))
_LFM2 = Family(
    before_attention="operator_norm",
    before_mlp="ffn_norm",
    output="out_proj",
    head_norms=("q_layernorm", "k_layernorm", "v_layernorm"),
    mixers=("conv",),
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    down="w2",
    activation=None,
)

FAMILIES = {
    "Gemma": Family(norm="rms_offset"),
    "Gemma2": _GEMMA2._replace(caps_scores=True),
    "Gemma3": _GEMMA2,
    "Gemma4Text": _GEMMA2._replace(norm="rms", shares_keys=True, with_experts=_gemma4_experts, finish=_gemma4_finish),
    "Lfm2": _LFM2,
    "Lfm2Moe": _LFM2,
    "Llama": _LLAMA,
    "Ministral": _LLAMA,
    "Mistral": _LLAMA,
    "Mixtral": _LLAMA,
    "Olmo": Family(norm="layer", clips=True),
    "Olmo2": _OLMO2,
    "Olmo3": _OLMO2,
    "Olmoe": Family(clips=True),
    "Phi3": Family(projections=("qkv_proj",), gate_up=("gate_up_proj",), activation="activation_fn"),
    "Qwen2": _LLAMA,
    "Qwen2Moe": _LLAMA,
    "Qwen3": _LLAMA,
    "Qwen3Moe": _LLAMA,
    "Qwen3_5": _QWEN3_5,
    "Qwen3_5Moe": _QWEN3_5,
}
"""By the name of transformers' class, without `DecoderLayer`."""


def family_of(layer: Any) -> Family | None:
    """FSDP makes a subclass. Remote code may have the same name, and do anything."""
    own = next(kind for kind in type(layer).__mro__ if "forward" in vars(kind))
    is_known = own.__module__.startswith("transformers.models.")
    return FAMILIES.get(own.__name__.removesuffix("DecoderLayer")) if is_known else None
