"""From another trainer's recipe to an ltune config that trains the same way, that trainer's defaults included."""

from collections import Counter
from collections.abc import Callable, Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ltune.config.recipes.draft import Draft, Row
from ltune.config.recipes.foreign import OPTIONS, SYSTEMS, TABLES
from ltune.config.recipes.given import Given
from ltune.config.recipes.systems.pooled import DATA_NAMES
from ltune.config.recipes.table import NO_COUNTERPART, System, is_among
from ltune.config.schema import nest
from ltune.errors import UserError, did_you_mean, require

_SECTION_ORDER = (
    *("output_dir", "seed_everything", "objective", "model", "tokenizer"),
    *("data", "optimizer", "checkpoint", "export", "trainer"),
)
_FIRST = ("model.name_or_path", "data.train")


def detect_system(recipe: dict[str, Any]) -> str:
    names = recipe.keys()
    if "base_model" in names:
        return "axolotl"
    if names & {"dataset_name", "datasets"} and not names & DATA_NAMES:
        return "trl"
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


def _check_names(system: System, recipe: Given, other_names: Collection[str]) -> None:
    names = [*recipe.values, *sorted(map(str, recipe.blank))]
    unknown = [name for name in names if not system.knows(name) and name not in other_names]
    if unknown and not system.is_open:
        hint = did_you_mean(unknown[0], [*system.options, *other_names]) * (len(unknown) == 1)
        raise UserError(
            f"ltune knows no option {', '.join(unknown)} of {system.title}."
            + (hint or f" Remove {'them' if unknown[1:] else 'it'} to convert the rest.")
        )


def _no_counterpart(draft: Draft, name: str) -> str:
    """Where the trainer lets unknown names pass, this one may be misspelt."""
    unset = draft.system.options.keys() - draft.recipe.values.keys()
    meant = get_close_matches(name, unset, 1, 0.8) if draft.system.is_open else []
    return NO_COUNTERPART + "".join(f". Did you mean {option}?" for option in meant)


def _account_for_the_rest(draft: Draft) -> None:
    """Every name that nothing has read is reported, unless it asks for what ltune does anyway."""
    system = draft.system
    for name, value in draft.recipe.unread().items():
        reason = next((why for names, why in system.unmatched.items() if is_among(name, names)), None)
        is_judged = reason or name in system.options or name in system.neutral
        if name in draft.left_out or (is_judged and value in system.neutral.get(name, (False, "", [], {}))):
            continue
        if reason or name in system.options:
            draft.left_out[name] = reason or "it has no effect beside the recipe's other values"
        elif is_among(name, system.speed):
            draft.speed.append(name)
        elif is_among(name, system.records):
            draft.records.append(name)
        else:
            draft.left_out[name] = _no_counterpart(draft, name)
    for place, hint in draft.recipe.unread_inside():
        draft.left_out.setdefault(place, NO_COUNTERPART + (hint and f".{hint}"))


class Conversion:
    """`config` is the result, `left_out` says what has no counterpart and why, and `report` tells the user all."""

    def __init__(
        self,
        recipe: dict[str, Any],
        system: str,
        devices: int | None,
        other_names: Collection[str],
        base_of: Callable[[str, str], str | None],
        objective: str | None = None,
        first_row: Callable[[dict[str, Any]], Row | None] = lambda _: None,
        has_experts: Callable[[str, str], bool] = lambda *_: False,
        folder: Path = Path(),
    ) -> None:
        """`other_names` are known and have no counterpart. `Draft` describes the other arguments."""
        table = TABLES[system]
        given = Given(recipe, table.defaults)
        draft = self._draft = Draft(table, given, devices, objective, folder, base_of, has_experts, first_row)
        table.check(given)
        _check_names(table, given, other_names)
        for name in given.defaults | given.values:
            if name in table.options and (convert := table.options[name].convert):
                draft.keys[table.options[name].key] = given.take(name, read=convert)
        table.read(draft)
        _account_for_the_rest(draft)
        ordered = sorted(draft.keys, key=lambda key: (_SECTION_ORDER.index(key.partition(".")[0]), key not in _FIRST))
        self.config = nest({key: draft.keys[key] for key in ordered})
        self.left_out = draft.left_out | dict.fromkeys([*draft.speed, *draft.records], NO_COUNTERPART)

    def report(self) -> list[str]:
        """Names that are left out for one reason share a line."""
        draft, groups = self._draft, dict[tuple[str, str], list[str]]()
        for name, why in draft.left_out.items():
            groups.setdefault((why, name if why == NO_COUNTERPART else ""), []).append(name)
        lists = {"only tunes speed or memory there": draft.speed, "only concerns logs and files": draft.records}
        return [
            *draft.remarks,
            *(f"Differs in {name}: {how}." for name, how in draft.differences.items()),
            *(f"Left out {', '.join(names)}: {why}{'.' * (why[-1] != '?')}" for (why, _), names in groups.items()),
            *(f"Left out what {kind}: {', '.join(names)}." for kind, names in lists.items() if names),
        ]
