"""A form that builds runs from presets."""

from typing import Any

from ltune.config.presets import dataset_sources
from ltune.convert.draft import Draft
from ltune.convert.table import Option, as_attention, derived

TITLE = "a form that builds runs from presets"
OPTIONS = {
    **derived("model.name_or_path", "model_selection model_version_selection"),
    "flash_attention": Option("model.attention", as_attention),
    "lora_bias": Option("model.lora.bias"),
    "pad_value": Option("tokenizer.pad_token", lambda name: {"eos_token": "eos", "unk_token": "unk"}.get(name, name)),
    "pad_side": Option("tokenizer.padding_side"),
    "dataset_selection": Option("data.train", None),
    "dataset_seed": Option("data.seed"),
    "max_steps_id": Option("trainer.max_steps", None),
    "repo_id": Option("export.repo_id", None),
    "readme": Option("export.readme"),
}
KEYS = {"data.train_on": "all"}


def model(draft: Draft) -> str:
    name = "-".join(filter(None, map(draft.recipe.text, ("model_selection", "model_version_selection"))))
    return f"{name}-hf" if name == "meta-llama/Llama-2-7b" else name


def selection(draft: Draft) -> tuple[list[Any], list[Any]]:
    return dataset_sources(draft.recipe.text("dataset_selection"))
