"""Row shapes: which columns hold what, detected once per table, and how a row becomes a `Record`."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ltune.data.records import Conversation, Passage, Record, Text, Tokenized, as_list, as_text, read_conversation
from ltune.data.rows import BadRow, column_key
from ltune.errors import UserError, did_you_mean, require
from ltune.types import IGNORE

SAMPLE_ROWS = 1000
"""How many rows detection looks at."""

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
_PASSAGE = ("input", "output_summarize", "output_predict")
_PROMPTS = ("instruction", "prompt", "question", "query")
_CONTEXTS = ("input", "context")
_LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "summary")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_PLACEHOLDER = re.compile(r"\{(\w[\w .-]*)\}")
_MISSING = object()


def _names_in(selector: str) -> list[str]:
    return _PLACEHOLDER.findall(selector) or [selector]


def known_columns(columns: dict[str, str] | None) -> set[str]:
    """The names that mark a row as a header."""
    if columns:
        return {column_key(name) for selector in columns.values() for name in _names_in(selector)} | {"input_ids"}
    return {*_CHATS, *(name for pair in _PAIRS for name in pair), *_PASSAGE, "text", "input_ids"}


def _system_columns(columns: dict[str, str]) -> set[str]:
    """The columns that make the system prompt. No other role is guessed for them."""
    return set(map(column_key, _names_in(columns["system"]))) if "system" in columns else set()


def _cell(row: dict[str, Any], name: str) -> Any:
    """A column, or a value inside one, as in `instances.0.output`."""
    if name in row:
        return row[name]
    for column, value in row.items():
        if column_key(column) == column_key(name):
            return value
    head, dot, rest = name.partition(".")
    inner = _cell(row, head) if dot else _MISSING
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)}
    return _cell(inner, rest) if isinstance(inner, dict) else _MISSING


def _optional(row: dict[str, Any], *names: str) -> Any:
    return next((v for name in names if (v := _cell(row, name)) not in (_MISSING, None, "")), None)


def _required(row: dict[str, Any], name: str) -> Any:
    if (value := _cell(row, name)) is _MISSING:
        raise BadRow("missing column", f"the row has no {name}")
    return value


def _select(row: dict[str, Any], selector: str) -> Any:
    """A column's value, or a pattern filled in one pass, so that braces in cells stay text."""
    if selector in row or not _PLACEHOLDER.search(selector):
        return _required(row, selector)
    if not any(as_text(_required(row, name), name).strip() for name in _names_in(selector)):
        return ""
    return _PLACEHOLDER.sub(lambda match: as_text(_required(row, match[1]), match[1]), selector)


def _filled(value: Any, what: str) -> str:
    text = as_text(value, f"the {what}")
    if not text.strip():
        raise BadRow(f"empty {what}")
    return text


def _read_tokenized(row: dict[str, Any]) -> Tokenized:
    ids = as_list(_required(row, "input_ids"), "input_ids")
    lists = {name: as_list(_optional(row, name), name) for name in ("labels", "attention_mask", *_MASKS)}
    if not all(type(token) is int for token in ids):
        raise BadRow("invalid token ids", "input_ids must be a flat list of integers")
    for name, values in lists.items():
        if values and len(values) != len(ids):
            raise BadRow("invalid labels", f"{name} has {len(values)} entries for {len(ids)} tokens")
    labels = lists["labels"] or ids
    if any(label not in (IGNORE, token) for label, token in zip(labels, ids, strict=True)):
        raise BadRow("invalid labels", f"each must be its own token's id or {IGNORE}; do not shift them")
    masks = [lists[name] for name in _MASKS if lists[name]]
    real = [index for index, flag in enumerate(lists["attention_mask"] or [1] * len(ids)) if flag]
    return Tokenized([ids[i] for i in real], [labels[i] != IGNORE and all(m[i] for m in masks) for i in real])


@dataclass(frozen=True)
class Shape:
    """How the rows of one table are read."""

    name: str
    columns: dict[str, str] = field(default_factory=dict)
    """As in `data.columns`."""
    ignored: tuple[str, ...] = ()

    def __str__(self) -> str:
        used = ", ".join(f"{role}: {selector!r}" for role, selector in self.columns.items())
        ignored = f"; ignores {', '.join(self.ignored)}" if self.ignored else ""
        return self.name + (f" ({used}{ignored})" if used else "")

    def read(self, row: dict[str, Any], system_prompt: str | None) -> Record:
        columns = self.columns
        if self.name == "tokenized":
            return _read_tokenized(row)
        if self.name == "llama2vec":
            text, *targets = (as_text(_required(row, name), name) for name in _PASSAGE)
            return Passage(_filled(text, "input"), *targets)
        if "text" in columns:
            return Text(_filled(_select(row, columns["text"]), "text"))
        selector = columns.get("system")
        if selector and _PLACEHOLDER.search(selector):
            system = _select(row, selector)
        else:
            system = _optional(row, selector) if selector else self._implicit(row, "system", "system_prompt")
        messages = (
            as_list(_select(row, columns["messages"]), columns["messages"])
            if "messages" in columns
            else self._pair(row)
        )
        system = as_text(system, "the system prompt") or system_prompt or ""
        return read_conversation(messages, self._implicit(row, "tools", "functions"), system)

    def _implicit(self, row: dict[str, Any], *names: str) -> Any:
        """A column that is known by its name, unless `columns` has given it another role."""
        return _optional(row, *(name for name in names if name not in self._taken))

    @cached_property
    def _taken(self) -> set[str]:
        return known_columns(self.columns)

    def read_prompt(self, row: dict[str, Any]) -> Conversation:
        """The conversation up to its last answer."""
        conversation = self.read(row, None)
        assert isinstance(conversation, Conversation)
        if conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        if not conversation.messages:
            raise BadRow("empty prompt")
        return conversation

    def _context(self, row: dict[str, Any]) -> str:
        """The text that follows an instruction."""
        texts = [as_text(self._implicit(row, name), name) for name in _CONTEXTS]
        filled = {text for text in texts if text.strip()}
        if len(filled) > 1:
            raise BadRow(
                "both input and context",
                r'give their order, as in data.columns: {prompt: "{instruction}\n\n{input}\n\n{context}", '
                f"response: {self.columns.get('response', 'output')}}}",
            )
        return filled.pop() if filled else "".join(texts)

    def _pair(self, row: dict[str, Any]) -> list[Any]:
        prompt = _select(row, self.columns["prompt"])
        if isinstance(prompt, list):  # a history of messages, none of which is the answer
            messages = [message | {"weight": 0} if isinstance(message, dict) else message for message in prompt]
        elif self.name == "instruction":
            parts = as_text(prompt, "the prompt"), self._context(row)
            turns = as_list(_optional(row, "history"), "history")
            if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
                raise BadRow("invalid history", "it must be a list of [instruction, response] pairs")
            messages = [
                {"role": role, "content": text}
                for turn in turns
                for role, text in zip(("user", "assistant"), turn, strict=True)
            ]
            messages.append({"role": "user", "content": _filled("\n\n".join(filter(None, parts)), "prompt")})
        else:
            messages = [{"role": "user", "content": _filled(prompt, "prompt")}]
        if "response" not in self.columns:
            return messages
        response = _select(row, self.columns["response"])
        if isinstance(response, list) and response and isinstance(response[0], dict):
            return messages + response
        return [*messages, {"role": "assistant", "content": _filled(response, "response")}]


def _looks_like_a_label(name: str, rows: list[dict[str, Any]]) -> bool:
    values = [row[name] for row in rows if row.get(name) not in (None, "")]
    if column_key(name) in (*_LABELS, *(answer for _, answer in _PAIRS)):
        return bool(values)
    short = all(isinstance(value, str | int | float) and len(str(value)) <= 64 for value in values)
    return short and 0 < len(set(values)) <= len(values) * 2 / 3


def _text_columns(value: Any, path: str = "") -> list[str]:
    """The selectors that reach text in a row."""
    if isinstance(value, dict):
        return [name for key, item in value.items() for name in _text_columns(item, f"{path}{key}.")]
    return _text_columns(value[0], f"{path}0.") if isinstance(value, list) and value else [path[:-1]]


def _choose(source: str, problem: str, readings: dict[str, str]) -> UserError:
    lines = "".join(f"\n  data.columns: {{{line}}}   # {meaning}" for line, meaning in readings.items())
    return UserError(f"{source}: {problem} Say what to train on, for example:{lines}")


def _guess(source: str, rows: list[dict[str, Any]], names: dict[str, str]) -> tuple[str, dict[str, str]]:
    """The shape's name and columns. `names` maps each `column_key` to its column."""
    for chat in _CHATS:
        if chat in names:
            if "label" in names and any(str(_cell(row, "label")).lower() == "false" for row in rows):
                raise _choose(
                    source,
                    f"the column {names['label']} marks some chats as bad, and ltune does no preference training.",
                    {f"messages: {names[chat]}": "all chats, so remove the bad ones first"},
                )
            return "chat", {"messages": names[chat]}
    if {"chosen", "rejected"} <= names.keys():
        listed = any(isinstance(row.get(names["chosen"]), list) for row in rows)
        raise _choose(
            source,
            "these are preference pairs (chosen, rejected), and ltune does no preference training.",
            {"messages: chosen" if listed else "prompt: prompt, response: chosen": "the chosen answers alone"},
        )
    require(not set(_PASSAGE) <= names.keys(), f"{source}: these are Llama2Vec rows. Set objective: llama2vec.")
    for first, second in _PAIRS:
        if {first, second} <= names.keys():
            prompt, response = names[first], names[second]
            context = next((names[name] for name in _CONTEXTS if name in names and first == "instruction"), None)
            others = (*_PROMPTS, "label", *(() if first == "instruction" else _CONTEXTS))
            if other := next((names[name] for name in others if name in names and name != first), None):
                parts = [f"{{{name}}}" for name in (other, prompt, context) if name]
                with_it, without = ("\\n\\n".join(parts[start:]) for start in (0, 1))
                readings = {
                    f'prompt: "{with_it}", response: {response}': f"use {other}",
                    f'prompt: "{without}", response: {response}': "leave it out",
                }
                raise _choose(source, f"the column {other} would be ignored.", readings)
            return "instruction" if first == "instruction" else "pair", {"prompt": prompt, "response": response}
    if text := names.get("text"):
        for other in names.values():
            if other != text and _looks_like_a_label(other, rows):
                raise _choose(
                    source,
                    f"the column {other} looks like a label, and training on {text} alone would ignore it.",
                    {
                        f"prompt: {text}, response: {other}": f"learn to answer with {other}",
                        f"text: {text}": "learn the text alone",
                    },
                )
        return "text", {"text": text}
    for name, value in rows[0].items() if len(rows) == 1 else ():
        require(
            not (isinstance(value, list) and len(value) > 1 and all(isinstance(item, dict) for item in value)),
            f"{source} is one object, with its rows inside {name}. Save that list as a file of its own.",
        )
    found = _text_columns(rows[0]) or ["A"]
    prompt = next((name for name in found if any(name.lower().endswith(p) for p, _ in _PAIRS)), found[0])
    response = next((name for name in found if any(name.lower().endswith(r) for _, r in _PAIRS)), found[-1])
    raise _choose(
        source,
        f"no known shape has the columns {', '.join(names.values())}.",
        {f"prompt: {prompt}, response: {response}": "a prompt and its answer", f"text: {prompt}": "plain text"},
    )


def detect_shape(source: str, rows: list[dict[str, Any]], columns: dict[str, str] | None, objective: str) -> Shape:
    """The shape of a table, from its first sound rows. It never guesses between two readings."""
    # Columns that few rows have are left to fail row by row, rather than decide for the whole table. A context
    # would not fail: it would go missing from its prompt.
    everything = {column_key(name): name for row in rows for name in row}
    names = {
        key: name
        for key, name in everything.items()
        if name in rows[0] or key == "context" or sum(_cell(row, name) is not _MISSING for row in rows) * 2 >= len(rows)
    }
    present = f"Its columns are: {', '.join(everything.values())}."
    if objective == "llama2vec":
        require(not columns, "objective: llama2vec reads fixed columns. Remove data.columns.")
        require(set(_PASSAGE) <= names.keys(), f"{source}: llama2vec needs {', '.join(_PASSAGE)}. {present}")
        return Shape("llama2vec")
    columns = columns or {}
    wanted = [name for selector in columns.values() for name in _names_in(selector)]
    absent = [name for name in wanted if all(_cell(row, name) is _MISSING for row in rows)]
    if "input_ids" in names and (absent or not columns):
        return Shape("tokenized")
    if absent:
        hint = did_you_mean(absent[0], everything.values())
        raise UserError(f"{source}: data.columns names {absent[0]}, which is not there. {present}{hint}")
    if columns.keys() - {"system"}:
        name = "chat" if "messages" in columns else "text" if "text" in columns else "pair"
    else:
        taken = _system_columns(columns)
        name, guessed = _guess(source, rows, {key: column for key, column in names.items() if key not in taken})
        require(
            name != "text" or not taken,
            f"{source}: data.columns names a system column, but plain text has no system prompt. "
            "Remove it, or name the prompt and response too.",
        )
        columns, wanted = guessed | columns, [*wanted, *guessed.values()]
    used = {column_key(column.partition(".")[0]) for column in wanted}
    if name != "text":
        used |= {"system", "system_prompt", "tools", "functions"}
    if name == "instruction":
        used |= {*_CONTEXTS, "history"}
    return Shape(name, columns, tuple(column for key, column in everything.items() if key not in used))


def prompt_shape(source: str, row: dict[str, Any], columns: dict[str, str] | None) -> Shape:
    """How to read prompts from rows that need have no answers. The columns of training come first."""
    trained = {role: selector for role, selector in (columns or {}).items() if role in ("prompt", "messages", "system")}
    taken = _system_columns(trained)
    prompts = [name for name, _ in _PAIRS if name not in taken]
    readings = [
        *([Shape("pair", trained)] if trained.keys() - {"system"} else []),
        *(Shape("chat", {"messages": name}) for name in _CHATS),
        *(Shape("instruction" if name == "instruction" else "pair", {"prompt": name}) for name in prompts),
        Shape("pair", {"prompt": "text"}),
    ]
    for shape in readings:
        names = _names_in(shape.columns.get("prompt") or shape.columns["messages"])
        if all(_cell(row, name) is not _MISSING for name in names):
            return Shape(shape.name, shape.columns | {role: trained[role] for role in trained.keys() & {"system"}})
    raise UserError(f"{source}: none of the columns {', '.join(row)} holds a prompt. Name one of them prompt.")
