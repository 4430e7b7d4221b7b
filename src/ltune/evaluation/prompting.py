"""A fair chance for a model that was not trained on the task: an instruction, and a few training rows to go by."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.evaluation.prompts import EvalRow
from ltune.loading.data import data_config
from ltune.loading.lineage import trained_prompts
from ltune.loading.pretrained import Pretrained
from ltune.run.parent import Prompts
from ltune.run.run import Run

log = logging.getLogger(__name__)

SHOTS = 3
_READ_ROWS = 20_000
"""Of each source, among which the examples are drawn."""
_CANDIDATES = 64
_INSTRUCTION = "Answer the last message in exactly the form of the earlier answers, and write nothing else."


class Shot(NamedTuple):
    source: str
    line: int
    messages: list[Message]
    """Through its last trained answer, without a system message."""


def without_system(messages: list[Message]) -> tuple[str, list[Message]]:
    return (messages[0]["content"], messages[1:]) if messages[0]["role"] == "system" else ("", messages)


def _candidates(run: Run) -> Iterator[tuple[Shot, int]]:
    """Rows that it was trained on, each with its prompt's digest. Runs on one file get them in one order."""
    data, trained = DataModule(data_config(run)), trained_prompts(run)
    readers, encoder = data.readers("train"), data.encoder
    rows = [(reader, row) for reader in readers for row in islice(reader.select(reader.source.fraction), _READ_ROWS)]
    for number in np.random.default_rng(0).permutation(len(rows)):
        reader, (table, _, row, _) = rows[number]
        if not isinstance(row.value, dict) or (shape := reader.shape(table)).is_text:
            continue
        encoded = encoder(reader.tables[table].name, shape, row)
        if isinstance(encoded, BadRow) or (trained is not None and np.uint64(encoded.prompt_hash) not in trained):
            continue
        chat = encoder.first_side(shape.read(row.value, None))
        if encoded.example[0].imitated and isinstance(chat, Conversation) and chat.answers():
            _, messages = without_system(chat.messages[: chat.answers()[-1] + 1])
            yield Shot(reader.tables[table].name, row.line, messages), encoded.prompt_hash


def choose_shots(run: Run, count: int, scored: Prompts) -> list[Shot]:
    """One more than `count`, for a row that is itself among them. Unscored rows with new answers come first."""
    require(not isinstance(run, Pretrained), "It is no run, so it has no training rows")
    ranked, answers = [], set()
    for shot, prompt in islice(_candidates(run), count + _CANDIDATES):
        answer = str(shot.messages[-1])
        ranked.append(((np.uint64(prompt) in scored, answer in answers), shot))
        answers.add(answer)
    require(ranked, "No row of the training data is a trained answer to a prompt")
    return [shot for _, shot in sorted(ranked, key=lambda entry: entry[0])[: count + 1]]


@dataclass(frozen=True)
class Prompting:
    instruction: str
    replaces: str | None
    """The run's system prompt, if the instruction is the user's own. Otherwise it follows that."""
    shots: list[Shot]
    count: int

    def chats(self, row: EvalRow) -> Iterator[Conversation]:
        """With all the examples, and then with ever fewer, for a model that has no room. The last is bare."""
        history = row.history
        own, messages = without_system(history.messages)
        system = "\n\n".join(filter(None, ("" if own == self.replaces else own, self.instruction)))
        opening = [{"role": "system", "content": system}] if system else []
        shots = [shot for shot in self.shots if shot.messages[: len(messages)] != messages][: self.count]
        for count in range(len(shots), -1, -1):
            examples = [message for shot in shots[:count] for message in shot.messages]
            yield history._replace(messages=[*opening, *examples, *messages], context_only=frozenset())
        yield history

    @property
    def described(self) -> dict[str, Any]:
        shots = [{"source": shot.source, "line": shot.line} for shot in self.shots[: self.count]]
        return {"system": self.instruction, "shots": shots}


def choose_prompting(
    run: Run, system: str | None, count: int | None, labels: Collection[str], scored: Prompts
) -> Prompting | None:
    """`system` and `count` are the user's, if given. None if there is nothing to add to the rows."""
    shots = []
    try:
        shots = choose_shots(run, count or SHOTS, scored) if count != 0 else []
    except UserError as error:
        reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
        require(count is None, f"--shots: {reason} Remove it, and give an instruction with --system.")
        if system is None and not isinstance(run, Pretrained):
            log.warning(f"No model is shown examples. {reason} --system gives an instruction instead.")
    if system is not None:
        return Prompting(system, run.config.data.system_prompt, shots, count or SHOTS) if system or shots else None
    choices = f" The answer is one of: {', '.join(labels)}." if labels else ""
    return Prompting(_INSTRUCTION + choices, None, shots, count or SHOTS) if shots else None
