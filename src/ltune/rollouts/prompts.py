"""Rows that are prompts. Their other columns travel with them through the token cache, for the rewards to read."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ltune.data.reading.rows import BadRow, Unusable
from ltune.data.shapes.columns import CHATS, PROMPTS, first_column, is_chat
from ltune.data.shapes.images import asking, pictures_in, without_content
from ltune.data.shapes.keys import Keys, is_empty, snake
from ltune.data.shapes.messages import role_of
from ltune.data.shapes.records import Conversation, Message, Record, as_list
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import cell, select
from ltune.data.shapes.shape import Shape, column_names
from ltune.data.tokens.encode import Encoded, Encoder
from ltune.errors import UserError, require
from ltune.images.pictures import Picture
from ltune.rollouts.tools import Toolbox
from ltune.types import Example, Sequence

_REFERENCES = ("answer", "solution", "reference", "ground_truth", "completion", "response", "output", "target", "label")
_OF_THE_PROMPT = ("image", "video", "audio", "pixel_values", "attachments", "context", "history", "chat_history")
"""Columns that start like this are more likely meant for the model than for a reward."""
_OPENS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def _as_messages(value: Any, column: str) -> Any:
    """A table holds them as JSON text. Any other value stays as it is."""
    return as_list(value, column) if isinstance(value, str) and _OPENS_A_CHAT.match(value) else value


def _ends_in_an_answer(chat: Any) -> bool:
    return is_chat(chat) and role_of(chat[-1]) == "assistant"


class Prompt(NamedTuple):
    chat: Conversation
    """Up to where the model answers. Its `alternatives` are further references."""
    reference: Message | None
    row: dict[str, Any]
    is_text: bool
    """Whether the row gives it as text, and not as messages."""
    ids: list[int] = []  # noqa: RUF012 (never changed)
    source: str = ""
    line: int = 0

    @classmethod
    def of(cls, example: Example) -> "Prompt":
        (sequence,) = example
        (messages, tools, variables, *alternatives), *rest = json.loads(sequence.extras["prompt"].tobytes())
        pictures = (Picture(image.source, image.is_data) for image in sequence.images)
        for message in (message for message in messages if "images" in message):
            message["images"] = list(islice(pictures, message["images"]))
        chat = Conversation(messages, tools, variables=variables, alternatives=tuple(alternatives))
        return cls(chat, *rest)._replace(ids=sequence.id_list(), source=sequence.source, line=sequence.line)

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    @property
    def text(self) -> str:
        return self.chat.messages[-1]["content"]

    def as_bytes(self) -> bytes:
        """Of images it has only the count. The sequence has the rest."""
        messages = [m | {"images": len(m["images"])} if "images" in m else m for m in self.chat.messages]
        chat, row = (messages, self.chat.tools, self.chat.variables, *self.chat.alternatives), self.row
        return json.dumps(
            [chat, self.reference, row if messages == self.chat.messages else without_content(row), self.is_text],
            default=str,
        ).encode()


@dataclass(frozen=True)
class PromptShape(Shape):
    """With `response` among its columns, that is the reference. So is the answer that ends a chat."""

    @property
    def takes_references(self) -> bool:
        return True

    def read_with_rest(self, row: dict[str, Any], system_prompt: str | None) -> tuple[Record, set[str]]:
        prompt, passed_over = super().read_with_rest(row, system_prompt)
        return Prompt(*prompt)._replace(row=row), passed_over - row.keys()

    def _problem(self, key: str, value: Any, row: dict[str, Any]) -> str | None:
        return super()._problem(key, value, row) if key.startswith(_OF_THE_PROMPT) else None

    def _prompt(self, row: dict[str, Any]) -> Any:
        column = self.columns.get("prompt", "")
        prompt = _as_messages(super()._prompt(row), column)
        if not _ends_in_an_answer(prompt):
            return prompt
        if snake(column) not in CHATS:  # TRL has the model continue it
            raise BadRow(
                "the prompt ends in an answer",
                "ltune does not continue one. Remove it, or if it is the reference, set "
                f"data.columns: {{messages: {column}}}",
            )
        return prompt[:-1] if "response" in self.columns else prompt

    def _pair(self, row: dict[str, Any], known: dict[str, Any]) -> list[Any]:
        if "prompt" not in self.columns and not self._images(row, known):  # an environment writes it
            return [{"role": "user", "content": ""}]
        if "response" in self.columns and is_empty(select(row, self.columns["response"])):
            return replace(self, columns={k: v for k, v in self.columns.items() if k != "response"})._pair(row, known)
        return super()._pair(row, known)

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        chat = super()._record(row, known, system_prompt, keys)
        assert isinstance(chat, Conversation)
        messages = list(chat.messages)
        reference = messages.pop() if messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] == "assistant":
            raise BadRow("no prompt to answer", "it must end in a user's message or a tool's result")
        is_text = "prompt" in self.columns and not isinstance(self._prompt(row), list)
        return Prompt(chat._replace(messages=messages), reference, row, is_text)


def _are_prompts(sample: Sample, column: str) -> bool:
    """Whether its chats are unanswered, and so can have a reference beside them."""
    with suppress(BadRow):
        chats = [_as_messages(cell(row, column), column) for row in sample.rows]
        return isinstance(chats[0], list) and not any(map(_ends_in_an_answer, chats))
    return False


def _shape(sample: Sample, needs_prompt: bool) -> Shape:
    sample.require_columns()
    columns, source = dict(sample.columns), sample.source
    for role in columns.keys() - {"prompt", "response", "messages", "system"}:
        raise UserError(f"{source}: data.columns names {role}, and this objective reads prompts.", "data.columns")
    free = {key: name for key, name in sample.names.items() if key not in column_names(columns)}
    if not columns.keys() & {"prompt", "messages"}:
        found = [free[key] for key in (*PROMPTS, "problem", *CHATS) if key in free]
        found = [free["prompt"]] if "prompt" in free else found or [free[k] for k in ("input", "text") if k in free]
        require(
            len(found) == 1 or not (found or (needs_prompt and not sample.image)),
            f"{source}: {' and '.join(found) + ' could each be' if found else 'no column is known to be'} the prompt. "
            f"{sample.listing} Name it, as in\n  data.columns: {{prompt: question}}\n"
            "and add `response: answer` for a column with the reference.",
            "data.columns",
        )
        columns |= {"messages" if snake(name) in CHATS else "prompt": name for name in found}
    if "messages" in columns and _are_prompts(sample, columns["messages"]):
        columns["prompt"] = columns.pop("messages")
    is_asked = "prompt" in columns or (sample.image and "messages" not in columns)
    if is_asked and "response" not in columns and (reference := first_column(free, _REFERENCES)):
        columns["response"] = reference
    name = "instruction" if snake(columns.get("prompt", "")) == "instruction" and not sample.columns else "pair"
    return PromptShape(**asdict(replace(sample.blank, name=name, columns=columns, is_named=bool(sample.columns))))


class PromptEncoder(Encoder):
    """An example is one sequence, of which nothing is trained. A prompt is never cut."""

    has_answers = False

    @staticmethod
    def detect(sample: Sample) -> Shape:
        return _shape(sample, needs_prompt=True)

    def check_options(self) -> None:
        super().check_options()
        data, name = self.config.data, self.config.objective_part.name
        for key, is_set in (
            ("packing", data.packing),
            ("train_on", data.train_on != "responses"),
            ("truncation", data.truncation == "left"),
        ):
            reason = f"objective: {name} trains on the answers that it samples for whole prompts"
            require(not is_set, f"data.{key} has no effect, since {reason}. Remove it.", f"data.{key}")

    @cached_property
    def _definitions(self) -> list[dict[str, Any]]:
        arguments = self.config.objective_part.arguments
        return Toolbox(arguments.get("tools") or [], arguments.get("environment")).definitions

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(json.dumps([super().fingerprint, self._definitions]).encode())

    def _with_tools(self, chat: Conversation) -> Conversation:
        names = [tool["function"]["name"] for tool in self._definitions]
        own = [tool for tool in chat.tools or () if tool["function"].get("name") not in names]
        return chat._replace(tools=[*own, *self._definitions] or None)

    def first_side(self, record: Record) -> Record:
        """With the reference as its answer, unless tools are to be called on the way there."""
        assert isinstance(record, Prompt)
        answers = [record.reference] if record.reference and not self._definitions else []
        history = frozenset(range(len(record.chat.messages)))
        chat = record.chat._replace(messages=[*record.chat.messages, *answers], context_only=history)
        return chat if answers else chat._replace(alternatives=())

    def encode(self, record: Record) -> Encoded:
        assert isinstance(record, Prompt)
        prompt = record._replace(chat=self._with_tools(record.chat))
        ids = self.prompt(prompt.chat)[1]
        if len(ids) > self.config.data.cutoff_len:
            raise Unusable("longer than cutoff_len", f"the prompt has {len(ids)} tokens")
        extras = {"prompt": np.frombuffer(prompt.as_bytes(), np.uint8)}
        return Encoded((Sequence.of(ids, [False] * len(ids), extras=extras),))


class EnvironmentEncoder(PromptEncoder):
    """An environment may write the prompt, or a part of it, from any of a row's columns."""

    @staticmethod
    def detect(sample: Sample) -> Shape:
        return _shape(sample, needs_prompt=False)

    def first_side(self, record: Record) -> Record:
        assert isinstance(record, Prompt)
        pictures, text = list(pictures_in(record)), json.dumps(record.row, default=str, sort_keys=True)
        return Conversation([asking(text, pictures)])
