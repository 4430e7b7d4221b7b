"""Preference recipes: from a trainer's loss and its settings to an objective."""

from collections.abc import Mapping
from typing import Any

from ltune.config.recipes.draft import Draft
from ltune.config.recipes.given import as_numbers
from ltune.errors import require

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo"}
_ARGUMENTS = {"beta": "beta", "label_smoothing": "label_smoothing", "rpo_alpha": "nll_weight"}


def guess_objective(recipe: dict[str, Any]) -> str:
    """The Handbook's recipes have the same names for DPO and ORPO, and differ in the script that runs."""
    if recipe.keys().isdisjoint({*_ARGUMENTS, "loss_type", "max_prompt_length"}) and "prefs" not in str(
        recipe.get("dataset_splits")
    ):
        return "next_token"
    names = f"{recipe.get('output_dir')} {recipe.get('hub_model_id')}".lower()
    return "orpo" if "orpo" in names and "loss_type" not in recipe else "dpo"


def preference_keys(recipe: dict[str, Any], objective: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The keys that differ from a supervised recipe of the Handbook's, and what is left out."""
    loss = recipe.get("loss_type", "sigmoid")
    loss = loss[0] if isinstance(loss, list) and len(loss) == 1 else loss
    require(
        str(loss) in _LOSSES and (objective == "dpo" or "loss_type" not in recipe),
        f"loss_type: {loss} has no counterpart. With DPO's script, ltune has sigmoid and ipo. Write others as a "
        "subclass of ltune.Pairwise, and remove loss_type to convert the rest.",
    )
    name = _LOSSES[loss] if objective == "dpo" else objective
    given = {theirs: ours for theirs, ours in _ARGUMENTS.items() if theirs in recipe}
    taken = {theirs: ours for theirs, ours in given.items() if name == "dpo" or theirs == "beta"}
    left_out = dict.fromkeys(given.keys() - taken.keys(), f"{name} does not use it")
    if "max_prompt_length" in recipe:
        left_out["max_prompt_length"] = "a long pair loses as little of its prompt's start as lets its answers fit"
    keys = {
        "objective": {"name": name, "beta": 0.1} | {ours: recipe[theirs] for theirs, ours in taken.items()},
        "data.train_on": "responses",
        "data.packing": False,
        "data.truncation": "left",
        "data.cutoff_len": recipe.get("max_length", 1024 if "dataset_mixture" in recipe else 512),
    }
    return keys, left_out


def pair_loss(draft: Draft, option: str, weights_option: str) -> dict[str, Any]:
    """The objective for a loss of TRL's DPOTrainer, or for a weighted sum of them."""
    names = draft.recipe.names(option, "sigmoid")
    weights = draft.recipe.take(weights_option, [1] * len(names), as_numbers)
    require(len(weights) == len(names), f"{weights_option} has {len(weights)} entries for {len(names)} losses.")
    losses = dict(zip(names, weights, strict=True))
    nll = {"nll_weight": losses.pop("sft")} if losses.keys() == {"sigmoid", "sft"} else {}
    require(
        losses in ({name: 1} for name in _LOSSES),
        f"{option}: {', '.join(names)} has no counterpart{' with these weights' * (set(losses.values()) != {1})}. "
        "ltune has sigmoid, ipo, and sigmoid with any weight of sft. Write others as a subclass of ltune.Pairwise, "
        f"and remove {option} to convert the rest.",
    )
    return {"name": _LOSSES[next(iter(losses))]} | nll


def set_objective(
    draft: Draft, objective: dict[str, Any], options: Mapping[str, Mapping[str, str]], keeps_dropout: bool = False
) -> None:
    """`options` has, for an objective, the trainer's name for each further argument."""
    named = {ours: draft.recipe.number(theirs) for ours, theirs in options.get(objective["name"], {}).items()}
    draft.keys["objective"] = objective | {name: value for name, value in named.items() if value is not None}
    for prefix in ("data.train_on", "data.packing"):
        draft.drop(prefix, "it is for supervised training")
    if draft.keys.get("model.lora.dropout") and not keeps_dropout:
        draft.drop("model.lora.dropout", "dropout is off for preferences there")
    if objective["name"] == "kto":
        draft.differences["KTO's baseline"] = "ltune takes it over the whole update, not over each micro-batch"


def compare_with_trl(draft: Draft) -> None:
    """Name what TRL's trainers, which Axolotl runs too, compute otherwise than ltune."""
    objective = draft.keys["objective"]
    if objective["name"] == "orpo":
        draft.differences["ORPO's NLL term"] = "ltune takes it over the chosen answer, and TRL over its prompt too"
    if objective["name"] == "simpo" and (alpha := draft.recipe.number("cpo_alpha", 1.0)):
        draft.left_out["cpo_alpha"] = f"ltune's SimPO has no NLL term, whose weight is {alpha} there"
    if objective.get("label_smoothing"):
        draft.differences["label smoothing"] = "ltune applies it, as TRL once did. TRL 1.20 ignores it under sigmoid"


def check_objective(draft: Draft, option: str) -> None:
    """For recipes that state their objective."""
    stated = draft.keys.get("objective", {"name": "next_token"})["name"]
    require(
        draft.objective in (None, stated, {"ipo": "dpo"}.get(stated)),
        f"The recipe's {option} makes it one of {stated}, not {draft.objective}. Remove --objective.",
    )
