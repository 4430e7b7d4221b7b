"""Answers that some other system has written to a file, matched to the rows of an evaluation."""

import logging
from collections import defaultdict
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
from ltune.endpoint import is_endpoint
from ltune.errors import UserError, did_you_mean, require
from ltune.evaluation.chat_models import read_calls
from ltune.evaluation.prompts import sample_for
from ltune.evaluation.scorer import Answer, Scorer
from ltune.run.run import Run

log = logging.getLogger(__name__)

_ANSWERS = ("tuned", "prediction", "predicted", "hypothesis", "generated", "response", "answer", "output", "completion")
"""The first of these that a file has. It may have the reference too, under a later one."""


class _Entry(NamedTuple):
    prompts: set[str]
    """What its row may ask, by each way to read it."""
    line: Any
    """Of the scored file, if it says so."""
    text: str
    row: dict[str, Any]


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


def _read(run: Run, source: Source, columns: dict[str, str]) -> list[_Entry]:
    if source.path.lower().endswith(".txt"):  # an empty line is an answer too
        try:
            text = source.local_path.read_text(source.encoding or "utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(f"--against: cannot read {source.path}: {error}. Save it as UTF-8.") from None
        return [_Entry(set(), None, line, {}) for line in text.removesuffix("\n").split("\n")]
    trained = run.config.data.sources("train")[0].columns or {}
    known = {*_ANSWERS, *known_columns(None), *known_columns(trained), *map(column_key, columns.values())}
    config, rows = replace(run.config, data=replace(run.config.data, streaming=False)), []
    for table in open_tables(source, "val", known, config):
        for line, row in table.rows():
            if isinstance(row, BadRow):
                raise UserError(f"--against: {table.name}:{line}: {row}")
            rows.append(row)
    require(rows, f"--against: {source.path} holds no answers.")
    column = _answer_column(
        source.path, rows, columns.get("response"), next(iter(names_in(trained.get("response", ""))))
    )
    entries = []
    for row in rows:
        value = optional(row, column)
        try:
            text = (as_json if isinstance(value, dict | list) else as_text)(value, "an answer")
            prompts = _prompts(run, row, columns.get("prompt")) if len(row) > 1 else set()
        except BadRow as fault:
            raise UserError(f"--against: {source.path}: {fault}") from None
        entries.append(_Entry(prompts, row.get("line"), text, row))
    return entries


def _in_order(path: str, entries: list[_Entry], scorer: Scorer, is_whole: bool) -> list[_Entry]:
    """Without prompts, only the count can show that they belong to these rows."""
    places = sorted({(each.source, each.line) for row in scorer.rows for each in (row, *row.others)})
    require(
        is_whole and len(entries) in (len(scorer.rows), len(places)),
        f"--against: {path} has {counted(len(entries), 'answer')} and no prompts, and "
        f"{counted(len(scorer.rows), 'prompt')} are scored{'' if is_whole else ', which are not all of their file'}. "
        "Put each answer's prompt beside it, in a column named prompt.",
    )
    if len(entries) == len(scorer.rows):
        return entries
    by_place = dict(zip(places, entries, strict=True))
    return [by_place[row.source, row.line] for row in scorer.rows]


def _by_prompt(path: str, entries: list[_Entry], scorer: Scorer) -> list[_Entry]:
    """Chats that end in the same message are told apart by their lines."""
    having, asking, found = defaultdict(list), defaultdict(list), []
    for entry in entries:
        for prompt in entry.prompts:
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
        if len(asking[row.text.strip()]) > 1:
            candidates = [entry for entry in candidates if str(entry.line) == str(row.line)]
            require(
                candidates,
                f"--against: other rows end in the same message as {row.place}, and {path} does not say whose each "
                "answer is. Give it a column named line, with the row's line.",
            )
        found.append(candidates[0])
    return found


class AnswerFile:
    def __init__(self, named: Any, run: Run, scorer: Scorer, is_whole: bool) -> None:
        """`is_whole` says that the scored rows are all those of their file."""
        source, columns = _source(named)
        self.name, self.source = Path(source.path).name, source.path
        require(
            not any(prediction.get("earlier") for prediction in scorer.predictions),
            "--against: these chats are scored at every turn, and a file has one answer for each. Name a model.",
        )
        entries = _read(run, source, columns)
        has_prompts = any(entry.prompts for entry in entries)
        match = (
            _by_prompt(source.path, entries, scorer)
            if has_prompts
            else _in_order(source.path, entries, scorer, is_whole)
        )
        self.answers = []
        for row, entry in zip(scorer.rows, match, strict=True):
            reply = scorer.replies.reply([], entry.text, row.conversation)
            if isinstance(entry.row.get("tool_calls"), list):
                reply = reply._replace(calls=read_calls(entry.row))
            self.answers.append(Answer(reply, as_flag(optional(entry.row, "stopped", "tuned_stopped")) is not False))
        if all(a.reply.text == row["reference"] for a, row in zip(self.answers, scorer.predictions, strict=True)):
            log.warning(
                f"Every answer in {source.path} is its row's reference. If another column holds the answers, name it: "
                f"--against '{{path: {source.path}, columns: {{response: COLUMN}}}}'"
            )
