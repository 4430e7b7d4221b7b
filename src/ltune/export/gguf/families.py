"""How llama.cpp describes a model of transformers: its architecture, settings and tensors.

llama.cpp takes much for granted about each architecture. A config that departs from that is refused, since the file
would load and compute something else.
"""

import importlib.util
import re
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ltune.errors import require

USE_CONVERTER = (
    "Clone https://github.com/ggml-org/llama.cpp, install its converter's requirements, and add --llama_cpp with the "
    "path of the checkout."
)
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_WRAPPERS = ("gemma3", "mistral3")
_TOWERS = ("vision_tower.", "multi_modal_projector.")
_OWN_NAME = re.compile(r"layers\.\d+\..*|\w+$")
"""A module's name without what PEFT, or a model with towers, puts before it."""
_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


class Family(NamedTuple):
    architecture: str
    """llama.cpp's name for it."""
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("default", "linear", "yarn")
    """Of rotary positions."""
    period: int = 0
    """One layer in so many sees the whole text, and the others a window. With 0, llama.cpp has no window."""
    layers_of_27b: int = 0
    """By its depth llama.cpp knows the one size whose attention is scaled by the model's width."""


_LLAMA = Family("llama", scalings=("default", "linear", "yarn", "llama3"))
_FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "gemma": Family("gemma", _GELU, ("default",)),
    "gemma2": Family("gemma2", _GELU, ("default",), period=2, layers_of_27b=46),
    "gemma3_text": Family("gemma3", _GELU, ("default", "linear"), period=6, layers_of_27b=62),
    "phi": Family("phi2", _GELU, ("default",)),
    "phi3": Family("phi3", scalings=("default", "longrope")),
}


class Layout:
    """A known model as llama.cpp wants it. Of one with towers, that is the language model alone."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config: Any = config.get_text_config()
        self._values = self.config.to_dict()
        self._family = _FAMILIES[self.config.model_type]
        self.architecture = self._family.architecture
        self._head_size = self._values.get("head_dim") or self.config.hidden_size // self.config.num_attention_heads
        self._rope = self.config.rope_parameters.get("full_attention", self.config.rope_parameters)

    @property
    def obstacle(self) -> str | None:
        """What llama.cpp would compute differently, or fail to load."""
        values, family, rope, name = self._values, self._family, self._rope, self.architecture
        activation = values.get("hidden_activation") or values["hidden_act"]
        width_of_head = self.config.hidden_size // self.config.num_attention_heads
        scalar = width_of_head if self.config.num_hidden_layers == family.layers_of_27b else self._head_size
        whole = [kind == "full_attention" for kind in values.get("layer_types") or ()]
        local_rope = self.config.rope_parameters.get("sliding_attention", {})
        is_tied = values.get("tie_word_embeddings")
        faults = {
            f"its activation is {activation}": activation not in family.activations,
            f"its rotary scaling is {rope['rope_type']}": rope["rope_type"] not in family.scalings,
            "its YaRN has settings of its own": rope["rope_type"] == "yarn"
            and any(rope.get(key) not in (None, plain) for key, plain in _PLAIN_YARN.items()),
            "its windowed layers have rotary scaling": local_rope.get("rope_type", "default") != "default",
            "its windowed layers are not the usual ones": family.period
            and whole != [(layer + 1) % family.period == 0 for layer in range(len(whole))],
            "its attention has a scale of its own": values.get("query_pre_attn_scalar", scalar) != scalar,
            "its attention looks both ways": values.get("use_bidirectional_attention"),
            "its attention has biases or norms of its own": values.get("qk_layernorm")
            or (name != "llama" and values.get("attention_bias")),
            "its heads do not add up to its width": name in ("qwen2", "phi2", "phi3")
            and self._head_size != width_of_head,
            "its logits are not capped as usual": bool(values.get("attn_logit_softcapping")) != (name == "gemma2")
            or (name == "gemma2" and not values["final_logit_softcapping"]),
            "its output layer is not its embeddings": name in ("gemma", "gemma2") and not is_tied,
            "its output layer is its embeddings": name == "phi2" and is_tied,
        }
        return next((fault for fault, is_found in faults.items() if is_found), None)

    @property
    def context(self) -> int:
        """The most tokens that llama.cpp treats as the model does. Without windows, that is one window."""
        is_windowed = "sliding_attention" in (self._values.get("layer_types") or ["sliding_attention"])
        window = is_windowed and not self._family.period and self._values.get("sliding_window")
        return min(window or self.config.max_position_embeddings, self.config.max_position_embeddings)

    def settings(self) -> dict[str, int | float | str]:
        """The file's keys, without the architecture's name before them. Each value has the type that it is read as."""
        config, rope, values = self.config, self._rope, self._values
        settings: dict[str, int | float | str] = {
            "vocab_size": config.vocab_size,
            "context_length": self.context,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": self._head_size,
            "attention.value_length": self._head_size,
            "rope.dimension_count": int(self._head_size * rope.get("partial_rotary_factor", 1)),
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if self.architecture == "phi2":
            settings["attention.layer_norm_epsilon"] = float(config.layer_norm_eps)
        else:
            settings["attention.layer_norm_rms_epsilon"] = float(config.rms_norm_eps)
        if self._family.period:
            settings["attention.sliding_window"] = config.sliding_window
        if local_rope := config.rope_parameters.get("sliding_attention"):
            settings["rope.freq_base_swa"] = float(local_rope["rope_theta"])
        settings |= {
            key: float(values[key]) for key in ("attn_logit_softcapping", "final_logit_softcapping") if values.get(key)
        }
        if rope["rope_type"] in ("linear", "yarn"):
            settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        if rope["rope_type"] in ("yarn", "longrope"):
            settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        if rope["rope_type"] == "longrope":
            settings["rope.scaling.attn_factor"] = float(ROPE_INIT_FUNCTIONS["longrope"](config)[1])
        return settings

    def rotary_factors(self) -> dict[str, Tensor]:
        """llama.cpp divides each frequency by these."""
        rope = self._rope
        if rope["rope_type"] == "llama3":
            unscaled = rope["rope_theta"] ** -(torch.arange(0, self._head_size, 2) / self._head_size)
            return {"rope_freqs.weight": unscaled / ROPE_INIT_FUNCTIONS["llama3"](self.config)[0]}
        lengths = ("long", "short") if rope["rope_type"] == "longrope" else ()
        return {f"rope_factors_{length}.weight": torch.tensor(rope[f"{length}_factor"]) for length in lengths}

    @cached_property
    def _names(self) -> Any:
        import gguf

        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        return gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)

    def name(self, key: str) -> str | None:
        """llama.cpp's for a weight or a bias of the language model."""
        if any(tower in key for tower in _TOWERS):
            return None
        module, _, kind = key.rpartition(".")
        own = _OWN_NAME.findall(module)[0]
        # The library knows no output layer for Gemma, which an adapter may change all the same.
        name = "output" if own == "lm_head" else self._names[f"model.{own}"]
        return f"{name}.{kind}"

    def converted(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor whose first dimension is the layer's output."""
        return self._changed(name, tensor, (2, self._head_size // 2), 1)

    def restored(self, name: str, tensor: Tensor) -> Tensor:
        """The inverse of `converted`."""
        return self._changed(name, tensor, (self._head_size // 2, 2), -1)

    def _changed(self, name: str, tensor: Tensor, head: tuple[int, int], offset: int) -> Tensor:
        if self.architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # transformers rotates a head's first half with its second, and llama.cpp rotates neighbours.
            return tensor.unflatten(0, (-1, *head)).transpose(1, 2).flatten(0, 2)
        is_offset = self.architecture.startswith("gemma") and name.endswith("norm.weight")
        return tensor.float() + offset if is_offset else tensor


def short_context(config: PreTrainedConfig) -> int | None:
    """LongRoPE rotates longer texts differently. llama.cpp goes by its server's context, not by the text's length."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def layout_of(config: PreTrainedConfig, remedy: str = USE_CONVERTER) -> Layout:
    """`remedy` is for a family that ltune does not know."""
    text = config.get_text_config()
    require(
        text.model_type in _FAMILIES and (text is config or config.model_type in _WRAPPERS),
        f"ltune does not know how GGUF holds a {config.model_type} model. {remedy}",
    )
    layout = Layout(config)
    require(
        not layout.obstacle,
        f"llama.cpp would not run this {config.model_type} model as it was trained: {layout.obstacle}. "
        "Use --format merged, and another server.",
    )
    require(importlib.util.find_spec("gguf"), "GGUF needs the gguf package. Run `pip install gguf`.")
    return layout
