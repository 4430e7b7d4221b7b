"""Prompts for a run's model, made exactly as they were in training."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ltune.config import Config, Source
from ltune.config.parts import PREFERENCES
from ltune.data.corpus import Corpus
from ltune.data.reading.rows import BadRow, Tally
from ltune.data.reading.sources import open_tables
from ltune.data.shapes.detect import detect_shape, known_columns, prompt_shape
from ltune.data.shapes.messages import read_conversation, unwrap_tools
from ltune.data.shapes.records import Conversation, Labelled, Pair
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.template import Tools
from ltune.errors import UserError, require
from ltune.run.loader import Run
from ltune.types import Example, Sequence

log = logging.getLogger(__name__)


class Question(NamedTuple):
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

    @property
    def columns(self) -> Any:
        """The row in JSON's values. A Parquet cell may be a date or NaN."""
        return json.loads(json.dumps(self.row, default=str), parse_constant=lambda _: None)


def _turns(
    conversation: Conversation, answers: list[int], encoder: Encoder
) -> Iterator[tuple[str, list[int], list[int]]]:
    """Whole, whatever `cutoff_len` is."""
    dialogue = encoder.dialogue(conversation)
    for index in answers:
        history = dialogue.messages[:index]
        prompt, span = dialogue.turn(history, dialogue.messages[index])
        if len(prompt) < (encoder.max_positions or len(prompt) + 1):
            yield history[-1]["content"], prompt, span[:-1]


def questions(corpus: Corpus, encoder: Encoder) -> Iterator[Question]:
    """The last trained answer of each conversation that is to be imitated."""
    has_own_loss = encoder.rows not in PREFERENCES  # theirs is the objective's
    for source, line, row, record, example in corpus.records(encoder.config.data.system_prompt):
        if isinstance(record, Pair) or (isinstance(record, Labelled) and record.is_good):
            record = record[0]
        if isinstance(record, Conversation):
            for turn in _turns(record, record.answers()[-1:], encoder):
                yield Question(source, line, *turn, row, record, example if has_own_loss else ())


def room_for(asked: list[Question]) -> int:
    """The most tokens in an answer, unless the user says."""
    return max(len(question.answer) for question in asked) * 3 // 2 + 8


def earlier_questions(question: Question, encoder: Encoder) -> list[Question]:
    """The other trained answers of its conversation."""
    chat = question.conversation
    if not chat or encoder.config.data.train_on == "last_response":
        return []
    return [Question(question.source, question.line, *turn) for turn in _turns(chat, chat.answers()[:-1], encoder)]


def label_spans(labels: Collection[str], asked: list[Question], encoder: Encoder) -> dict[str, list[int]]:
    """Each label's tokens and the stop token: as a reference has them, or else as the first reference would."""
    chat, decode = asked[0].conversation, encoder.tokenizer.decode
    assert chat
    dialogue, index = encoder.dialogue(chat), chat.answers()[-1]
    history, answer, first = dialogue.messages[:index], dialogue.messages[index], decode(asked[0].answer).strip()

    def span(label: str) -> list[int]:
        content = answer["content"].replace(first, label) if first and first in answer["content"] else label
        return dialogue.turn(history, answer | {"content": content})[1]

    stop = dialogue.turn(history, answer)[1][-1:]
    spans = {decode(question.answer).strip(): question.answer + stop for question in asked}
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
        require(not system, "This run was trained on plain text, which has no system prompt. Remove --system.")
        require(not conversation.tools, "This run was trained on plain text, which has no tools. Remove them.")
        return run.encoder.tokenizer.encode_document(conversation.messages[-1]["content"])
    try:
        return run.encoder.prompt(with_system(run, conversation, system))[1]
    except BadRow as fault:
        raise UserError(f"This run's template cannot take the prompt: {fault}.") from None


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


def _with_answer(run: Run, question: Question, config: Config, system: str | None) -> Question:
    """If its row has one, where training would look for it."""
    asked, row, columns = question.conversation, question.row or {}, config.data.sources("train")[0].columns
    assert asked
    with suppress(UserError, BadRow):
        whole = detect_shape(question.source, [row], columns, config).read(row, None)
        if run.record.is_chat and isinstance(whole, Conversation) and whole.messages[:-1] == asked.messages:
            dialogue = run.encoder.dialogue(with_system(run, whole._replace(tools=asked.tools), system))
            prompt, span = dialogue.turn(dialogue.messages[:-1], dialogue.messages[-1])
            ids = np.array(prompt + span, np.int32)[: run.encoder.max_positions]
            return question._replace(answer=span[:-1], example=(Sequence(ids, np.arange(len(ids)) >= len(prompt)),))
    return question


def read_prompts(run: Run, source: Source, system: str | None, tools: Tools = None) -> list[Question]:
    """The prompts in a file: in the run's columns, in a known shape, or in a column of their own.

    `tools` are for the rows that have none.
    """
    columns = run.config.data.sources("train")[0].columns
    if transform := run.written.data.transform:
        log.warning(f"Training rows went through {transform}. These prompts are taken as they are.")
    tally, found = Tally(), []
    config = replace(run.config, data=replace(run.config.data, rules="auto", streaming=False))
    rules = config.data.rules_version
    for table in open_tables(source, "val", known_columns(columns, rules) | known_columns(None, rules), config):
        shape = None
        for line, row in table.rows():
            try:
                if isinstance(row, BadRow):
                    raise row
                shape = shape or prompt_shape(table.name, row, columns, config.data)
                conversation = shape.read_prompt(row)
                conversation = conversation._replace(tools=conversation.tools or tools)
                text, ids = conversation.messages[-1]["content"], prompt_ids(run, conversation, system)
                question = Question(table.name, line, text, ids, [], row, conversation)
                found.append(_with_answer(run, question, config, system))
            except BadRow as fault:
                tally.drop(table.name, line, fault)
    require(not tally.errors, "\n  ".join(["Bad rows:", *tally.errors]))
    require(found, f"{source.path} holds no prompts.")
    return found
