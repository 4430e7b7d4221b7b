"""`optimizer.lr: auto`: a learning rate from the model's width, by the rule of Tinker's cookbook."""

import logging
import math
from dataclasses import replace

import peft

from ltune import plugins
from ltune.config import Config, ModelConfig
from ltune.config.parts import PREFERENCES, is_path
from ltune.config.root import PREFERENCE_LR, SUPERVISED_LR
from ltune.errors import require
from ltune.hub import load_architecture
from ltune.model.dimensions import Dimensions
from ltune.model.loading.adapter import adapter_folder

log = logging.getLogger(__name__)

_RATE, _WIDTH, _ALPHA = 5e-4, 2000, 32
"""The best rate of LoRA at this hidden size and this alpha, at any rank."""
_LLAMA, _QWEN = 0.78, 0.08
"""How steeply it falls with the hidden size."""
_LORA_OVER_FULL = 10


def _by_width(model: ModelConfig) -> tuple[float, str]:
    architecture = load_architecture(model)
    family, width = architecture.get_text_config().model_type, Dimensions.of(architecture).hidden
    require(width, f"optimizer.lr: auto needs a hidden size, and {model.name_or_path} states none. Give a number.")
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
            isinstance(saved, peft.LoraConfig), f"model.adapter: {model.adapter.name_or_path} is not a LoRA adapter."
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
    return "model.from_scratch" if config.model.from_scratch else None


def _choose(config: Config) -> float:
    is_preference = plugins.objective_rows(config) in PREFERENCES
    if setting := _outside_the_rule(config):
        rate = PREFERENCE_LR if is_preference else SUPERVISED_LR
        log.warning(
            f"optimizer.lr: auto has no rule for {setting}, so the rate is the default, {rate:g}. "
            "Give a number, or find one with `ltune sweep`."
        )
        return rate
    rate, reason = (PREFERENCE_LR, "the usual one for preferences") if is_preference else _by_width(config.model)
    if not config.model.lora:
        rate, reason = rate / _LORA_OVER_FULL, f"{reason}; a tenth of it, as all weights train"
    elif not is_preference and (alpha := _alpha(config.model)) != _ALPHA:
        # The adapter is alpha times a product of two matrices, and Adam moves each of them at the rate.
        factor = math.sqrt(_ALPHA / alpha)
        rate, reason = rate * factor, f"{reason}; times {factor:.2g} for the scale of alpha {alpha:.3g}"
    rate = float(f"{rate:.3g}")
    log.info(f"Rate        optimizer.lr: auto comes to {rate:g} ({reason})")
    return rate


def with_rate(config: Config) -> Config:
    """With a number in the place of `auto`, which is told with its reasons."""
    if config.optimizer.lr != "auto":
        return config
    return replace(config, optimizer=replace(config.optimizer, lr=_choose(config)))
