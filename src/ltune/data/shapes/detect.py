"""A table's shape, told from its first rows. Where two readings are possible, the user gets a line for each."""

import re
from dataclasses import replace
from typing import Any

from ltune.config import Config, DataConfig
from ltune.config.parts import PREFERENCES
from ltune.data.reading.rows import column_key
from ltune.data.shapes.columns import (
    ANSWERS,
    CHATS,
    PAIRS,
    PROMPTS,
    SIDES,
    VERDICTS,
    Rows,
    choose,
    is_an_id,
    is_chat,
    joined,
)
from ltune.data.shapes.detect_preferences import preference_shape, refuse_preferences
from ltune.data.shapes.keys import is_empty, snake
from ltune.data.shapes.selectors import MISSING, cell, names_in
from ltune.data.shapes.shape import CONTEXTS, PASSAGE, Shape, column_names
from ltune.errors import UserError, did_you_mean, require
from ltune.plugins import objective_rows

SAMPLE_ROWS = 1000
"""How many rows detection looks at."""


def known_columns(columns: dict[str, str] | None, rules: int) -> set[str]:
    """The names that mark a row as a header."""
    if columns:
        return column_names(columns, rules) | {"input_ids"}
    return {*CHATS, *(name for pair in PAIRS for name in pair), *PASSAGE, "text", "input_ids", *SIDES[0]}


def _system_columns(columns: dict[str, str], rules: int) -> set[str]:
    """The columns that make the system prompt. No other role is guessed for them."""
    return column_names({role: columns[role] for role in columns.keys() & {"system"}}, rules)


def _looks_like_a_label(name: str, rows: Rows) -> bool:
    values = [row[name] for row in rows if row.get(name) not in (None, "")]
    if column_key(name) in ANSWERS:
        return bool(values)
    short = all(isinstance(value, str | int | float) and len(str(value)) <= 64 for value in values)
    return short and 0 < len(set(values)) <= len(values) * 2 / 3 and not is_an_id(name, rows)


def _leaves(value: Any, path: str = "") -> list[str]:
    """The selectors that reach a single value. None leads into a list of several: those may be turns of anyone's."""
    if isinstance(value, dict):
        return [name for key, item in value.items() for name in _leaves(item, f"{path}{key}.")]
    if isinstance(value, list):
        return _leaves(value[0], f"{path}0.") if len(value) == 1 else []
    return [path[:-1]]


def _suggestions(rows: Rows) -> list[tuple[dict[str, str], str]]:
    if chats := [name for name, value in rows[0].items() if is_chat(value)]:
        return [({"messages": name}, "a conversation") for name in chats]

    def length(path: str) -> int:
        return sum(len(str(value)) for row in rows if (value := cell(row, path)) is not MISSING)

    def named(paths: list[str], names: tuple[str, ...]) -> str | None:
        return next((path for name in names for path in paths if snake(path).endswith(name)), None)

    found = [path for path in _leaves(rows[0]) if not is_an_id(path, rows)]
    response = named(found, ANSWERS)
    texts = [path for path in found if path != response and re.search(r"[^\W\d]", str(cell(rows[0], path)))]
    if not texts:
        return []
    longest = sorted(texts, key=length, reverse=True)
    prompt = named(texts, (*PROMPTS, *CONTEXTS, "user")) or (
        longest[0] if response else min(longest[:2], key=texts.index)
    )
    others = [path for path in found if path != prompt]
    response = response or next((path for path in reversed(others) if found.index(path) > found.index(prompt)), None)
    context = named([path for path in others if path != response], CONTEXTS)
    pairs = [(joined(prompt, context), f"with {context}")] * bool(context) + [(prompt, "a prompt and its answer")]
    readings = [({"prompt": selector, "response": response}, meaning) for selector, meaning in pairs if response]
    return [*readings, ({"text": longest[0]}, "plain text")]


def _pair(source: str, rows: Rows, names: dict[str, str], first: str, second: str) -> tuple[str, dict[str, str]]:
    prompt, response = names[first], names[second]
    context = next((names[name] for name in CONTEXTS if name in names and first == "instruction"), None)
    others = [*PROMPTS, *(() if first == "instruction" else CONTEXTS)]
    others += ["label"] * any(str(cell(row, "label")).lower() != "true" for row in rows)
    if other := next((names[name] for name in others if name in names and name != first), None):
        without = joined(prompt, context)
        if column_key(other) == "label":
            using = {"prompt": without, "response": other}, f"learn to answer with {other} instead"
        else:
            using = {"prompt": joined(other, prompt, context), "response": response}, f"use {other}"
        readings = [using, ({"prompt": without, "response": response}, "leave it out")]
        raise choose(source, f"the column {other} would be ignored.", readings)
    return "instruction" if first == "instruction" else "pair", {"prompt": prompt, "response": response}


def _guess(source: str, rows: Rows, names: dict[str, str], rules: int) -> tuple[str, dict[str, str]]:
    """The shape's name and columns. `names` maps each `column_key` to its column."""
    chat = next(filter(None, map(names.get, CHATS)), None)
    if rules > 1 and not chat and is_chat(cell(rows[0], "contents")):
        chat = names.get("contents")
    if rules > 1 or not chat:
        refuse_preferences(source, rows, names)
    if chat:
        return "chat", {"messages": chat}
    require(not set(PASSAGE) <= names.keys(), f"{source}: these are Llama2Vec rows. Set objective: llama2vec.")
    for first, second in PAIRS:
        if {first, second} <= names.keys():
            return _pair(source, rows, names, first, second)
    if text := names.get("text"):
        for other in names.values():
            if other != text and _looks_like_a_label(other, rows):
                readings = [
                    ({"prompt": text, "response": other}, f"learn to answer with {other}"),
                    ({"text": text}, "learn the text alone"),
                ]
                problem = f"the column {other} looks like a label, and training on {text} alone would ignore it."
                raise choose(source, problem, readings)
        return "text", {"text": text}
    for name, value in rows[0].items() if len(rows) == 1 else ():
        require(
            is_chat(value) or not (isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)),
            f"{source} is one object, with its rows inside {name}. Save that list as a file of its own.",
        )
    raise choose(source, f"no known shape has the columns {', '.join(names.values())}.", _suggestions(rows))


def _blank(options: DataConfig) -> Shape:
    return Shape("", ignore_keys=tuple(map(snake, options.ignore_keys)), rules=options.rules_version)


def detect_shape(source: str, rows: Rows, columns: dict[str, str] | None, config: Config) -> Shape:
    """From a table's first sound rows. It never guesses between two readings."""
    blank, columns = _blank(config.data), columns or {}
    everything = {column_key(name): name for row in rows for name in row}
    # Columns that few rows have are left to fail row by row, rather than decide for the whole table. A context
    # would not fail: it would go missing from its prompt.
    names = {
        key: name
        for key, name in everything.items()
        if snake(name) not in blank.ignore_keys
        if name in rows[0] or key == "context" or sum(cell(row, name) is not MISSING for row in rows) * 2 >= len(rows)
    }
    present = f"Its columns are: {', '.join(everything.values())}."
    wanted_rows = objective_rows(config)
    if wanted_rows == "passages":
        require(not columns, "objective: llama2vec reads fixed columns. Remove data.columns.")
        require(set(PASSAGE) <= names.keys(), f"{source}: llama2vec needs {', '.join(PASSAGE)}. {present}")
        return replace(blank, name="llama2vec")
    selectors = [selector for selector in columns.values() if selector not in everything.values()]
    wanted = [name for selector in selectors for name in names_in(selector, blank.rules)]
    absent = [name for name in wanted if all(cell(row, name) is MISSING for row in rows)]
    if wanted_rows == "answers" and "input_ids" in names and (absent or not columns):
        return replace(blank, name="tokenized", ignored=("source", "line"))  # as `inspect --dump` writes them
    if absent:
        hint = did_you_mean(absent[0], everything.values())
        raise UserError(f"{source}: data.columns names {absent[0]}, which is not there. {present}{hint}")
    if wanted_rows in PREFERENCES:
        shape = preference_shape(source, rows, names, columns, wanted_rows, blank)
    elif columns.keys() - {"system"}:
        require(
            not columns.keys() & {"chosen", "label"},
            f"{source}: data.columns names preferences. Set\n  objective: {'dpo' if 'chosen' in columns else 'kto'}",
        )
        kind = "chat" if "messages" in columns else "text" if "text" in columns else "pair"
        shape = replace(blank, name=kind, columns=columns, is_named=True)
    else:
        taken = _system_columns(columns, blank.rules)
        kind, guessed = _guess(source, rows, {k: name for k, name in names.items() if k not in taken}, blank.rules)
        require(
            kind != "text" or not taken,
            f"{source}: data.columns names a system column, but plain text has no system prompt. "
            "Remove it, or name the prompt and response too.",
        )
        shape = replace(blank, name=kind, columns=guessed | columns)
    values: dict[str, Any] = {
        name: next((row[name] for row in rows if not is_empty(row.get(name))), []) for name in everything.values()
    }
    unread = (
        name for name, value in values.items() if not shape.reads(name, value) or snake(name) in blank.ignore_keys
    )
    return replace(shape, ignored=tuple(unread))


def prompt_shape(source: str, row: dict[str, Any], columns: dict[str, str] | None, options: DataConfig) -> Shape:
    """How to read prompts from rows that need have no answers. The columns of training come first."""
    blank = _blank(options)
    trained = {role: selector for role, selector in (columns or {}).items() if role in ("prompt", "messages", "system")}
    taken = _system_columns(trained, blank.rules)
    prompts = [name for name, _ in PAIRS if name not in taken]
    readings = [
        *([("pair", trained)] if trained.keys() - {"system"} else []),
        *(("chat", {"messages": name}) for name in (*CHATS, "contents")),
        *(("instruction" if name == "instruction" else "pair", {"prompt": name}) for name in prompts),
        ("pair", {"prompt": "text"}),
    ]
    for kind, chosen in readings:
        if all(cell(row, n) is not MISSING for n in names_in(chosen.get("prompt") or chosen["messages"], blank.rules)):
            system = {role: trained[role] for role in trained.keys() & {"system"}}
            answers = (*(side for pair in SIDES for side in pair), *VERDICTS)  # nothing is trained here
            ignore = (*blank.ignore_keys, *answers)
            return replace(blank, name=kind, columns=chosen | system, is_named=chosen is trained, ignore_keys=ignore)
    raise UserError(f"{source}: none of the columns {', '.join(row)} holds a prompt. Name one of them prompt.")
