"""Keys that earlier runs do not have, and what they amount to for such a run."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ltune.config.root import Config

BEFORE_THESE_KEYS: dict[str, Any] = {
    "model.load_as": "causal_lm",
    "model.quantization.experts": False,
    "data.rules": 1,
    "optimizer.warmup_from_zero": True,
}
"""How a run went whose config and checkpoints lack them. A new run settles each one, and writes it down."""


def as_it_began(config: Config, settings: Mapping[str, Any]) -> Config:
    """Where the config says auto, it gets the choice of the run that has these settings."""
    model, data, optimizer, began = config.model, config.data, config.optimizer, BEFORE_THESE_KEYS | dict(settings)
    if model.load_as == "auto":
        model = replace(model, load_as=began["model.load_as"])
    if (quantization := model.quantization) and quantization.experts == "auto":
        experts = quantization.packs_experts and began["model.quantization.experts"]
        model = replace(model, quantization=replace(quantization, experts=experts))
    if data.rules == "auto":
        data = replace(data, rules=began["data.rules"])
    if optimizer.warmup_from_zero == "auto":
        optimizer = replace(optimizer, warmup_from_zero=began["optimizer.warmup_from_zero"])
    if optimizer.lr == "auto":
        optimizer = replace(optimizer, lr=began["optimizer.lr"])
    return replace(config, model=model, data=data, optimizer=optimizer)
