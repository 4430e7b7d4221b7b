"""The Alignment Handbook, and SimPO's repository, which is built on it.

Its recipes with `dataset_mixer` ran scripts of its own. The later ones run TRL's, with a template and a mixture added.
"""

from contextlib import suppress
from typing import Any

from ltune.convert.draft import Draft
from ltune.convert.given import as_list
from ltune.convert.preference import named_script, pair_loss, refuse_terms, set_objective
from ltune.convert.sampling import SCRIPTS
from ltune.convert.sources import Source, is_file, kept_columns, source
from ltune.convert.systems import trl
from ltune.convert.table import Option, another_method, as_attention, as_dtype, as_modules, derived
from ltune.errors import UserError, did_you_mean, require

TITLE = "the Alignment Handbook"
OPTIONS = {
    "model_revision": Option("model.revision", str),
    "base_model_revision": Option("model.revision", None),
    "model_code_revision": Option("model.code_revision", str),
    **dict.fromkeys(("dtype", "torch_dtype"), Option("model.dtype", as_dtype)),
    "use_flash_attention_2": Option("model.attention", as_attention),
    "use_peft": Option("model.lora", None),
    "lora_target_modules": Option("model.lora.target_modules", as_modules),
    "lora_modules_to_save": Option("model.lora.modules_to_save", as_list),
    "use_bnb_nested_quant": Option("model.quantization.double_quant"),
    "tokenizer_name_or_path": Option("tokenizer.name_or_path"),
    "chat_template": Option("tokenizer.chat_template"),
    **derived("data.train", "dataset_mixer dataset_mixture dataset_splits dataset_configs"),
    **derived("data.train", "dataset_config dataset_train_split"),
    "dataset_test_split": Option("data.val", None),
    **derived("data.columns", "dataset_text_field text_column"),
    **derived("data.train_on", "assistant_only_loss completion_only_loss"),
    "max_train_samples": Option("data.max_train_examples"),
    "max_eval_samples": Option("data.max_val_examples"),
    "truncation_side": Option("data.truncation"),
    "max_prompt_length": Option("data.truncation", None),
    **derived("objective", "beta loss_type label_smoothing rpo_alpha gamma gamma_beta_ratio sft_weight"),
}
KEYS = {
    "model.lora.r": 16,
    "model.lora.alpha": 32,
    "model.lora.dropout": 0.05,
    "model.lora.target_modules": None,
    "data.train_on": "all",
    "data.packing": True,
}
_OF_SIMPO = ("gamma_beta_ratio", "gamma", "sft_weight")
_OF_PAIRS = ("beta", "loss_type", "label_smoothing", "rpo_alpha", "max_prompt_length")
_MIXTURE_NAMES, _DATASET_NAMES = ("datasets", "seed", "test_split_size"), ("id", "config", "split", "columns", "weight")


def mixer(draft: Draft) -> tuple[list[Source], list[Source]]:
    recipe, train, val = draft.recipe, [], []
    fractions = recipe.take("dataset_mixer")
    subsets = recipe.one_each("dataset_configs", len(fractions), "datasets")
    for split in recipe.listed("dataset_splits", "train,test"):
        require("train" in split or "test" in split, f"dataset_splits: {split} has neither train nor test in its name.")
        for (path, fraction), subset in zip(fractions.items(), subsets, strict=True):
            if "train" in split:
                train.append(source(path, subset=subset, split=split, fraction=fraction))
            elif is_file(path):
                draft.left_out[f"the split {split} of {path}"] = "a file has no splits. Set data.val_size"
            else:
                val.append(source(path, subset=subset, split=split))
    if column := recipe.text("text_column"):
        draft.keys["data.columns"] = {"text": column}
    return train, val


def dataset(draft: Draft) -> tuple[list[Source], list[Source]]:
    trl.read_data(draft)
    return draft.keys["data.train"], draft.keys.get("data.val", [])


def mixture(draft: Draft) -> tuple[list[Source], list[Source]]:
    whole = draft.recipe.take("dataset_mixture")
    draft.keys["data.seed"] = whole.get("seed", 0)
    draft.put("data.val_size", whole.get("test_split_size"))
    require(whole.get("datasets"), "dataset_mixture needs a list of datasets.")
    for entry in (whole, *whole["datasets"]):
        names = _MIXTURE_NAMES if entry is whole else _DATASET_NAMES
        for name in entry:
            require(name in names, f"dataset_mixture has no option {name}.{did_you_mean(name, names)}")
    sources = []
    for entry in whole["datasets"]:
        require(entry.get("id"), "dataset_mixture: each dataset needs an id.")
        columns = kept_columns(draft, entry["id"], entry.get("columns") or [])
        if entry.get("weight") not in (None, 1):
            draft.differences["the weights"] = "ltune takes a dataset's first rows, and the Handbook a random sample"
        options = {"subset": entry.get("config"), "split": entry.get("split"), "fraction": entry.get("weight")}
        sources.append(source(entry["id"], **options, columns=columns))
    return sources, []


def _guess_script(draft: Draft) -> str:
    recipe = draft.recipe
    if any(name in recipe for name in _OF_SIMPO):
        require(draft.objective in (None, "simpo"), "The recipe has options of SimPO. Remove --objective.")
        return "simpo"
    if draft.objective:
        return draft.objective
    data = f"{recipe.values.get('dataset_splits')} {recipe.values.get('dataset_mixture')}"
    names = {name for name in _OF_PAIRS if recipe.values.get(name) not in (None, "nll", "chunked_nll", "dft")}
    is_paired = names or any(word in data for word in ("prefs", "'rejected'"))
    return named_script(recipe) if is_paired else "next_token"


def _simpo(draft: Draft) -> dict[str, Any]:
    """Its first recipes give the margin itself, and later ones its ratio to beta."""
    recipe = draft.recipe
    if (loss := recipe.text("loss_type", "sigmoid")) != "sigmoid":
        raise another_method("loss_type", f"SimPO with a {loss} loss")
    refuse_terms(draft, "SimPO", sft_weight="an NLL term", label_smoothing="label smoothing")
    require("gamma" not in recipe or "gamma_beta_ratio" not in recipe, "Keep one of gamma and gamma_beta_ratio.")
    beta = recipe.number("beta", 2.0)
    return {"beta": beta, "gamma": recipe.number("gamma", round(beta * recipe.number("gamma_beta_ratio", 0.25), 12))}


def _preferences(draft: Draft, script: str, is_trls: bool) -> None:
    recipe = draft.recipe
    objective = {"name": script, "beta": recipe.number("beta", 0.1)}
    if script == "dpo":
        objective |= pair_loss(draft, "loss_type", "loss_weights")
    elif script == "simpo":
        objective |= _simpo(draft)
    else:
        require(
            "loss_type" not in recipe, "loss_type is for DPO, and the recipe is taken for ORPO. Add --objective dpo."
        )
    set_objective(draft, objective, trl.ARGUMENTS)
    draft.keys |= {"data.train_on": "responses", "data.packing": False, "data.truncation": "left"}
    draft.keys["data.cutoff_len"] = recipe.number("max_length", 1024 if is_trls else 512)
    draft.leave_out("max_prompt_length", "a long pair loses as little of its prompt's start as lets its answers fit")
    with suppress(UserError):
        if is_trls and isinstance(draft.first_row(draft.keys["data.train"][0]).get("chosen"), str):
            trl.as_text_alone(draft)
    if not draft.objective:
        draft.remarks.append(f"It is taken for a recipe of {objective['name']}. --objective says otherwise.")


def read_objective(draft: Draft) -> None:
    """A recipe does not name its script."""
    recipe, keys, script = draft.recipe, draft.keys, _guess_script(draft)
    require(
        script not in ("kto", *SCRIPTS), f"{draft.title} has no script for {script}. If it ran TRL's, add --system trl."
    )
    if is_trls := "dataset_mixture" in recipe or ("dataset_name" in recipe and "dataset" not in recipe):
        keys["data.packing"] = recipe.flag("packing", False)
        keys.setdefault("data.cutoff_len", trl.DEFAULTS["max_length"])
        if "learning_rate" not in recipe:
            keys["optimizer.lr"] = trl.DEFAULTS["learning_rate"] if script == "next_token" else trl.PREFERENCE_LR
    if script != "next_token":
        _preferences(draft, script, is_trls)
    elif is_trls:
        trl.supervised(draft, trl.first_row(draft))
    else:
        draft.leave_out(" ".join(_OF_PAIRS), "it is for preferences")
