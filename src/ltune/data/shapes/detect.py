"""A table's shape, told from its first rows. Where two readings are possible, the user gets a line for each."""

import json
import re
from dataclasses import replace
from typing import Any

from ltune.config import Config, DataConfig
from ltune.config.parts import PREFERENCES
from ltune.data.reading.rows import BadRow, column_key
from ltune.data.shapes.keys import is_empty, is_harmless, snake
from ltune.data.shapes.messages import is_message
from ltune.data.shapes.preference import PreferenceShape, as_verdict, is_whole_chat, unwrapped
from ltune.data.shapes.selectors import MISSING, cell, names_in
from ltune.data.shapes.shape import CONTEXTS, PASSAGE, Shape, column_names
from ltune.errors import UserError, did_you_mean, require
from ltune.plugins import objective_rows

SAMPLE_ROWS = 1000
"""How many rows detection looks at."""

Rows = list[dict[str, Any]]
_CHATS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "answer"),
    ("prompt", "output"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
    ("user", "assistant"),
)
_PROMPTS = ("instruction", "prompt", "question", "query")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "summary")
_ANSWERS = (*(answer for _, answer in _PAIRS), *_LABELS)
_SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
_VERDICTS = ("kto_tag", "label")
_FOR_PAIRS = "To learn from both, set\n  objective: dpo\n"


def known_columns(columns: dict[str, str] | None, rules: int) -> set[str]:
    """The names that mark a row as a header."""
    if columns:
        return column_names(columns, rules) | {"input_ids"}
    return {*_CHATS, *(name for pair in _PAIRS for name in pair), *PASSAGE, "text", "input_ids", *_SIDES[0]}


def _system_columns(columns: dict[str, str], rules: int) -> set[str]:
    """The columns that make the system prompt. No other role is guessed for them."""
    return column_names({role: columns[role] for role in columns.keys() & {"system"}}, rules)


def _choose(source: str, problem: str, readings: list[tuple[dict[str, str], str]]) -> UserError:
    def written(selector: str) -> str:
        is_word = re.fullmatch(r"[A-Za-z][\w.]*", selector) and not re.fullmatch(
            "(?i)yes|no|on|off|true|false|null", selector
        )
        return selector if is_word else json.dumps(selector, ensure_ascii=False)

    lines = "".join(
        f"\n  data.columns: {{{', '.join(f'{role}: {written(name)}' for role, name in columns.items())}}}   # {meaning}"
        for columns, meaning in readings
    )
    advice = f"Say what to train on, for example:{lines}" if lines else "Name the columns in data.columns."
    return UserError(f"{source}: {problem} {advice}")


def _joined(*names: str | None) -> str:
    return "\n\n".join(f"{{{name}}}" for name in names if name)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _looks_like_a_label(name: str, rows: Rows) -> bool:
    values = [row[name] for row in rows if row.get(name) not in (None, "")]
    if column_key(name) in _ANSWERS:
        return bool(values)
    short = all(isinstance(value, str | int | float) and len(str(value)) <= 64 for value in values)
    return short and 0 < len(set(values)) <= len(values) * 2 / 3 and not _is_an_id(name, rows)


def _is_an_id(path: str, rows: Rows) -> bool:
    """By its name, or because each row has a code of its own."""
    values = [str(cell(row, path)) for row in rows]
    are_codes = len(set(values)) == len(values) > 2 and all(re.fullmatch(r"[\w#:/.-]*\d[\w#:/.-]*", v) for v in values)
    leaf = path.rpartition(".")[2]
    return (is_harmless(leaf) and snake(leaf) not in ("language", "lang")) or (
        are_codes and snake(leaf) not in _ANSWERS
    )


def _leaves(value: Any, path: str = "") -> list[str]:
    """The selectors that reach a single value. None leads into a list of several: those may be turns of anyone's."""
    if isinstance(value, dict):
        return [name for key, item in value.items() for name in _leaves(item, f"{path}{key}.")]
    if isinstance(value, list):
        return _leaves(value[0], f"{path}0.") if len(value) == 1 else []
    return [path[:-1]]


def _suggestions(rows: Rows) -> list[tuple[dict[str, str], str]]:
    if chats := [name for name, value in rows[0].items() if _is_chat(value)]:
        return [({"messages": name}, "a conversation") for name in chats]

    def length(path: str) -> int:
        return sum(len(str(value)) for row in rows if (value := cell(row, path)) is not MISSING)

    def named(paths: list[str], names: tuple[str, ...]) -> str | None:
        return next((path for name in names for path in paths if snake(path).endswith(name)), None)

    found = [path for path in _leaves(rows[0]) if not _is_an_id(path, rows)]
    response = named(found, _ANSWERS)
    texts = [path for path in found if path != response and re.search(r"[^\W\d]", str(cell(rows[0], path)))]
    if not texts:
        return []
    longest = sorted(texts, key=length, reverse=True)
    prompt = named(texts, (*_PROMPTS, *CONTEXTS, "user")) or (
        longest[0] if response else min(longest[:2], key=texts.index)
    )
    others = [path for path in found if path != prompt]
    response = response or next((path for path in reversed(others) if found.index(path) > found.index(prompt)), None)
    context = named([path for path in others if path != response], CONTEXTS)
    pairs = [(_joined(prompt, context), f"with {context}")] * bool(context) + [(prompt, "a prompt and its answer")]
    readings = [({"prompt": selector, "response": response}, meaning) for selector, meaning in pairs if response]
    return [*readings, ({"text": longest[0]}, "plain text")]


def _sides(names: dict[str, str]) -> dict[str, str]:
    found = ({"chosen": names[a], "rejected": names[b]} for a, b in _SIDES if {a, b} <= names.keys())
    return next(found, {})


def _refuse_preferences(source: str, rows: Rows, names: dict[str, str]) -> None:
    if "label" in names and any(str(cell(row, "label")).lower() == "false" for row in rows):
        chat = next(filter(None, map(names.get, _CHATS)), None)
        require(
            not (chat or any({first, second} <= names.keys() for first, second in _PAIRS)),
            f"{source}: the column {names['label']} "
            f"{'marks some chats as bad' if chat else 'would be ignored. It marks some answers as bad'}, "
            "and this objective would learn from them. Remove those rows, or set\n  objective: kto",
        )
    if not {"chosen", "rejected"} <= names.keys():
        return
    chosen = names["chosen"]
    prompt = next(filter(None, map(names.get, (*_CHATS, *_PROMPTS, "input"))), None)
    if prompt and all(row.get(prompt) == row.get(chosen) for row in rows):
        return
    value = cell(rows[0], chosen)
    if _is_chat(value) and any(turn.get("role", turn.get("from")) in ("user", "human") for turn in value):
        columns = {"messages": chosen}
    elif prompt:
        context = names.get("input") if column_key(prompt) == "instruction" else None
        columns = {"prompt": _joined(prompt, context) if context else prompt, "response": chosen}
    else:
        columns = {"text": chosen}
    problem = f"these are preference pairs (chosen, rejected). {_FOR_PAIRS}Or train on one side."
    raise _choose(source, problem, [(columns, "the chosen answers alone")])


def _pair(source: str, rows: Rows, names: dict[str, str], first: str, second: str) -> tuple[str, dict[str, str]]:
    prompt, response = names[first], names[second]
    context = next((names[name] for name in CONTEXTS if name in names and first == "instruction"), None)
    others = [*_PROMPTS, *(() if first == "instruction" else CONTEXTS)]
    others += ["label"] * any(str(cell(row, "label")).lower() != "true" for row in rows)
    if other := next((names[name] for name in others if name in names and name != first), None):
        without = _joined(prompt, context)
        if column_key(other) == "label":
            using = {"prompt": without, "response": other}, f"learn to answer with {other} instead"
        else:
            using = {"prompt": _joined(other, prompt, context), "response": response}, f"use {other}"
        readings = [using, ({"prompt": without, "response": response}, "leave it out")]
        raise _choose(source, f"the column {other} would be ignored.", readings)
    return "instruction" if first == "instruction" else "pair", {"prompt": prompt, "response": response}


def _guess(source: str, rows: Rows, names: dict[str, str], rules: int) -> tuple[str, dict[str, str]]:
    """The shape's name and columns. `names` maps each `column_key` to its column."""
    chat = next(filter(None, map(names.get, _CHATS)), None)
    if rules > 1 and not chat and _is_chat(cell(rows[0], "contents")):
        chat = names.get("contents")
    if rules > 1 or not chat:
        _refuse_preferences(source, rows, names)
    if chat:
        return "chat", {"messages": chat}
    require(not set(PASSAGE) <= names.keys(), f"{source}: these are Llama2Vec rows. Set objective: llama2vec.")
    for first, second in _PAIRS:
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
                raise _choose(source, problem, readings)
        return "text", {"text": text}
    require(not _sides(names), f"{source}: these are preference pairs. {_FOR_PAIRS}".strip())
    for name, value in rows[0].items() if len(rows) == 1 else ():
        require(
            _is_chat(value) or not (isinstance(value, list) and len(value) > 1 and isinstance(value[0], dict)),
            f"{source} is one object, with its rows inside {name}. Save that list as a file of its own.",
        )
    raise _choose(source, f"no known shape has the columns {', '.join(names.values())}.", _suggestions(rows))


def _stored(row: dict[str, Any], name: str) -> Any:
    try:
        return unwrapped(cell(row, name), name)
    except BadRow:  # that is reported with its line
        return []


def _pairs(source: str, rows: Rows, names: dict[str, str], given: dict[str, str]) -> tuple[str, dict[str, str]]:
    columns = given if "chosen" in given else _sides(names)
    if not columns or given.keys() & {"response", "text", "label"}:
        other = (
            "kto"
            if "label" in given or any(as_verdict(cell(rows[0], name)) is not None for name in _VERDICTS)
            else "next_token"
        )
        raise UserError(
            f"{source}: this objective needs two answers in a row, and these have "
            f"{', '.join(given.values() or names.values())}. "
            f"Name them, as in\n  data.columns: {{prompt: question, chosen: better, rejected: worse}}\n"
            f"or, for rows with one answer, set\n  objective: {other}"
        )
    if columns.keys() & {"prompt", "messages"}:
        return "pairs", columns
    if cell({"input": _stored(rows[0], "input")}, "input.messages") is not MISSING:
        return "pairs", {"messages": "input.messages"} | columns
    free = {key: name for key, name in names.items() if name not in columns.values()}
    answer = _stored(rows[0], columns["chosen"])
    if (chat := next(filter(None, map(free.get, _CHATS)), None)) and not is_whole_chat(answer):
        return "pairs", {"messages": chat} | columns
    prompts = [
        free[name]
        for name in (*_PROMPTS, *CONTEXTS)
        if name in free and not (name in CONTEXTS and "instruction" in free)
    ]
    if len(prompts) > 1 and not is_whole_chat(answer):
        readings = [
            ({"prompt": _joined(*prompts[::-1])} | columns, "use all"),
            ({"prompt": prompts[0]} | columns, "use one"),
        ]
        raise _choose(source, f"{' and '.join(prompts)} could each be the prompt.", readings)
    if prompts:
        return "pairs", {"prompt": prompts[0]} | columns
    return "text pairs" if isinstance(answer, str) else "pairs", columns


def _labelled(source: str, names: dict[str, str], given: dict[str, str]) -> tuple[str, dict[str, str]]:
    label = given.get("label") or next(filter(None, map(names.get, _VERDICTS)), None)
    answers = [
        *[given] * bool(given.keys() & {"response", "messages"}),
        *({"messages": names[name]} for name in _CHATS if name in names),
        *({"prompt": names[a], "response": names[b]} for a, b in _PAIRS if {a, b} <= names.keys()),
    ]
    if label and answers and "chosen" not in given:
        return "labelled", answers[0] | {"label": label}
    other = "dpo" if "chosen" in given or _sides(names) else "next_token"
    raise UserError(
        f"{source}: this objective needs an answer and a label in a row, and these have {', '.join(names.values())}. "
        "Name them, as in\n  data.columns: {prompt: question, response: answer, label: is_good}\n"
        f"or, for rows without a label, set\n  objective: {other}"
    )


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
        given = {role: name for role, name in columns.items() if role != "system"}
        kind, found = _pairs(source, rows, names, given) if wanted_rows == "pairs" else _labelled(source, names, given)
        has_context = "prompt" not in given and column_key(found.get("prompt", "")) == "instruction"
        shape: Shape = PreferenceShape(
            kind, found | columns, (), bool(given), blank.ignore_keys, blank.rules, has_context
        )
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
    prompts = [name for name, _ in _PAIRS if name not in taken]
    readings = [
        *([("pair", trained)] if trained.keys() - {"system"} else []),
        *(("chat", {"messages": name}) for name in (*_CHATS, "contents")),
        *(("instruction" if name == "instruction" else "pair", {"prompt": name}) for name in prompts),
        ("pair", {"prompt": "text"}),
    ]
    for kind, chosen in readings:
        if all(cell(row, n) is not MISSING for n in names_in(chosen.get("prompt") or chosen["messages"], blank.rules)):
            system = {role: trained[role] for role in trained.keys() & {"system"}}
            answers = (*(side for pair in _SIDES for side in pair), *_VERDICTS)  # nothing is trained here
            ignore = (*blank.ignore_keys, *answers)
            return replace(blank, name=kind, columns=chosen | system, is_named=chosen is trained, ignore_keys=ignore)
    raise UserError(f"{source}: none of the columns {', '.join(row)} holds a prompt. Name one of them prompt.")
