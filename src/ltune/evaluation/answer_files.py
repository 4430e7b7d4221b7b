"""Answers that some other system has written to a file, matched to the rows of an evaluation."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ltune.config import Source
from ltune.data.reading.folders import SUFFIXES, suffix_of
from ltune.data.reading.rows import BadRow, column_key, counted
from ltune.data.reading.sources import open_tables
from ltune.data.shapes.detect import known_columns, prompt_shape
from ltune.data.shapes.keys import as_flag
from ltune.data.shapes.records import as_json, as_text
from ltune.data.shapes.selectors import MISSING, cell, names_in, optional
from ltune.endpoint import is_endpoint, parted
from ltune.errors import UserError, did_you_mean, require
from ltune.evaluation.chat_models import read_calls
from ltune.evaluation.prompts import sample_for
from ltune.evaluation.scorer import Answer, Scorer
from ltune.run.run import Run
from ltune.scores.tasks import json_value

log = logging.getLogger(__name__)

_ANSWERS = ("tuned", "prediction", "predicted", "hypothesis", "generated", "response", "answer", "output", "completion")
"""The first of these that a file has. It may have the reference too, under a later one."""


class _Entry(NamedTuple):
    prompts: set[str]
    """What its row may ask, by each way to read it."""
    line: Any
    """Of the scored file, if it says so."""
    text: str | None
    """None where the other system failed to answer."""
    row: dict[str, Any]
    """Its other columns."""


def is_answer_file(named: Any) -> bool:
    if isinstance(named, dict):
        return "path" in named
    path = Path(named).expanduser()
    is_lost = not (path.exists() or is_endpoint(named)) and suffix_of(path) in SUFFIXES
    require(not is_lost, f"--against: there is no file {named}.")
    return path.is_file() and path.suffix != ".gguf"


def _source(named: Any) -> tuple[Source, dict[str, str]]:
    """And the columns that the user has named, of which the prompt is not needed."""
    values: dict[str, Any] = {"path": named} if isinstance(named, str) else dict(named)
    columns = values.pop("columns", None) or {}
    require(
        isinstance(columns, dict) and columns.keys() <= {"prompt", "response"},
        "--against: columns names a prompt and a response, as in {prompt: question, response: theirs}.",
    )
    return Source.parse(values, "--against"), {role: str(name) for role, name in columns.items()}


def _answer_column(path: str, rows: list[dict[str, Any]], named: str | None, trained: str | None) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    if named:
        is_there = any(cell(row, named) is not MISSING for row in rows)
        require(is_there, f"--against: {path} has no column {named}.{did_you_mean(named, names)}")
        return named
    keys = {column_key(name): name for name in names}
    found = next((keys[key] for key in (*_ANSWERS, column_key(trained or "")) if key in keys), None)
    require(
        found or len(names) == 1,
        f"--against: which of {', '.join(names)} in {path} holds the answers? Name it: "
        f"--against '{{path: {path}, columns: {{response: COLUMN}}}}'",
    )
    return found or names[0]


def _prompts(run: Run, row: dict[str, Any], named: str | None) -> set[str]:
    if named:
        return {as_text(optional(row, named), "the prompt").strip()}
    found = {prompt.strip()} if isinstance(prompt := optional(row, "prompt"), str) else set()
    with suppress(UserError, BadRow):
        shape = sample_for(run, "", row).shape(prompt_shape)
        found.add(shape.read_prompt(row).messages[-1]["content"].strip())
    return found


def _lines(source: Source) -> list[_Entry]:
    """An empty line is an answer too."""
    try:
        text = source.local_path.read_text(source.encoding or "utf-8-sig")
    except OSError as error:
        raise UserError(f"--against: cannot read {source.path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise UserError(f"--against: cannot read {source.path}: {error}. Save it as UTF-8.") from None
    return [_Entry(set(), None, line, {}) for line in text.removesuffix("\n").split("\n")]


def _rows(run: Run, source: Source, known: set[str]) -> list[dict[str, Any]]:
    config, rows = replace(run.config, data=replace(run.config.data, streaming=False)), []
    try:
        for table in open_tables(source, "val", known, config):
            for line, row in table.rows():
                if isinstance(row, BadRow):
                    raise UserError(f"{table.name}:{line}: {row}")
                rows.append(row)
    except UserError as error:
        raise UserError(f"--against: {str(error).removeprefix('data.val: ')}") from None
    require(rows, f"--against: {source.path} holds no answers.")
    return rows


def _reply_in(value: Any) -> dict[str, Any] | None:
    """If the value is an assistant's message, or a chat that ends in one."""
    last = value[-1] if isinstance(value, list) and value else value
    return last if isinstance(last, dict) and last.get("role") == "assistant" and "content" in last else None


def _outline(value: Any) -> set[str | None]:
    """An object's keys, or None for a list."""
    return set(value) if isinstance(value, dict) else {None} if isinstance(value, list) else set()


def _paths_to_text(value: Any, path: str) -> Iterator[tuple[int, str]]:
    """Each after its text's length."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths_to_text(inner, f"{path}.{key}")
    else:
        yield len(str(value)), path


def _check_guess(path: str, column: str, values: list[Any], scorer: Scorer) -> None:
    """A column that nobody has named must not hold the prompts, nor the objects that a server puts answers in."""
    require(
        not {row.text.strip() for row in scorer.rows} <= {str(value).strip() for value in values},
        f"--against: the column {column} of {path} holds the prompts. Name that of the answers: "
        f"--against '{{path: {path}, columns: {{response: COLUMN}}}}'",
    )
    given, expected = set().union(*map(_outline, values)), set[str | None]()
    for prediction in scorer.predictions:
        expected |= _outline(json_value(prediction["reference"]))
    if given and given.isdisjoint(expected) and not any(isinstance(value, str) for value in values):
        paths = list(_paths_to_text(next(filter(_outline, values)), column))
        likeliest = [each for each in paths if each[1].endswith(("content", "text"))] or paths or [(0, "PATH")]
        raise UserError(
            f"--against: the column {column} of {path} holds JSON that is unlike the references. Name the answer "
            f"in it: --against '{{path: {path}, columns: {{response: {max(likeliest)[1]}}}}}'"
        )


def _other_columns(entries: list[_Entry]) -> list[str]:
    """Those of plain values."""
    cells = (item for entry in entries for item in entry.row.items())
    return list(dict.fromkeys(name for name, value in cells if not isinstance(value, dict | list)))


def _with_prompts(entries: list[_Entry], scorer: Scorer) -> list[_Entry]:
    """If none of the scored ones was found, they are taken from a column of any name that has most of them."""
    asked = {row.text.strip() for row in scorer.rows}
    if any(entry.prompts & asked for entry in entries):
        return entries
    for name in _other_columns(entries):
        texts = [str(entry.row.get(name)).strip() for entry in entries]
        if 2 * len(asked.intersection(texts)) > len(asked):
            return [entry._replace(prompts={text}) for entry, text in zip(entries, texts, strict=True)]
    return entries


def _entries(run: Run, source: Source, columns: dict[str, str], scorer: Scorer) -> list[_Entry]:
    trained = run.config.data.sources("train")[0].columns or {}
    known = {*_ANSWERS, *known_columns(None), *known_columns(trained), *map(column_key, columns.values())}
    rows, named = _rows(run, source, known), columns.get("response")
    column = _answer_column(source.path, rows, named, next(iter(names_in(trained.get("response", "")))))
    cells = [None if (value := cell(row, column)) is MISSING else value for row in rows]
    replies = list(map(_reply_in, cells))
    values = [reply["content"] if reply else value for reply, value in zip(replies, cells, strict=True)]
    if not named:
        _check_guess(source.path, column, values, scorer)
    entries = []
    for row, reply, value in zip(rows, replies, values, strict=True):
        rest = {name: row[name] for name in row if name != column}
        if reply and reply.get("tool_calls"):
            rest["tool_calls"] = reply["tool_calls"]
        try:
            text = (as_json if isinstance(value, dict | list) else as_text)(value, "an answer")
            asking = row if reply or column == columns.get("prompt") else rest
            prompts = _prompts(run, asking, columns.get("prompt")) if asking else set()
        except BadRow as fault:
            raise UserError(f"--against: {source.path}: {fault}") from None
        is_answer = value is not None or rest.get("tool_calls")
        entries.append(_Entry(prompts, row.get("line"), text if is_answer else None, rest))
    return entries if "prompt" in columns else _with_prompts(entries, scorer)


def _in_order(path: str, entries: list[_Entry], scorer: Scorer, is_whole: bool) -> list[_Entry]:
    """Without prompts, only the count can show that they belong to these rows."""
    places = sorted({(each.source, each.line) for row in scorer.rows for each in (row, *row.others)})
    require(
        is_whole and len(entries) in (len(scorer.rows), len(places)),
        f"--against: {path} has {counted(len(entries), 'answer')} and no prompts, and "
        f"{counted(len(scorer.rows), 'prompt')} are scored{'' if is_whole else ', which are not all of their file'}. "
        "Put each answer's prompt beside it, in a column named prompt.",
    )
    if failed := [number for number, entry in enumerate(entries, 1) if entry.text is None]:
        raise UserError(f"--against: {path} has no answer in {counted(len(failed), 'row')}, first in row {failed[0]}.")
    if any(entry.row for entry in entries):
        log.warning(f"No column of {path} says which row an answer is for, so they are taken in order.")
    if len(entries) == len(scorer.rows):
        return entries
    by_place = dict(zip(places, entries, strict=True))
    return [by_place[row.source, row.line] for row in scorer.rows]


def _key(value: Any) -> str:
    """The same for a number in JSON as for its text in a CSV."""
    return str(value).strip().removesuffix(".0")


def _by_column(path: str, entries: list[_Entry], scorer: Scorer, is_whole: bool) -> list[list[_Entry]] | None:
    """If the file has one that tells the rows apart, such as an id. Only a whole file shows lines to be off by one."""
    for name in _other_columns(entries):
        values = [cell(row.row or {}, name) for row in scorer.rows]
        if name == "line" and MISSING in values and is_whole:
            values = [row.line for row in scorer.rows]
        if MISSING in values or len(set(map(_key, values))) < len(values):
            continue
        having = defaultdict(list)
        for entry in entries:
            if entry.text is not None:
                having[_key(entry.row.get(name))].append(entry)
        if missing := [value for value in values if not having[_key(value)]]:
            raise UserError(
                f"--against: {path} has no answer to {len(missing):,} of the {counted(len(values), 'prompt')}, such as "
                f"that whose {name} is {missing[0]!r:.80}. Add them, or give each answer a column named prompt."
            )
        return [having[_key(value)] for value in values]
    return None


def _by_prompt(path: str, entries: list[_Entry], scorer: Scorer) -> list[list[_Entry]]:
    """Chats that end in the same message are told apart by their lines."""
    having, asking, found = defaultdict(list), defaultdict(list), []
    for entry in entries:
        for prompt in entry.prompts if entry.text is not None else ():
            having[prompt].append(entry)
    for row in scorer.rows:
        asking[row.text.strip()].append(row)
    missing = [row for row in scorer.rows if not having[row.text.strip()]]
    if missing:
        raise UserError(
            f"--against: {path} has no answer to {len(missing):,} of the {counted(len(scorer.rows), 'prompt')}, such "
            f"as that of {missing[0].place}: {missing[0].text!r:.80}. Add them, with the prompts as they stand there."
        )
    for row in scorer.rows:
        candidates = having[row.text.strip()]
        if len(asking[row.text.strip()]) > 1 or (row.pictures and len(candidates) > 1):
            candidates = [entry for entry in candidates if str(entry.line) == str(row.line)]
            require(
                candidates,
                f"--against: other rows end in the same message as {row.place}, and {path} does not say whose each "
                "answer is. Give it a column named line, with the row's line.",
            )
        found.append(candidates)
    return found


def _matched(path: str, entries: list[_Entry], scorer: Scorer, is_whole: bool) -> list[_Entry]:
    """One for each scored row."""
    has_prompts = any(entry.prompts for entry in entries)
    found = _by_prompt(path, entries, scorer) if has_prompts else _by_column(path, entries, scorer, is_whole)
    if not found:
        return _in_order(path, entries, scorer, is_whole)
    if several := sum(len({entry.text for entry in candidates}) > 1 for candidates in found):
        log.warning(f"{path} has several different answers to {counted(several, 'prompt')}. The first one counts.")
    return [candidates[0] for candidates in found]


class AnswerFile:
    def __init__(self, named: Any, run: Run, scorer: Scorer, is_whole: bool) -> None:
        """`is_whole` says that the scored rows are all those of their file."""
        source, columns = _source(named)
        self.name, self.source = Path(source.path).name, source.path
        require(
            not any(prediction.get("earlier") for prediction in scorer.predictions),
            "--against: these chats are scored at every turn, and a file has one answer for each. Name a model.",
        )
        is_text = source.path.lower().endswith(".txt")
        entries = _lines(source) if is_text else _entries(run, source, columns, scorer)
        self.answers = []
        for row, entry in zip(scorer.rows, _matched(source.path, entries, scorer, is_whole), strict=True):
            reasoning, text = parted(entry.text or "")
            reply = scorer.replies.reply([], text, row.conversation)
            reply = reply._replace(reasoning=reasoning or reply.reasoning)
            if isinstance(entry.row.get("tool_calls"), list):
                reply = reply._replace(calls=read_calls(entry.row))
            self.answers.append(Answer(reply, as_flag(optional(entry.row, "stopped", "tuned_stopped")) is not False))
        if empty := sum(not answer.reply.text for answer in self.answers):
            log.warning(f"{source.path} has {counted(empty, 'empty answer')}. An empty answer counts as wrong.")
        if all(a.reply.text == row["reference"] for a, row in zip(self.answers, scorer.predictions, strict=True)):
            log.warning(
                f"Every answer in {source.path} is its row's reference. If another column holds the answers, name it: "
                f"--against '{{path: {source.path}, columns: {{response: COLUMN}}}}'"
            )
