"""The Alignment Handbook's DPO and ORPO recipes. They have the same names, and differ in the script that reads them."""

from typing import Any

from ltune.errors import require

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo"}
_ARGUMENTS = {"beta": "beta", "label_smoothing": "label_smoothing", "rpo_alpha": "nll_weight"}


def guess_objective(recipe: dict[str, Any]) -> str:
    if recipe.keys().isdisjoint({*_ARGUMENTS, "loss_type", "max_prompt_length"}) and "prefs" not in str(
        recipe.get("dataset_splits")
    ):
        return "next_token"
    names = f"{recipe.get('output_dir')} {recipe.get('hub_model_id')}".lower()
    return "orpo" if "orpo" in names and "loss_type" not in recipe else "dpo"


def preference_keys(recipe: dict[str, Any], objective: str) -> tuple[dict[str, Any], dict[str, str]]:
    """The keys that differ from a supervised recipe's, and what is left out."""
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
