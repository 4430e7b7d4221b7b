"""Checkpoints that wrap a language model with towers for images or sound.

They are loaded whole, so that an adapter's keys are the checkpoint's and a merged model can still see. A tower is
never quantized, and trains only where a key says so.
"""

import re
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from ltune.config import ModelConfig
from ltune.images.families import FAMILIES


def is_wrapper(architecture: PreTrainedConfig) -> bool:
    """A language model that was saved without its towers may still have its wrapper's config."""
    if "text_config" not in architecture.sub_configs or architecture.is_encoder_decoder:
        return False
    whole = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(architecture), None)
    saved_as = architecture.architectures or []
    return bool(whole) and not any(name.endswith("ForCausalLM") and name != whole.__name__ for name in saved_as)


def auto_class(options: ModelConfig, architecture: PreTrainedConfig) -> Any:
    whole = options.load_as != "causal_lm" and is_wrapper(architecture)
    return AutoModelForImageTextToText if whole else AutoModelForCausalLM


def _name(model: nn.Module, part: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is part)


def decoder_name(model: PreTrainedModel) -> str:
    """Of the part that turns tokens into hidden states."""
    if model.base_model is not model and "text_config" not in model.config.sub_configs:
        return _name(model, model.base_model)
    path = _name(model, model.get_input_embeddings())
    while not isinstance(model.get_submodule(path), PreTrainedModel):
        path = path.rpartition(".")[0]
    return path


def tower_names(model: PreTrainedModel, options: ModelConfig) -> list[str]:
    """The outermost modules that are neither the decoder nor the head."""
    if auto_class(options, model.config) is AutoModelForCausalLM:
        return []
    text = [f"{name}." for name in (decoder_name(model), _name(model, model.get_output_embeddings()))]
    others = {
        name
        for name, _ in model.named_modules()
        if name and not any(part.startswith(f"{name}.") or name.startswith(part) for part in text)
    }
    return sorted(name for name in others if name.rpartition(".")[0] not in others)


def projector_names(model: PreTrainedModel) -> list[str]:
    """They may lie inside a tower."""
    family = FAMILIES.get(model.config.model_type)
    return [name for name, _ in model.named_modules() if family and re.fullmatch(family.projectors, name)]


def tower_parameters(model: PreTrainedModel, options: ModelConfig) -> set[nn.Parameter]:
    return {p for name in tower_names(model, options) for p in model.get_submodule(name).parameters()}


def within(names: list[str]) -> str:
    """A regular expression for these modules and all that they hold."""
    return rf"({'|'.join(map(re.escape, names))})(\..*)?"
