"""A template's control tokens inside a row's text. They would end a turn there, or forge one."""

import re
from collections.abc import Iterator
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(item)


class ControlTokens:
    def __init__(self, stops: list[str], markers: list[str], prompts_are_text: bool) -> None:
        """`prompts_are_text`: the tokenizer itself keeps a marker in a prompt from becoming a token."""
        self._stops, self._prompts_are_text = stops, prompts_are_text
        self._any = re.compile("|".join(map(re.escape, sorted({*stops, *markers}, key=len, reverse=True))))

    def without_stops(self, text: str) -> tuple[str, str]:
        """The text without the stop tokens that end it, and the first of those."""
        first = ""
        while stop := next((stop for stop in self._stops if text.rstrip().endswith(stop)), None):
            text, first = text.rstrip().removesuffix(stop), stop
        return text, first

    def removed(self, text: str) -> str:
        return self._any.sub(" ", text)

    def check(self, value: Any, where: str, is_tokenized_as_is: bool = False) -> None:
        for text in _texts(value) if is_tokenized_as_is or not self._prompts_are_text else ():
            if found := self._any.search(text):
                detail = f"{where} holds {found[0]}, which the model would take for the real one. Reword or remove it"
                raise BadRow("a control token in the text", detail)

    def cleaned(self, conversation: Conversation) -> Conversation:
        """An answer may end in the stop token that the template is about to add."""
        messages, has_images = list[Message](), any("images" in message for message in conversation.messages)
        for number, message in enumerate(conversation.messages, 1):
            is_answer = message["role"] == "assistant"
            messages.append(message | {"content": self.without_stops(message["content"])[0]} if is_answer else message)
            self.check(messages[-1], f"message {number}", is_answer or has_images)
        self.check([conversation.tools, conversation.variables], "a tool or a document", has_images)
        return conversation._replace(messages=messages)
