"""Row shapes: which columns hold what, and how a row becomes a `Record`."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ltune.data.reading.rows import BadRow, column_key
from ltune.data.shapes import images
from ltune.data.shapes.keys import (
    ENDINGS,
    Keys,
    as_flag,
    as_verdict,
    check_ending,
    is_empty,
    is_harmless,
    refusal,
    snake,
)
from ltune.data.shapes.messages import (
    TRAINING_FLAGS,
    is_content,
    is_message,
    is_turn,
    read_conversation,
    read_system,
    unwrap_tools,
)
from ltune.data.shapes.records import Conversation, Record, Text, Tokenized, as_json, as_list, as_text, parsed
from ltune.data.shapes.references import with_references
from ltune.data.shapes.selectors import is_pattern, names_in, optional, required, select
from ltune.types import IGNORE

CONTEXTS = ("input", "context")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_SYSTEMS = ("system", "system_prompt", "system_instruction")
_TOOLS = ("tools", "functions", "tool_config")
_PREFERENCE = "it marks preferences. To learn from them, set objective: {}"
_REFUSED_KEYS = {
    r"images?(_(url|path)s?)?|pixel_values": "only a prompt or a chat can have images, as paths or as files' bytes",
    r"(video|audio)s?(_(url|path)s?)?|attachments": "ltune trains on text and images only",
    r"chosen|rejected(_(response|messages))?|(non_)?preferred_output": _PREFERENCE.format("dpo"),
    r"seq_lengths|position_ids": "it packs several examples into the row. Give each a row, and set data.packing",
    r"(loss|token)_weights|enable_thinking|chat_template": "ltune cannot apply it to a row",
    r"context|(chat_)?history|documents": "the prompt would lack it. data.columns can name it in a pattern",
}


def filled(value: Any, what: str) -> str:
    text = as_text(value, f"the {what}")
    if not text.strip():
        raise BadRow(f"empty {what}")
    return text


def _read_tokenized(row: dict[str, Any]) -> Tokenized:
    ids = as_list(required(row, "input_ids"), "input_ids")
    lists = {name: as_list(optional(row, name), name) for name in ("labels", "attention_mask", *_MASKS)}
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


def _is_structured(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip()[:2] in ("[[", "[{", '["'))


@dataclass(frozen=True)
class Shape:
    """How the rows of one table are read."""

    name: str
    columns: dict[str, str] = field(default_factory=dict)
    """As in `data.columns`."""
    ignored: tuple[str, ...] = ()
    """The columns of the first rows that nothing reads."""
    is_named: bool = False
    """Whether the user chose the columns. A plain value beside them, such as a weight, is then left on purpose."""
    ignore_keys: tuple[str, ...] = ()
    has_verdicts: bool = False
    """Whether a `label` may mark an answer as bad although the columns are named."""
    has_references: bool = False
    """Whether a list in the last answer's place is several right answers, rather than one in JSON."""
    folder: str = ""
    """What the paths of images are relative to."""
    awaits_images: bool = False
    """Whether a column of images counts beside the named ones, although the first rows have none."""

    def __str__(self) -> str:
        used = ", ".join(f"{role}: {selector!r}" for role, selector in self.columns.items())
        ignored = f"; ignores {', '.join(self.ignored)}" if self.ignored else ""
        return self.name + (f" ({used}{ignored})" if used else "")

    @property
    def is_text(self) -> bool:
        """Whether its rows are plain text, which no chat template renders."""
        return self.name == "text"

    @property
    def takes_images(self) -> bool:
        return not self.is_text and self.name != "tokenized"

    @property
    def has_answers(self) -> bool:
        """Whether each row ends in one answer to imitate."""
        return type(self) is Shape and self.name in ("pair", "instruction", "chat")

    @property
    def takes_references(self) -> bool:
        """Whether a row can list several right answers."""
        return self.has_answers

    @cached_property
    def _taken(self) -> set[str]:
        """The columns that `columns` gives a role, which replaces their usual meaning."""
        names = [name for selector in self.columns.values() for name in (selector, *names_in(selector))]
        return {snake(part) for name in names for part in (name, name.partition(".")[0])}

    def reads(self, column: str, value: Any) -> bool:
        key = snake(column)
        if key in self._taken or self.name == "text":
            return key in self._taken
        if self.name == "tokenized":
            return key in ("input_ids", "labels", "attention_mask", *_MASKS)
        if key in images.COLUMNS and self.takes_images:
            return not self.is_named or self.awaits_images or _is_structured(value) or isinstance(value, bytes)
        if key in ("system", "system_prompt", "tools", "functions"):
            return key.startswith(("tools", "functions")) or "system" not in self.columns
        if self.name == "instruction" and key in (*CONTEXTS, "history"):
            return True
        is_list = _is_structured(value) and (key == "documents" or (key == "history" and self.name == "pair"))
        return is_list or key in ("system_instruction", "tool_config", "chat_template_kwargs")

    def read(self, row: dict[str, Any], system_prompt: str | None) -> Record:
        return self.read_with_rest(row, system_prompt)[0]

    def read_with_rest(self, row: dict[str, Any], system_prompt: str | None) -> tuple[Record, set[str]]:
        """Also the keys that were passed over and are news."""
        keys = Keys(self.ignore_keys)
        row = {
            name: value for name, value in row.items() if snake(name) not in keys.ignore or snake(name) in self._taken
        }
        known = {}
        for name, value in row.items():
            if snake(name) in self._taken:
                continue
            if self.reads(name, value):
                known[snake(name)] = value
            elif snake(name) in ENDINGS:
                if snake(name) != "stopped" or "response" in self._taken:  # not the `reference` beside it
                    check_ending(name, value)
            elif not is_empty(value) and not (is_harmless(name) and not isinstance(value, list)):
                if problem := self._problem(snake(name), value, row):
                    raise refusal(name, problem)
                keys.passed_over |= {name} - set(self.ignored)
        for spellings in (_SYSTEMS, _TOOLS):
            first, *others = [name for name in spellings if not is_empty(known.get(name))] or [""]
            for other in (name for name in others if known[name] != known[first]):
                if other != "tool_config":  # Gemini's only says how tools are to be chosen
                    raise refusal(other, f"the row also has {first}, which differs")
                keys.passed_over.add(other)
        return self._record(row, known, system_prompt, keys), keys.passed_over

    def _problem(self, key: str, value: Any, row: dict[str, Any]) -> str | None:
        """Why a column that nothing reads could change what is trained."""
        is_verdict = key == "label" and (self.has_verdicts or not self.is_named)
        if key == "kto_tag" or (is_verdict and as_verdict(value) is False):
            return None if as_verdict(value) else _PREFERENCE.format("kto")
        if self.is_named and not isinstance(value, bool) and not _is_structured(value):
            return None
        if key in (*TRAINING_FLAGS, "sample_weight", "masked"):
            is_usual = as_flag(value) is (key != "masked")
            return None if is_usual else f"it is {value!r}, and ltune gives all rows one weight. Remove the row"
        chat = self.columns.get("messages")
        is_the_chosen = chat and optional(row, "chosen") == optional(row, chat)
        if key.startswith(("chosen", "rejected")) and (is_the_chosen or "chosen" in self._taken):
            return None
        if key == "position_ids" and isinstance(value, list) and value.count(0) < 2:
            return None
        return next((problem for names, problem in _REFUSED_KEYS.items() if re.fullmatch(names, key)), None)

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        """`known` holds the columns that have a meaning by their name."""
        columns = self.columns
        if self.name == "tokenized":
            return _read_tokenized(row)
        if "text" in columns:
            return Text(filled(select(row, columns["text"]), "text"))
        if selector := columns.get("system"):
            system = select(row, selector) if is_pattern(selector) else optional(row, selector)
        else:
            system = optional(known, *_SYSTEMS)
        if "messages" in columns:
            messages = as_list(select(row, columns["messages"]), columns["messages"])
        else:
            messages = self._history(known) + self._pair(row, known)
        tools = optional(known, *_TOOLS)
        own = read_system(system, keys)
        system, beside = own or system_prompt or "", self._images(row, known)
        conversation = read_conversation(messages, unwrap_tools(tools), system, keys, beside, self.folder)
        if own and conversation.messages[0]["content"].strip() != own.strip():
            if selector:
                raise BadRow("two system prompts", f"the chat has one of its own beside {selector}. Remove either")
            name = next(name for name in _SYSTEMS if optional(known, name))
            raise refusal(name, "the chat has another system message of its own")
        conversation = conversation._replace(variables=self._variables(known) or None)
        return with_references(conversation) if self.has_references else conversation

    def _images(self, row: dict[str, Any], known: dict[str, Any]) -> list[Any] | None:
        """Those beside the row's messages. None if it has no column for any."""
        cells = {name: known[name] for name in images.COLUMNS if name in known}
        if selector := self.columns.get("image"):
            cells = {selector: select(row, selector) if is_pattern(selector) else optional(row, selector)} | cells
        found = {name: listed for name, value in cells.items() if (listed := images.listed_images(value, name))}
        if len(found) > 1:  # most often they are one image, as bytes and by its name
            first, other, *_ = found
            raise refusal(other, f"the row has its images in {first}")
        return next(iter(found.values()), []) if cells else None

    def _variables(self, known: dict[str, Any]) -> dict[str, Any]:
        variables = parsed(optional(known, "chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(variables, dict):
            raise BadRow("invalid chat_template_kwargs", 'it must be an object, such as {"enable_thinking": false}')
        listed = as_list(optional(known, "documents"), "documents")
        documents = [entry if isinstance(entry, dict) else {"text": as_text(entry, "a document")} for entry in listed]
        return variables | ({"documents": documents} if documents else {})

    def read_prompt(self, row: dict[str, Any]) -> Conversation:
        """The conversation up to its last answer."""
        conversation = self.read(row, None)
        assert isinstance(conversation, Conversation)
        if conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        if not conversation.messages:
            raise BadRow("empty prompt")
        return conversation

    def _context(self, known: dict[str, Any]) -> str:
        """The text that follows an instruction."""
        texts = [as_text(optional(known, name), name) for name in CONTEXTS]
        given = {text for text in texts if text.strip()}
        if len(given) > 1:
            raise BadRow(
                "both input and context",
                r'give their order, as in data.columns: {prompt: "{instruction}\n\n{input}\n\n{context}", '
                f"response: {self.columns.get('response', 'output')}}}",
            )
        return given.pop() if given else "".join(texts)

    def _history(self, known: dict[str, Any]) -> list[Any]:
        turns = as_list(optional(known, "history"), "history")
        if all(map(is_message, turns)):
            return turns
        if not all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            raise BadRow("invalid history", "it must be a list of messages, or of [instruction, response] pairs")
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]

    def _prompt(self, row: dict[str, Any]) -> Any:
        return select(row, self.columns["prompt"]) if "prompt" in self.columns else ""

    def _pair(self, row: dict[str, Any], known: dict[str, Any]) -> list[Any]:
        prompt = self._prompt(row)
        if isinstance(prompt, list):  # a history of messages, none of which is the answer
            messages = [message | {"weight": 0} if isinstance(message, dict) else message for message in prompt]
        else:
            parts = as_text(prompt, "the prompt"), self._context(known)
            text = "\n\n".join(filter(None, parts))
            messages = [{"role": "user", "content": text if self._images(row, known) else filled(text, "prompt")}]
        if "response" not in self.columns:
            return messages
        response = select(row, self.columns["response"])
        if isinstance(response, dict | list):
            turns = response if isinstance(response, list) else [response]
            if any(map(is_turn, turns)):
                return messages + turns
            if is_content(response):
                return [*messages, {"role": "assistant", "content": response}]
            response = as_json(response, "the response")
        return [*messages, {"role": "assistant", "content": filled(response, "response")}]


def system_only(columns: dict[str, str]) -> dict[str, str]:
    return {role: selector for role, selector in columns.items() if role == "system"}


def column_names(columns: dict[str, str]) -> set[str]:
    return {column_key(name) for selector in columns.values() for name in names_in(selector)}
