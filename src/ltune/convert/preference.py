"""Preference recipes: from a trainer's loss and its settings to an objective."""

import re
from collections.abc import Mapping
from typing import Any

from ltune.config.parts import is_path
from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_numbers
from ltune.convert.table import another_method
from ltune.errors import require

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo"}
_OTHER_SCRIPTS = ("cpo", "bco", "xpo", "ppo", "grpo", "rloo", "gkd", "nash", "online", "reward", "rm", "prm")


def named_script(recipe: Given) -> str:
    """Scripts share their options, so a recipe may differ from DPO's by nothing but what it calls its output."""
    for option in ("hub_model_id", "output_dir", "run_name"):
        for word in reversed(re.findall("[a-z]+", str(recipe.values.get(option)).lower())):
            require(
                word not in _OTHER_SCRIPTS,
                f"By its {option}, this is a recipe of {word}, and of no method for preferences that ltune has. "
                "If it is not, say what it is with --objective.",
            )
            if word in ("dpo", "orpo", "simpo", "kto"):
                return word
    return "dpo"


def refuse_terms(draft: Draft, method: str, **terms: str) -> None:
    """`terms` are options that add to the loss there, each with what it adds."""
    for name, term in terms.items():
        if draft.recipe.number(name):
            raise another_method(name, f"{method} with {term}")


def pair_loss(draft: Draft, option: str, weights_option: str) -> dict[str, Any]:
    """The objective for a loss of TRL's DPOTrainer, or for a weighted sum of them."""
    names = draft.recipe.names(option, "sigmoid")
    weights = draft.recipe.one_each(weights_option, len(names), "losses", 1, as_numbers)
    losses = dict(zip(names, weights, strict=True))
    nll = {"nll_weight": losses.pop("sft")} if losses.keys() == {"sigmoid", "sft"} else {}
    name = next(iter(losses), "")
    weighted = "" if set(losses.values()) == {1} else " with these weights"
    require(
        losses == {name: 1} and (name in _LOSSES or is_path(name)),
        f"{option}: {', '.join(names)} has no counterpart{weighted}. "
        "ltune has sigmoid, ipo, and sigmoid with any weight of sft. Write this loss as a subclass of ltune.Pairwise, "
        f"and set {option} to its dotted path.",
    )
    return {"name": _LOSSES.get(name, name)} | nll


def set_objective(
    draft: Draft, objective: dict[str, Any], options: Mapping[str, Mapping[str, str]], keeps_dropout: bool = False
) -> None:
    """`options` has, for an objective, the trainer's name for each further argument."""
    named = {ours: draft.recipe.number(theirs) for ours, theirs in options.get(objective["name"], {}).items()}
    draft.keys["objective"] = objective | {name: value for name, value in named.items() if value is not None}
    if "rpo_alpha" in draft.options and objective["name"] != "dpo":
        refuse_terms(draft, objective["name"], rpo_alpha="an NLL term")
    for prefix in ("data.train_on", "data.packing"):
        draft.drop(prefix, "it is for supervised training")
    if draft.keys.get("model.lora.dropout") and not keeps_dropout:
        draft.drop("model.lora.dropout", "dropout is off for this method there")
    if draft.keys.get("model.lora.dropout") and objective["name"] == "grpo":
        del draft.keys["model.lora.dropout"]
        draft.differences["dropout"] = "ltune trains the very model that samples, and so without dropout"
    if objective["name"] == "kto":
        draft.differences["KTO's baseline"] = "ltune takes it over the whole update, not over each micro-batch"


def compare_with_trl(draft: Draft) -> None:
    """Name what TRL's trainers, which Axolotl runs too, compute otherwise than ltune."""
    objective = draft.keys["objective"]
    if objective["name"] == "orpo":
        draft.differences["ORPO's NLL term"] = "ltune takes it over the chosen answer, and TRL over its prompt too"
    require(
        objective["name"] != "simpo" or not draft.recipe.number("cpo_alpha", 1.0),
        "cpo_alpha, which is 1 by default, adds an NLL term and makes this CPO-SimPO, a method that ltune does not "
        "have. A recipe of SimPO itself has cpo_alpha: 0.",
    )
    if objective.get("label_smoothing"):
        draft.differences["label smoothing"] = "ltune applies it, as TRL once did. TRL 1.20 ignores it under sigmoid"


def check_objective(draft: Draft, option: str) -> None:
    """For recipes that state their objective."""
    stated = draft.keys.get("objective", {"name": "next_token"})["name"]
    require(
        draft.objective in (None, stated, {"ipo": "dpo"}.get(stated)),
        f"The recipe's {option} makes it one of {stated}, not {draft.objective}. Remove --objective.",
    )
