"""One conversation as token sequences, at a cost that grows with its length and not with its square.

The rule asks for each answer's prompt, which is the whole history again. In a long chat, what lies between two answers
is taken from a short chat that has just those two. The joined result is then compared with one rendering of the whole.
A template that fails this comparison gets the rule to the letter.
"""

from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ltune.config import DataConfig
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.data.tokens.template import ChatTemplate
from ltune.data.tokens.tokenizer import Tokenizer
from ltune.types import shared_length

Piece = tuple[list[int], list[bool]]
"""Tokens, and which of them are trained."""
_FEW_ANSWERS = 6


class _NotLocal(Exception):
    """How the template renders a turn depends on more than the turn before."""


class _Link(NamedTuple):
    """An answer that continues the sequence of the one before."""

    answer: int
    gap: list[int]
    span: list[int]


class Dialogue:
    def __init__(
        self, conversation: Conversation, tokenizer: Tokenizer, template: ChatTemplate | None, options: DataConfig
    ) -> None:
        self._conversation, self._tokenizer, self._template, self._options = conversation, tokenizer, template, options
        self.messages, self._everything = conversation.messages, options.train_on == "all"
        self._back = 4
        self.unreached = 0
        """About how many trained tokens lie so far beyond `cutoff_len` that no sequence was made for them."""

    def prompt(self, history: list[Message]) -> tuple[str, list[int]]:
        """What the model gets before it answers, in training and at inference: the text and its tokens."""
        if self._template:
            return self._template.prompt(history, self._conversation.tools)
        if self._conversation.tools or [message["role"] for message in history] not in (["user"], ["system", "user"]):
            raise BadRow("chat_template none takes single prompts only", "choose a tokenizer.chat_template")
        if "images" in history[-1]:
            raise BadRow("chat_template none cannot show images", "use the model's own template")
        text = "\n\n".join(message["content"] for message in history)
        return text, self._tokenizer.encode_document(text)

    def turn(self, history: list[Message], answer: Message) -> tuple[list[int], list[int]]:
        """The tokens of an answer's prompt, and of its span."""
        tokenizer, (prompt, prompt_ids) = self._tokenizer, self.prompt(history)
        if self._template:
            span = self._template.span(history, answer, self._conversation.tools, prompt)
            return prompt_ids, tokenizer.encode_after(prompt, prompt_ids, span)
        if answer.keys() & {"tool_calls", "reasoning_content"}:
            raise BadRow("chat_template none cannot show tool calls or reasoning", "use chatml")
        return prompt_ids, tokenizer.terminated(tokenizer.encode_after(prompt, prompt_ids, answer["content"]))

    def pieces(self) -> list[Piece]:
        """One sequence, or one for each answer after which the template rewrites what came before."""
        conversation = self._conversation
        if not conversation.answers(with_context=True):
            is_text = [message["role"] for message in conversation.messages] == ["assistant"]
            advice = ". If it is plain text, set data.columns: {text: messages.0.content}" if is_text else ""
            raise BadRow("no answer", f"the conversation has no assistant message after a prompt{advice}")
        answers = conversation.answers(with_context=self._everything)
        answers = answers[-1:] if self._options.train_on == "last_response" else answers
        for index in set(answers) - conversation.context_only:
            if not (self.messages[index]["content"].strip() or "tool_calls" in self.messages[index]):
                raise BadRow("empty response", f"message {index + 1} has no content")
        if len(answers) > _FEW_ANSWERS:
            with suppress(_NotLocal):
                return self._pieces(self._chains(answers), abridges=self._options.truncation == "left")
        return self._pieces({index: [] for index in answers}, abridges=False)

    def _abridged(self, start: int, stop: int) -> list[Message]:
        """The messages before the first answer, then these."""
        first = next(index for index, message in enumerate(self.messages) if message["role"] == "assistant" and index)
        return self.messages[:first] + self.messages[max(start, first) : stop]

    def _chains(self, answers: list[int]) -> dict[int, list[_Link]]:
        """The answers that start a sequence, each with those that continue it."""
        chains: dict[int, list[_Link]] = {answers[0]: (links := [])}
        for previous, index in pairwise(answers):
            try:
                opening, span = self.turn(self._abridged(0, 0), self.messages[previous])
                prompt, following = self.turn(self._abridged(previous, index), self.messages[index])
            except BadRow:
                raise _NotLocal from None
            if prompt[: len(opening) + len(span)] == opening + span:
                links.append(_Link(index, prompt[len(opening) + len(span) :], following))
            else:
                chains[index] = links = []
        return chains

    def _reach(self, index: int) -> int:
        """The answer from which on the history is longer than a cut on the left keeps."""
        needed = len(self.prompt(self._abridged(0, 0))[1]) + self._options.cutoff_len
        while self._back < index:
            answers = (n for n in range(index - self._back, 0, -1) if self.messages[n]["role"] == "assistant")
            if len(self.prompt(self._abridged(next(answers, 0), index))[1]) > needed:
                return next(answers, 0)  # one more, since a template may render the first in another way
            self._back += self._back // 2
        return 0

    def _covered(self, history: list[Message], new: int) -> list[bool]:
        """The tokens of the history's prompt before its last `new` messages. An earlier sequence has trained them."""
        ids = np.array(self.prompt(history)[1], np.int32)
        if not new:
            return [False] * len(ids)
        changed = [
            message | {"content": "\u2400"} if n == len(history) - new else message for n, message in enumerate(history)
        ]
        return [False] * shared_length(ids, np.array(self.prompt(changed)[1], np.int32))

    def _start(self, pieces: list[Piece], history: list[Message], ids: list[int], new: int) -> list[bool]:
        """The mask of a prompt. If it continues the last piece, it takes that piece's place."""
        if pieces and ids[: len(pieces[-1][0])] == pieces[-1][0]:
            trained = pieces.pop()[1]
        else:
            trained = self._covered(history, min(new, len(history))) if pieces and self._everything else []
        return trained + [self._everything] * (len(ids) - len(trained))

    def _pieces(self, chains: dict[int, list[_Link]], abridges: bool) -> list[Piece]:
        messages, options, context_only = self.messages, self._options, self._conversation.context_only
        stops_early = options.truncation != "left"
        pieces: list[Piece] = []
        last, self.unreached, is_over, stays_over = -1, 0, False, False
        for index, links in chains.items():
            new, last = index - last - 1, links[-1].answer if links else index
            # A template may drop earlier reasoning when the user speaks again, so only then can a prompt get shorter.
            follows_user = messages[index - 1]["role"] == "user"
            if stays_over or (is_over and not follows_user):
                texts = (messages[n]["content"] for n in (index, *(link.answer for link in links)))
                self.unreached += sum(len(self._tokenizer.encode(text)) + 1 for text in texts)
                continue
            start = self._reach(index) if abridges else 0
            prompt, span = self.turn(self._abridged(start, index), messages[index])
            is_over = stops_early and len(prompt) >= options.cutoff_len
            stays_over = is_over and follows_user
            ids, trained = prompt + span, self._start(pieces, self._abridged(start, index), prompt, new)
            trained += [index not in context_only] * len(span)
            for link in links:
                ids += link.gap + link.span
                trained += [self._everything] * len(link.gap) + [link.answer not in context_only] * len(link.span)
            if links or (start and index == max(chains)):
                is_last, kept = index == max(chains), slice(-options.cutoff_len if start else 0, None)
                prompt, span = self.turn(self._abridged(0 if is_last else start, last), messages[last])
                if (prompt + span)[kept] != ids[kept]:
                    raise _NotLocal
            pieces.append((ids, trained))
        if self._everything and last + 1 < len(messages) and not is_over:
            ids = self.prompt(messages)[1]
            pieces.append((ids, self._start(pieces, messages, ids, len(messages) - last - 1)))
        return pieces
