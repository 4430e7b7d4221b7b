"""A table's shape, told from its first rows. Where two readings are possible, the user gets a line for each."""

import re
from dataclasses import replace
from typing import Any

from ltune.config.parts import OBJECTIVES
from ltune.data.preferences.detect import refuse_preferences
from ltune.data.reading.rows import column_key
from ltune.data.shapes import images
from ltune.data.shapes.columns import (
    ANCHORED,
    ANSWERS,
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
from ltune.data.shapes.keys import ENDINGS, as_verdict, is_empty, snake
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import MISSING, cell, names_in, optional
from ltune.data.shapes.shape import CONTEXTS, Shape, column_names, system_only
from ltune.errors import UserError, require

SAMPLE_ROWS = 1000
"""How many rows detection looks at."""


def known_columns(columns: dict[str, str] | None) -> set[str]:
    """The names that mark a row as a header."""
    if columns:
        return column_names(columns) | {"input_ids"}
    own = (name for objective in OBJECTIVES.values() for name in objective.columns)
    pairs = (name for pair in (*PAIRS, SIDES[0], ANCHORED) for name in pair)
    return {*CHATS, *pairs, *own, "text", "input_ids", *images.COLUMNS}


def _looks_like_a_label(name: str, rows: RawRows) -> bool:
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


def _suggestions(rows: RawRows) -> list[tuple[dict[str, str], str]]:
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
    pairs = [(prompt, "a prompt and its answer")]
    if context:
        pairs.insert(0, (joined(prompt, context), f"with {context}"))
    readings = [({"prompt": selector, "response": response}, meaning) for selector, meaning in pairs if response]
    return [*readings, ({"text": longest[0]}, "plain text")]


def _pair(source: str, rows: RawRows, names: dict[str, str], first: str, second: str) -> tuple[str, dict[str, str]]:
    prompt, response = names[first], names[second]
    context = first_column(names, CONTEXTS) if first == "instruction" else None
    others = [*PROMPTS, *(() if first == "instruction" else CONTEXTS)]
    if any(str(cell(row, "label")).lower() != "true" for row in rows):
        others.append("label")
    if other := first_column(names, [name for name in others if name != first]):
        without = joined(prompt, context)
        if column_key(other) == "label":
            using = {"prompt": without, "response": other}, f"learn to answer with {other} instead"
        else:
            using = {"prompt": joined(other, prompt, context), "response": response}, f"use {other}"
        readings = [using, ({"prompt": without, "response": response}, "leave it out")]
        raise choose(source, f"the column {other} would be ignored.", readings)
    return "instruction" if first == "instruction" else "pair", {"prompt": prompt, "response": response}


def _guess(source: str, rows: RawRows, names: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The shape's name and columns. `names` maps each `column_key` to its column."""
    chat = first_column(names, CHATS)
    if not chat and is_chat(cell(rows[0], "contents")):
        chat = names.get("contents")
    refuse_preferences(source, rows, names)
    if chat:
        return "chat", {"messages": chat}
    for name, objective in OBJECTIVES.items():
        if objective.columns and set(objective.columns) <= names.keys():
            raise UserError(f"{source}: these are rows for {name}. Set objective: {name}.")
    is_anchored = set(ANCHORED) <= names.keys()
    require(not is_anchored, f"{source}: these are rows for contrastive. Set objective: contrastive.")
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


def _caption(sample: Sample) -> str | None:
    """The answer of a row that asks nothing but its image."""
    names = sample.names
    if not sample.image or names.keys() & {*CHATS, "contents", *SIDES[0], *(prompt for prompt, _ in PAIRS)}:
        return None
    found = [names[key] for key in dict.fromkeys((*ANSWERS, "caption", "text")) if key in names]
    if len(found) == 1:
        return found[0]
    readings = [
        ({"image": sample.image, "response": name}, f"learn to answer with {name}") for name in found or names.values()
    ]
    readings += [({"prompt": names["text"], "response": found[0]}, "ask with text")] if "text" in names else []
    raise choose(sample.source, "it is not clear which column is an image's answer.", readings)


def _has_verdicts(sample: Sample) -> bool:
    """Beside plain text or an answer such as `label_text`, or with values other than yes and no, `label` is a class."""
    if "text" in sample.columns or snake(sample.columns.get("response", "")).startswith("label"):
        return False
    labels = (optional(row, "label") for row in sample.rows)
    return all(is_empty(label) or as_verdict(label) is not None for label in labels)


def detect_shape(sample: Sample) -> Shape:
    """Of rows with a text or an answer. It never guesses between two readings."""
    source, columns, blank = sample.source, sample.columns, sample.blank
    if "input_ids" in sample.names and (sample.absent or not columns):
        return replace(blank, name="tokenized", ignored=("source", "line"))  # as `inspect --dump` writes them
    sample.require_columns()
    if columns.keys() - {"system"}:
        require(
            not columns.keys() & {"chosen", "label"},
            f"{source}: data.columns names preferences. Set\n  objective: {'dpo' if 'chosen' in columns else 'kto'}",
            "data.columns",
        )
        require(
            columns.keys() - {"system"} != {"prompt"},
            f"{source}: data.columns needs prompt and response. A prompt alone is for objective: grpo.",
            "data.columns",
        )
        kind = "chat" if "messages" in columns else "text" if "text" in columns else "pair"
        shape = replace(blank, name=kind, columns=columns, is_named=True, has_verdicts=_has_verdicts(sample))
        return sample.with_ignored(shape)
    if caption := _caption(sample):
        return sample.with_ignored(replace(blank, name="pair", columns={"response": caption} | columns))
    taken = column_names(system_only(columns))
    kind, guessed = _guess(source, sample.rows, {key: name for key, name in sample.names.items() if key not in taken})
    require(
        kind != "text" or not taken,
        f"{source}: data.columns names a system column, but plain text has no system prompt. "
        "Remove it, or name the prompt and response too.",
        "data.columns",
    )
    return sample.with_ignored(replace(blank, name=kind, columns=guessed | columns))


def prompt_shape(sample: Sample) -> Shape:
    """How to read prompts from rows that need have no answers. The columns of training come first."""
    source, row, columns, blank = sample.source, sample.rows[0], sample.columns, sample.blank
    trained = {role: selector for role, selector in columns.items() if role in ("prompt", "messages", "system")}
    system = system_only(trained)
    prompts = [name for name, _ in PAIRS if name not in column_names(system)]
    readings = [
        *([("pair", trained)] if trained.keys() - {"system"} else []),
        *(("chat", {"messages": name}) for name in (*CHATS, "contents")),
        *(("instruction" if name == "instruction" else "pair", {"prompt": name}) for name in prompts),
        ("pair", {} if sample.image and optional(row, *names_in(sample.image)) else {"prompt": "text"}),
    ]
    for kind, chosen in readings:
        asked = chosen.get("prompt") or chosen.get("messages")
        if not asked or all(cell(row, name) is not MISSING for name in names_in(asked)):
            answers = (*(side for pair in SIDES for side in pair), *REJECTED_BESIDE, *VERDICTS, *ENDINGS)
            ignore = (*blank.ignore_keys, *answers)  # nothing is trained here
            return replace(blank, name=kind, columns=chosen | system, is_named=chosen is trained, ignore_keys=ignore)
    raise UserError(f"{source}: none of the columns {', '.join(row)} holds a prompt. Name one of them prompt.")
