"""`optimizer.lr: auto`: the objective's own learning rate, or else by the width rule of Tinker's cookbook."""

import logging
import math
from dataclasses import replace

import peft

from ltune.config import Config, ModelConfig
from ltune.config.parts import is_path
from ltune.errors import require
from ltune.hub import load_architecture
from ltune.model.loading.adapter import adapter_folder
from ltune.model.planning.dimensions import Dimensions
from ltune.objectives.registry import build_objective

log = logging.getLogger(__name__)

_RATE, _WIDTH, _ALPHA = 5e-4, 2000, 32
"""The best rate of LoRA at this hidden size and this alpha, at any rank."""
_LLAMA, _QWEN = 0.78, 0.08
"""How steeply it falls with the hidden size."""
_LORA_OVER_FULL = 10
_WITHOUT_A_RULE = 2e-4


def _by_width(model: ModelConfig) -> tuple[float, str]:
    architecture = load_architecture(model)
    family, width = architecture.get_text_config().model_type, Dimensions.of(architecture).hidden
    is_qwen = family.startswith("qwen")
    borrowed = "" if is_qwen or family == "llama" else f", since {family} has none of its own"
    reason = f"{'Qwen' if is_qwen else 'Llama'}'s rule at hidden size {width:,}{borrowed}"
    return _RATE * (_WIDTH / width) ** (_QWEN if is_qwen else _LLAMA), reason


def _alpha(model: ModelConfig) -> float:
    """That of a plain LoRA with the same scale. An adapter that goes on training has its own."""
    assert model.lora
    alpha, rank, is_rslora = model.lora.alpha, model.lora.r, model.lora.use_rslora
    if model.adapter and not model.adapter.merge:
        saved = peft.PeftConfig.from_pretrained(adapter_folder(model))
        require(
            isinstance(saved, peft.LoraConfig),
            f"model.adapter: {model.adapter.name_or_path} is not a LoRA adapter.",
            "model.adapter",
        )
        alpha, rank, is_rslora = saved.lora_alpha, saved.r, saved.use_rslora
    return alpha * math.sqrt(rank) if is_rslora else alpha


def _outside_the_rule(config: Config) -> str | None:
    """It was found for AdamW, with one rate, on pretrained weights."""
    name = config.optimizer.name
    if is_path(name) or "adamw" not in name:
        return f"optimizer.name: {name}"
    if config.optimizer.lora_plus_ratio not in (None, 1):
        return "optimizer.lora_plus_ratio"
    if config.model.from_scratch:
        return "model.from_scratch"
    return None if Dimensions.of(load_architecture(config.model)).hidden else "a model that states no hidden size"


def _choose(config: Config) -> tuple[float, str]:
    own = build_objective(config).learning_rate
    if setting := _outside_the_rule(config):
        return own or _WITHOUT_A_RULE, f"there is no rule for {setting}; `ltune sweep` can find a better one"
    rate, reason = (own, f"the usual one for {config.objective_part.name}") if own else _by_width(config.model)
    if not config.model.lora:
        return rate / _LORA_OVER_FULL, f"{reason}; a tenth of it, as all weights train"
    if own or (alpha := _alpha(config.model)) == _ALPHA:
        return rate, reason
    # The adapter is alpha times a product of two matrices, and Adam moves each of them at the learning rate.
    factor = math.sqrt(_ALPHA / alpha)
    return rate * factor, f"{reason}; times {factor:.2g} for the scale of alpha {alpha:.3g}"


def with_learning_rate(config: Config) -> Config:
    """With a number in the place of `auto`, which is told with its reasons."""
    if config.optimizer.lr != "auto":
        return config
    rate, reason = _choose(config)
    rate = float(f"{rate:.3g}")
    log.info(f"LR          optimizer.lr: auto comes to {rate:g} ({reason})")
    return replace(config, optimizer=replace(config.optimizer, lr=rate))
