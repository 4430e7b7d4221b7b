"""Prompts for a run's model, made exactly as they were in training."""

from collections.abc import Iterator
from typing import NamedTuple

from ltune.config import Source
from ltune.data.corpus import Corpus
from ltune.data.encode import Encoder
from ltune.data.formats import known_columns, prompt_shape
from ltune.data.records import Conversation, Message
from ltune.data.rows import BadRow, Tally
from ltune.data.sources import open_tables
from ltune.data.template import Tools
from ltune.errors import UserError, require
from ltune.ship.run import Run


class Question(NamedTuple):
    source: str
    line: int
    text: str
    """The last message before the answer."""
    prompt: list[int]
    answer: list[int]
    """Without the stop token."""


def questions(corpus: Corpus, encoder: Encoder) -> Iterator[Question]:
    """The last trained answer of each conversation, whole, whatever `cutoff_len` is."""
    for source, line, record in corpus.records(encoder.config.data.system_prompt):
        if isinstance(record, Conversation) and (answers := record.answers()):
            history = record.messages[: answers[-1]]
            prompt, span = encoder.turn(history, record.messages[answers[-1]], record.tools)
            if len(prompt) < (encoder.max_positions or len(prompt) + 1):
                yield Question(source, line, history[-1]["content"], prompt, span[:-1])


def prompt_ids(run: Run, messages: list[Message], tools: Tools = None, system: str | None = None) -> list[int]:
    """A model that was trained on plain text continues the last message instead of answering it."""
    if not run.record.is_chat:
        require(not system, "This run was trained on plain text, which has no system prompt. Remove --system.")
        return run.encoder.tokenizer.encode_document(messages[-1]["content"])
    system = run.config.data.system_prompt if system is None else system
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    try:
        return run.encoder.prompt(messages, tools)[1]
    except BadRow as fault:
        raise UserError(f"This run's template cannot take the prompt: {fault}.") from None


def read_prompts(run: Run, path: str, system: str | None) -> list[Question]:
    """The prompts in a file: in the run's columns, in a known shape, or in a column of their own.

    Answers are left aside.
    """
    columns = run.config.data.sources("train")[0].columns
    tally, found = Tally(), []
    for table in open_tables(Source(path), "val", known_columns(columns) | known_columns(None), False, None):
        shape = None
        for line, row in table.rows():
            try:
                if isinstance(row, BadRow):
                    raise row
                shape = shape or prompt_shape(table.name, row, columns)
                messages, tools, _ = shape.read_prompt(row)
                found.append(
                    Question(table.name, line, messages[-1]["content"], prompt_ids(run, messages, tools, system), [])
                )
            except BadRow as fault:
                tally.drop(table.name, line, fault)
    require(not tally.errors, "\n  ".join(["Bad rows:", *tally.errors]))
    require(found, f"{path} holds no prompts.")
    return found
