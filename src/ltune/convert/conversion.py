"""From another trainer's recipe to an ltune config that trains the same way, that trainer's defaults included."""

from collections import Counter
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ltune.convert.draft import Draft
from ltune.convert.foreign import OPTIONS, SYSTEMS, TABLES
from ltune.convert.given import Given
from ltune.convert.lookups import Row
from ltune.convert.system import System
from ltune.convert.systems.pooled import DATA_NAMES
from ltune.convert.table import NO_COUNTERPART, another_method, is_among
from ltune.errors import UserError, did_you_mean, require


def detect_system(recipe: dict[str, Any]) -> str:
    names = recipe.keys()
    if "base_model" in names:
        return "axolotl"
    if names & {"dataset_name", "datasets"} and not names & DATA_NAMES:
        return "handbook" if "chat_template" in names else "trl"  # the Handbook's scripts are TRL's, with that name too
    own = TABLES["llamafactory"].options.keys() - OPTIONS.keys() - TABLES["trl"].options.keys()
    if names & {*own, "train_dataset"}:
        return "llamafactory"
    require(
        "compute_environment" not in names,
        "This configures Accelerate's launcher. Convert the recipe that it ran, with its num_processes as --devices.",
    )
    votes = Counter(system for name in recipe if name in OPTIONS and (system := OPTIONS[name].system))
    ranked = votes.most_common(2)
    require(
        ranked and (len(ranked) == 1 or ranked[0][1] > ranked[1][1]),
        f"The recipe's names do not tell which trainer it is for. Add --system with one of {', '.join(SYSTEMS)}.",
    )
    return ranked[0][0]


def _check_names(system: System, recipe: Given) -> None:
    from transformers import TrainingArguments

    general = [option.name for option in fields(TrainingArguments)]
    names = [*recipe.values, *sorted(map(str, recipe.blank))]
    unknown = [name for name in names if not system.knows(name) and name not in general]
    if unknown and not system.is_open:
        hint = did_you_mean(unknown[0], [*system.options, *general]) if len(unknown) == 1 else ""
        raise UserError(
            f"ltune knows no option {', '.join(unknown)} of {system.title}.{hint} "
            "If that is for a method that ltune lacks, the rest would train by another. Otherwise, mend or remove it."
        )


def _check_method(system: System, recipe: Given) -> None:
    for names, method in system.methods.items():
        for name in recipe.values:
            if is_among(name, names) and not system.is_neutral(name, recipe.take(name)):
                raise another_method(name, method)


def _account_for_the_rest(system: System, draft: Draft) -> None:
    """Every name that nothing has read is reported, unless it asks for what ltune does anyway."""
    for name, value in draft.recipe.unread().items():
        reason = next((why for names, why in system.unmatched.items() if is_among(name, names)), None)
        is_judged = reason or name in system.options or name in system.neutral
        if name in draft.left_out or (is_judged and system.is_neutral(name, value)):
            continue
        if reason or name in system.options:
            draft.left_out[name] = reason or "it has no effect beside the recipe's other values"
        elif is_among(name, system.speed):
            draft.speed.append(name)
        elif is_among(name, system.records):
            draft.records.append(name)
        else:
            unset = system.options.keys() - draft.recipe.values.keys()
            meant = get_close_matches(name, unset, 1, 0.8) if system.is_open else []  # the others refuse a typo
            draft.left_out[name] = f"{NO_COUNTERPART}. Did you mean {meant[0]}?" if meant else NO_COUNTERPART
    for place, hint in draft.recipe.unread_inside():
        draft.left_out.setdefault(place, f"{NO_COUNTERPART}.{hint}" if hint else NO_COUNTERPART)


def convert(
    recipe: dict[str, Any],
    system: str,
    devices: int | None = None,
    objective: str | None = None,
    folder: Path = Path(),
    stand_in: Row | None = None,
    teacher: str | None = None,
) -> Draft:
    """`Draft` describes the arguments. Its `config` is the result, and its `report` tells the user the rest."""
    table = TABLES[system]
    require(objective != "contrastive" or system == "llara", "--objective contrastive is for a recipe of LLARA's.")
    given = Given(recipe, table.defaults)
    table.check(given)
    _check_method(table, given)
    _check_names(table, given)
    draft = Draft(table.title, table.options, given, devices, objective, folder, stand_in, teacher)
    for name in given.defaults | given.values:
        if (option := table.options.get(name)) and option.convert:
            draft.keys[option.key] = given.take(name, read=option.convert)
    table.read(draft)
    require(not teacher or "teacher" in draft.keys.get("objective", ()), "--teacher is for a recipe of distillation.")
    _account_for_the_rest(table, draft)
    return draft
