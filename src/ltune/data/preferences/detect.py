"""Telling preference rows from their columns, and refusing them where the objective is of another kind."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from ltune.data.preferences.shape import PreferenceShape, is_whole_chat, unwrapped
from ltune.data.reading.rows import BadRow, column_key
from ltune.data.shapes.columns import (
    CHATS,
    PAIRS,
    PROMPTS,
    REJECTED_BESIDE,
    SIDES,
    VERDICTS,
    RawRows,
    choose,
    first_column,
    is_an_id,
    is_chat,
    joined,
)
from ltune.data.shapes.keys import as_verdict
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import MISSING, cell
from ltune.data.shapes.shape import CONTEXTS, Shape
from ltune.errors import UserError, require

_FOR_PAIRS = "To learn from both, set\n  objective: dpo\n"


def _sides(names: dict[str, str]) -> dict[str, str]:
    beside = [(own, rejected) for own in (*CHATS, "response", "output") for rejected in REJECTED_BESIDE]
    found = ({"chosen": names[a], "rejected": names[b]} for a, b in (*SIDES, *beside) if {a, b} <= names.keys())
    return next(found, {})


def refuse_preferences(source: str, rows: RawRows, names: dict[str, str]) -> None:
    if "label" in names and any(str(cell(row, "label")).lower() == "false" for row in rows):
        chat = first_column(names, CHATS)
        require(
            not (chat or any({first, second} <= names.keys() for first, second in PAIRS)),
            f"{source}: the column {names['label']} "
            f"{'marks some chats as bad' if chat else 'would be ignored. It marks some answers as bad'}, "
            "and this objective would learn from them. Remove those rows, or set\n  objective: kto",
        )
    if not {"chosen", "rejected"} <= names.keys():
        is_supervised = "text" in names or names.keys() & CHATS or any({*pair} <= names.keys() for pair in PAIRS)
        require(is_supervised or not _sides(names), f"{source}: these are preference pairs. {_FOR_PAIRS}".strip())
        return
    chosen = names["chosen"]
    prompt = first_column(names, (*CHATS, *PROMPTS, "input"))
    if prompt and all(row.get(prompt) == row.get(chosen) for row in rows):
        return
    value = cell(rows[0], chosen)
    if is_chat(value) and any(turn.get("role", turn.get("from")) in ("user", "human") for turn in value):
        columns = {"messages": chosen}
    elif prompt:
        context = names.get("input") if column_key(prompt) == "instruction" else None
        columns = {"prompt": joined(prompt, context) if context else prompt, "response": chosen}
    else:
        columns = {"text": chosen}
    problem = f"these are preference pairs (chosen, rejected). {_FOR_PAIRS}Or train on one side."
    raise choose(source, problem, [(columns, "the chosen answers alone")])


def _stored(row: dict[str, Any], name: str) -> Any:
    try:
        return unwrapped(cell(row, name), name)
    except BadRow:  # that is reported with its line
        return []


def _pairs(source: str, rows: RawRows, names: dict[str, str], given: dict[str, str]) -> tuple[str, dict[str, str]]:
    columns = given if "chosen" in given else _sides(names)
    if not columns or given.keys() & {"response", "text", "label"}:
        is_labelled = "label" in given or any(as_verdict(cell(rows[0], name)) is not None for name in VERDICTS)
        raise UserError(
            f"{source}: this objective needs two answers in a row, and these have "
            f"{', '.join(given.values() or names.values())}. "
            f"Name them, as in\n  data.columns: {{prompt: question, chosen: better, rejected: worse}}\n"
            f"or, for rows with one answer, set\n  objective: {'kto' if is_labelled else 'next_token'}",
            "data.columns",
        )
    if columns.keys() & {"prompt", "messages"}:
        return "pairs", columns
    if cell({"input": _stored(rows[0], "input")}, "input.messages") is not MISSING:
        return "pairs", {"messages": "input.messages"} | columns
    free = {key: name for key, name in names.items() if name not in columns.values()}
    answer = _stored(rows[0], columns["chosen"])
    if (chat := first_column(free, CHATS)) and not is_whole_chat(answer):
        return "pairs", {"messages": chat} | columns
    candidates = PROMPTS if "instruction" in free else (*PROMPTS, *CONTEXTS)
    prompts = [free[name] for name in candidates if name in free]
    if len(prompts) > 1 and not is_whole_chat(answer):
        readings = [
            ({"prompt": joined(*prompts[::-1])} | columns, "use all"),
            ({"prompt": prompts[0]} | columns, "use one"),
        ]
        raise choose(source, f"{' and '.join(prompts)} could each be the prompt.", readings)
    if prompts:
        return "pairs", {"prompt": prompts[0]} | columns
    if not isinstance(answer, str):
        return "pairs", columns
    if texts := [name for name in free.values() if isinstance(rows[0].get(name), str) and not is_an_id(name, rows)]:
        problem = f"if {' or '.join(texts)} is not the prompt, put it in data.ignore_keys."
        raise choose(source, problem, [({"prompt": name} | columns, f"{name} is the prompt") for name in texts])
    return "text pairs", columns


def _labelled(source: str, rows: RawRows, names: dict[str, str], given: dict[str, str]) -> tuple[str, dict[str, str]]:
    label = given.get("label") or first_column(names, VERDICTS)
    answers = [
        *({"messages": names[name]} for name in CHATS if name in names),
        *({"prompt": names[a], "response": names[b]} for a, b in PAIRS if {a, b} <= names.keys()),
    ]
    if given.keys() & {"response", "messages"}:
        answers = [given]
    if label and answers and "chosen" not in given:
        return "labelled", answers[0] | {"label": label}
    other = "dpo" if "chosen" in given or _sides(names) else "next_token"
    raise UserError(
        f"{source}: this objective needs an answer and a label in a row, and these have {', '.join(names.values())}. "
        "Name them, as in\n  data.columns: {prompt: question, response: answer, label: is_good}\n"
        f"or, for rows without a label, set\n  objective: {other}",
        "data.columns",
    )


def _shape(sample: Sample, find: Callable[..., tuple[str, dict[str, str]]]) -> Shape:
    sample.require_columns()
    given = {role: name for role, name in sample.columns.items() if role != "system"}
    names = {key: name for key, name in sample.names.items() if name != sample.columns.get("system")}
    name, found = find(sample.source, sample.rows, names, given)
    has_context = "prompt" not in given and column_key(found.get("prompt", "")) == "instruction"
    shape = replace(sample.blank, name=name, columns=found | sample.columns, is_named=bool(given))
    return sample.with_ignored(PreferenceShape(**asdict(shape), has_context=has_context))


def pair_shape(sample: Sample) -> Shape:
    return _shape(sample, _pairs)


def labelled_shape(sample: Sample) -> Shape:
    return _shape(sample, _labelled)
