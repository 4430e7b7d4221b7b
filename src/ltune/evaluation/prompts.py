"""Prompts for a run's model, made exactly as they were in training."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ltune.config import Source
from ltune.data.corpus import Corpus
from ltune.data.reading.rows import BadRow, Tally, listing
from ltune.data.reading.sources import Table, open_tables
from ltune.data.reading.transform import Transformed
from ltune.data.shapes.detect import known_columns, prompt_shape
from ltune.data.shapes.images import pictures_in, without_content
from ltune.data.shapes.messages import read_conversation, unwrap_tools
from ltune.data.shapes.records import Conversation, as_text
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import MISSING, cell, names_in
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.template import Tools
from ltune.engine.grammars import Grammar, Grammars, Schema
from ltune.engine.replies import Replies
from ltune.engine.tool_calls import definitions
from ltune.errors import UserError, require
from ltune.images.pictures import Picture
from ltune.loading.data import load_encoder
from ltune.run.run import Run
from ltune.types import Example, Sequence

log = logging.getLogger(__name__)


class EvalRow(NamedTuple):
    source: str
    line: int
    text: str
    """The last message before the answer."""
    prompt: list[int]
    answer: list[int]
    """Without the stop token."""
    row: dict[str, Any] | None = None
    conversation: Conversation | None = None
    example: Example = ()
    """The row as it is trained."""
    turn: int | None = None
    """The answer's index in the conversation, if that has it."""
    others: tuple["EvalRow", ...] = ()
    """Further right answers to the same prompt."""

    @property
    def history(self) -> Conversation:
        """What the answer follows."""
        assert self.conversation
        return self.conversation._replace(messages=self.conversation.messages[: self.turn], alternatives=())

    @property
    def pictures(self) -> list[Picture]:
        return list(pictures_in(self.conversation))

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    @property
    def columns(self) -> Any:
        """The row in JSON's values. A Parquet cell may be a date or NaN."""
        row = without_content(self.row) if self.pictures else self.row
        return json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)


def _turns(place: tuple[str, int], chat: Conversation, answers: list[int], encoder: Encoder) -> Iterator[EvalRow]:
    """Whole, whatever `cutoff_len` is."""
    dialogue = encoder.dialogue(chat)
    for index in answers:
        history = dialogue.messages[:index]
        prompt, span = dialogue.turn(history, dialogue.messages[index])
        if len(prompt) < (encoder.max_positions or len(prompt) + 1):
            yield EvalRow(*place, history[-1]["content"], prompt, span[:-1], conversation=chat, turn=index)


def eval_rows(corpus: Corpus, encoder: Encoder) -> Iterator[EvalRow]:
    """The last trained answer of each conversation that is to be imitated."""
    for source, line, row, record, example in corpus.records(encoder.config.data.system_prompt):
        if example[0].imitated and isinstance(chat := encoder.first_side(record), Conversation):
            place, last, sides = (source, line), chat.answers()[-1:], chat.with_each_alternative()
            others = [t._replace(row=row) for side in sides for t in _turns(place, side, side.answers(), encoder)]
            for turn in _turns(place, chat, last, encoder):
                yield turn._replace(row=row, example=example if encoder.has_answers else (), others=tuple(others))


def one_for_each_prompt(rows: Iterable[EvalRow]) -> list[EvalRow]:
    """A row that repeats a prompt gives it further references, and counts in its loss."""
    merged: dict[tuple[int, ...], EvalRow] = {}
    for row in rows:
        if first := merged.get(key := tuple(row.prompt)):
            row = first._replace(example=first.example + row.example, others=(*first.others, row, *row.others))
        merged[key] = row
    return list(merged.values())


def room_for(asked: list[EvalRow]) -> int:
    """The most tokens in an answer, unless the user says."""
    return max(len(each.answer) for question in asked for each in (question, *question.others)) * 3 // 2 + 8


def earlier_turns(question: EvalRow, encoder: Encoder) -> list[EvalRow]:
    """The other trained answers of its conversation."""
    chat = question.conversation
    if not chat or encoder.config.data.train_on == "last_response":
        return []
    return list(_turns((question.source, question.line), chat, chat.answers()[:-1], encoder))


def label_spans(
    labels: Collection[str], asked: list[EvalRow], references: list[str], encoder: Encoder
) -> dict[str, list[int]]:
    """Each label's tokens and the stop token: as a reference has them, or else as the first reference would."""
    chat, first = asked[0].conversation, references[0]
    assert chat
    dialogue, index = encoder.dialogue(chat), chat.answers()[-1]
    history, answer = dialogue.messages[:index], dialogue.messages[index]

    def span(label: str) -> list[int]:
        content = answer["content"].replace(first, label) if first and first in answer["content"] else label
        return dialogue.turn(history, answer | {"content": content})[1]

    stop = dialogue.turn(history, answer)[1][-1:]
    spans = {label: question.answer + stop for label, question in zip(references, asked, strict=True)}
    return {label: spans.get(label) or span(label) for label in sorted(labels)}


def with_system(run: Run, conversation: Conversation, system: str | None = None) -> Conversation:
    """Unless it has a system message of its own. None is the run's."""
    messages, system = conversation.messages, run.config.data.system_prompt if system is None else system
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return conversation._replace(messages=messages)


def prompt_ids(run: Run, conversation: Conversation, system: str | None = None) -> list[int]:
    """A model that was trained on plain text continues the last message instead of answering it."""
    if not run.record.is_chat:
        require(not system, "This model was trained on plain text, which has no system prompt. Remove --system.")
        require(not any(pictures_in(conversation)), "This model was trained on plain text, which has no images.")
        require(not conversation.tools, "This model was trained on plain text, which has no tools. Remove them.")
        return load_encoder(run).tokenizer.encode_document(conversation.messages[-1]["content"])
    try:
        as_text(json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, default=str), "a tool call")
        return load_encoder(run).prompt(with_system(run, conversation, system))[1]
    except BadRow as fault:
        what = "model" if "image" in fault.reason else "model's template"
        raise UserError(f"This {what} cannot take the prompt: {fault}.") from None


def read_tools(path: Path | None) -> Tools:
    """A JSON file of definitions, in any of the forms that rows may have them."""
    if not path:
        return None
    try:
        tools = read_conversation([{"role": "user", "content": "a"}], unwrap_tools(path.read_text("utf-8-sig"))).tools
    except (OSError, UnicodeError, BadRow) as error:
        raise UserError(f"--tools: cannot read {path}: {error}.") from None
    require(
        tools and all("name" in tool.get("function", tool) for tool in tools),
        f"--tools: {path} must be a JSON list of tools, each with a name and the schema of its parameters.",
    )
    return tools


def read_schema(value: str | None) -> Schema | None:
    """A JSON schema, as text or in a file."""
    if value is None:
        return None
    try:
        schema = json.loads(value if value.lstrip().startswith("{") else Path(value).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"--schema: cannot read {value}: {error}.") from None
    require(isinstance(schema, dict), f'--schema: {value} must hold a JSON schema, such as {{"type": "object"}}.')
    return schema


class Constraint:
    """`--schema`, if it is given. A chat with tools may also call one."""

    def __init__(self, run: Run, schema: Schema | None) -> None:
        self.schema, self._built = schema, dict[str, Grammar]()
        self._grammars = Grammars(Replies(load_encoder(run)), run.record.vocabulary.stop_ids)
        try:
            self.grammar(None)  # before weights load
        except UserError as error:
            raise UserError(f"--schema: {error}") from None

    def grammar(self, chat: Conversation | None) -> Grammar | None:
        if self.schema is None:
            return None
        functions, variables = list(definitions(chat and chat.tools).values()), chat.variables if chat else None
        if (key := json.dumps([functions, variables], default=str)) not in self._built:
            self._built[key] = self._grammars.build(self.schema, functions, variables=variables)
        return self._built[key]


def sample_for(run: Run, source: str, row: dict[str, Any], folder: str = "") -> Sample:
    """One row that is to be read in the run's columns. It need not have that of the images."""
    columns = dict(run.config.data.sources("train")[0].columns or {})
    if any(cell(row, name) is MISSING for name in names_in(columns.get("image", ""))):
        columns.pop("image", None)
    return Sample(source, [row], columns, run.config, folder, load_encoder(run).images.has_tower)


def _with_answer(run: Run, question: EvalRow, folder: str, system: str | None) -> EvalRow:
    """If its row has one, where training would look for it."""
    asked, row = question.conversation, question.row or {}
    assert asked
    with suppress(UserError, BadRow):
        whole = sample_for(run, question.source, row, folder).shape(load_encoder(run).detect).read(row, None)
        if run.record.is_chat and isinstance(whole, Conversation) and whole.messages[:-1] == asked.messages:
            dialogue = load_encoder(run).dialogue(with_system(run, whole._replace(tools=asked.tools), system))
            prompt, span = dialogue.turn(dialogue.messages[:-1], dialogue.messages[-1])
            ids = (prompt + span)[: load_encoder(run).max_positions]
            return question._replace(answer=span[:-1], example=(Sequence.of(ids, np.arange(len(ids)) >= len(prompt)),))
    return question


def _as_in_training(run: Run, table: Table) -> Table:
    """Rows go through the run's transform. Lines of text are messages, as --prompt is."""
    if table.name.lower().endswith(".txt") or not run.written.data.transform:
        return table
    run.require_transform()
    return Transformed(table, run.written.data.transform, can_count=True)


def read_prompts(run: Run, source: Source, system: str | None, tools: Tools = None) -> list[EvalRow]:
    """The prompts in a file: in the run's columns, in a known shape, or in a column of their own.

    `tools` are for the rows that have none.
    """
    columns = run.config.data.sources("train")[0].columns
    tally, found = Tally(), list[EvalRow]()
    config = replace(run.config, data=replace(run.config.data, streaming=False))
    for table in open_tables(source, "val", known_columns(columns) | known_columns(None), config):
        of_text = None
        for line, row in _as_in_training(run, table).rows():
            try:
                if isinstance(row, BadRow):
                    raise row
                sample = sample_for(run, f"{table.name}:{line}" if found else table.name, row, table.folder)
                if sample.image:  # any row may be the first with one, and may or may not have a prompt beside it
                    shape = sample.shape(prompt_shape)
                else:
                    shape = of_text = of_text or sample.shape(prompt_shape)
                if run.record.pictures and (name := sample.unread_images(shape)):
                    raise BadRow("an image that the model would not be shown", f"rename the column {name} to image")
                conversation = shape.read_prompt(row)
                conversation = conversation._replace(tools=conversation.tools or tools)
                for picture in pictures_in(conversation):  # so that a fault comes with its line
                    load_encoder(run).images.expanded(picture)
                text, ids = conversation.messages[-1]["content"], prompt_ids(run, conversation, system)
                question = EvalRow(table.name, line, text, ids, [], row, conversation)
                found.append(_with_answer(run, question, table.folder, system))
            except BadRow as fault:
                tally.drop(table.name, line, fault)
    tally.raise_errors("Fix or remove them.")
    require(found, f"{source.path} holds no prompts.")
    if tally.dropped:
        log.info(f"Rows that get no answer: {listing(tally.dropped)}.")
    return found
