"""The models whose images ltune can train on, and how each differs from putting features in the place of tokens."""

from typing import NamedTuple

from transformers import PreTrainedConfig

from ltune.config import ModelConfig
from ltune.hub import load_architecture


class Family(NamedTuple):
    projectors: str
    """A regular expression for the modules between the tower and the language model, in the order of their outputs."""
    has_mrope: bool = False
    """An image's tokens are placed by row and column, and take fewer positions than there are tokens."""
    is_two_way: bool = False
    """The tokens of an image all attend to each other."""


_IDEFICS = Family(r"model\.connector")
_QWEN = Family(r"model\.visual\.(merger|deepstack_merger_list\.\d+)", has_mrope=True)
_LLAVA = Family(r"model\.multi_modal_projector")
FAMILIES = {
    **dict.fromkeys(("idefics3", "smolvlm"), _IDEFICS),
    **dict.fromkeys(("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _QWEN),
    "gemma3": _LLAVA._replace(is_two_way=True),
    "mistral3": _LLAVA,
}
"""By their `model_type`."""


def has_tower(architecture: PreTrainedConfig) -> bool:
    """A language model that was saved without its tower may still have its wrapper's config."""
    is_alone = any(name.endswith("ForCausalLM") for name in architecture.architectures or ())
    return "vision_config" in architecture.sub_configs and not is_alone


def names_a_tower(options: ModelConfig) -> bool:
    """It reads the model's config, so ask only where the data leaves a doubt."""
    return bool(options.name_or_path) and has_tower(load_architecture(options))


def blindness(options: ModelConfig, architecture: PreTrainedConfig) -> str | None:
    """Why this model cannot be shown images."""
    if not has_tower(architecture):
        return f"the model, of the type {architecture.model_type}, has no vision tower"
    if architecture.model_type not in FAMILIES:
        return f"ltune cannot show images to {architecture.model_type}, only to {', '.join(FAMILIES)}"
    if options.load_as == "causal_lm":
        return "model.load_as: causal_lm leaves the model's vision tower out"
    return None
