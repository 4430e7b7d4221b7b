"""Prompts for a run's model, made exactly as they were in training."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ltune.config import Source
from ltune.data.corpus import Corpus
from ltune.data.reading.rows import BadRow, Tally
from ltune.data.reading.sources import open_tables
from ltune.data.shapes.detect import known_columns, prompt_shape
from ltune.data.shapes.records import Conversation, Labelled, Pair
from ltune.data.tokens.encode import Encoder
from ltune.errors import UserError, require
from ltune.run.loader import Run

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
    for source, line, row, record in corpus.records(encoder.config.data.system_prompt):
        if isinstance(record, Pair) or (isinstance(record, Labelled) and record.is_good):
            record = record[0]
        if isinstance(record, Conversation):
            for turn in _turns(record, record.answers()[-1:], encoder):
                yield Question(source, line, *turn, row, record)


def earlier_questions(question: Question, encoder: Encoder) -> list[Question]:
    """The other trained answers of its conversation."""
    chat = question.conversation
    if not chat or encoder.config.data.train_on == "last_response":
        return []
    return [Question(question.source, question.line, *turn) for turn in _turns(chat, chat.answers()[:-1], encoder)]


def prompt_ids(run: Run, conversation: Conversation, system: str | None = None) -> list[int]:
    """A model that was trained on plain text continues the last message instead of answering it."""
    messages = conversation.messages
    if not run.record.is_chat:
        require(not system, "This run was trained on plain text, which has no system prompt. Remove --system.")
        return run.encoder.tokenizer.encode_document(messages[-1]["content"])
    system = run.config.data.system_prompt if system is None else system
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    try:
        return run.encoder.prompt(conversation._replace(messages=messages))[1]
    except BadRow as fault:
        raise UserError(f"This run's template cannot take the prompt: {fault}.") from None


def read_prompts(run: Run, source: Source, system: str | None) -> list[Question]:
    """The prompts in a file: in the run's columns, in a known shape, or in a column of their own.

    Answers are left aside.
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
                text = conversation.messages[-1]["content"]
                found.append(Question(table.name, line, text, prompt_ids(run, conversation, system), []))
            except BadRow as fault:
                tally.drop(table.name, line, fault)
    require(not tally.errors, "\n  ".join(["Bad rows:", *tally.errors]))
    require(found, f"{source.path} holds no prompts.")
    return found
