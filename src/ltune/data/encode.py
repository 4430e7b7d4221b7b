"""From records to token sequences: masking and truncation."""

import json
from datetime import date, datetime
from typing import NamedTuple

import numpy as np
import xxhash

from ltune import __version__
from ltune.config import Config
from ltune.data.formats import Shape
from ltune.data.llama2vec import PassageEncoder
from ltune.data.records import Conversation, Message, Passage, Record, Text, Tokenized
from ltune.data.rows import BadRow, Row, Unusable
from ltune.data.template import ChatTemplate, Tools
from ltune.data.tokenizer import Tokenizer
from ltune.hub import known_stop_ids, load_architecture, max_positions
from ltune.types import Example, Sequence, Vocabulary, shared_length


class Encoded(NamedTuple):
    """A row that is ready to train on."""

    example: Example
    cut: int = 0
    """Tokens that truncation removed."""
    cut_trained: int = 0
    """Those of them that would have been trained."""


def _sequence(ids: list[int], trained: list[bool]) -> Sequence:
    mask = np.array(trained, np.bool_)
    mask[:1] = False
    return Sequence(np.array(ids, np.int32), mask)


def _shared(first: list[int], second: list[int]) -> int:
    return shared_length(np.array(first, np.int32), np.array(second, np.int32))


class Encoder:
    """Turns rows into examples. It holds no weights, and can be sent to worker processes."""

    def __init__(self, config: Config) -> None:
        self.config = config
        architecture = load_architecture(config.model)
        self.max_positions = max_positions(architecture)
        self.tokenizer = Tokenizer(config)
        library = self.tokenizer.library
        self._model_stops = known_stop_ids(config.model, architecture) or {library.eos_token_id}
        self._embeddings = max(
            len(library), 0 if config.model.from_scratch else architecture.get_text_config().vocab_size
        )
        today = config.tokenizer.template_date or date.today().isoformat()
        self.date = today if "strftime_now" in str(library.chat_template) else None
        self._passages = PassageEncoder(self.tokenizer, config.data) if config.objective == "llama2vec" else None
        self.template = library.chat_template and ChatTemplate(
            self.tokenizer,
            config.tokenizer.chat_template_kwargs,
            datetime.fromisoformat(today),
            self._model_stops | {library.eos_token_id},
        )

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same row could be encoded differently."""
        config, data = self.config, self.config.data
        parts = [
            *(__version__, self.tokenizer.identity, self.date, config.tokenizer.chat_template_kwargs),
            *(sorted(self._model_stops), self._embeddings, config.objective, data.remove_stop_words),
            *(data.system_prompt, data.cutoff_len, data.truncation, data.train_on, data.packing),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    def vocabulary(self, has_conversations: bool) -> Vocabulary:
        library = self.tokenizer.library
        stops, markers, new = [library.eos_token_id], [], set(self.tokenizer.added_ids)
        if self.template and has_conversations:
            stops = [*self.template.stop_ids, *stops]
            markers = self.template.marker_ids
            # A model that came without this template, or does not stop where it does, was not tuned on it.
            if not self.tokenizer.has_own_template or stops[0] not in self._model_stops:
                new |= set(markers) - {library.bos_token_id, library.eos_token_id}
        stop_ids = tuple(dict.fromkeys([*stops, *sorted(self._model_stops)]))
        return Vocabulary(
            len(library),
            library.pad_token_id,
            stop_ids,
            library.bos_token_id,
            library.padding_side,
            tuple(sorted(new)),
            tuple(markers),
        )

    def __call__(self, source: str, shape: Shape, row: Row) -> Encoded | BadRow:
        if isinstance(row.value, BadRow):
            return row.value
        try:
            encoded = self.encode(shape.read(row.value, self.config.data.system_prompt))
        except BadRow as fault:
            return fault
        return encoded._replace(example=tuple(s._replace(source=source, line=row.line) for s in encoded.example))

    def encode(self, record: Record) -> Encoded:
        match record:
            case Passage():
                assert self._passages
                return Encoded(*self._passages.encode(record))
            case Conversation():
                return self._truncate(self._conversation(record))
            case Text(text):
                ids = self._terminated(self.tokenizer.encode_document(text))
                sequence = _sequence(ids, [True] * len(ids))
            case Tokenized(ids, trained):
                if ids and not 0 <= min(ids) <= max(ids) < self._embeddings:
                    raise BadRow("invalid token ids", f"this model's are 0 to {self._embeddings - 1}")
                sequence = _sequence(ids, trained)
        if self.config.data.packing and len(sequence.ids) > 1 and sequence.trained[1:].all():
            return Encoded((sequence,))  # packing splits it across rows instead of cutting it
        return self._truncate([sequence])

    def prompt(self, history: list[Message], tools: Tools = None) -> tuple[str, list[int]]:
        """What the model gets before it answers, in training and at inference: the text and its tokens."""
        if self.template:
            return self.template.prompt(history, tools)
        if tools or [message["role"] for message in history] not in (["user"], ["system", "user"]):
            raise BadRow("chat_template none takes single prompts only", "choose a tokenizer.chat_template")
        text = "\n\n".join(message["content"] for message in history)
        return text, self.tokenizer.encode_document(text)

    def _terminated(self, ids: list[int]) -> list[int]:
        eos = self.tokenizer.library.eos_token_id
        return ids if ids[-1:] == [eos] else [*ids, eos]

    def turn(self, history: list[Message], answer: Message, tools: Tools) -> tuple[list[int], list[int]]:
        """The tokens of an answer's prompt, and of its span."""
        prompt, prompt_ids = self.prompt(history, tools)
        if self.template:
            span = self.template.span(history, answer, tools, prompt)
            return prompt_ids, self.tokenizer.encode_after(prompt, prompt_ids, span)
        if answer.keys() & {"tool_calls", "reasoning_content"}:
            raise BadRow("chat_template none cannot show tool calls or reasoning", "use chatml")
        return prompt_ids, self._terminated(self.tokenizer.encode_after(prompt, prompt_ids, answer["content"]))

    def _start_of(self, index: int, history: list[Message], tools: Tools) -> int:
        """How many tokens of the history's prompt come before the content of message `index`."""
        if index == len(history):
            return len(self.prompt(history, tools)[1])
        changed = [*history[:index], history[index] | {"content": "\u2400"}, *history[index + 1 :]]
        return _shared(self.prompt(history, tools)[1], self.prompt(changed, tools)[1])

    def _conversation(self, conversation: Conversation) -> list[Sequence]:
        """One sequence, or one for each answer after which the template rewrites what came before."""
        messages, tools, context_only = conversation
        train_on = self.config.data.train_on
        everything = train_on == "all"
        if not conversation.answers(with_context=True):
            raise BadRow("no answer", "the conversation has no assistant message after a prompt")
        answers = conversation.answers(with_context=everything)

        pieces: list[tuple[list[int], list[bool]]] = []
        previous = -1
        for index in answers[-1:] if train_on == "last_response" else answers:
            answer, is_trained = messages[index], index not in context_only
            if is_trained and not (answer["content"].strip() or "tool_calls" in answer):
                raise BadRow("empty response", f"message {index + 1} has no content")
            prompt_ids, span_ids = self.turn(messages[:index], answer, tools)
            if pieces and prompt_ids[: len(pieces[-1][0])] == pieces[-1][0]:
                trained = pieces.pop()[1]
            elif pieces and everything:  # what an earlier sequence covered is only context here
                trained = [False] * self._start_of(previous + 1, messages[:index], tools)
            else:
                trained = []
            trained += [everything] * (len(prompt_ids) - len(trained)) + [is_trained] * len(span_ids)
            pieces.append((prompt_ids + span_ids, trained))
            previous = index
        if everything and previous + 1 < len(messages):
            ids = self.prompt(messages, tools)[1]
            continues = ids[: len(pieces[-1][0])] == pieces[-1][0]
            trained = pieces.pop()[1] if continues else [False] * self._start_of(previous + 1, messages, tools)
            pieces.append((ids, trained + [True] * (len(ids) - len(trained))))
        return [_sequence(ids, trained) for ids, trained in pieces]

    def _truncate(self, sequences: list[Sequence]) -> Encoded:
        cutoff, side = self.config.data.cutoff_len, self.config.data.truncation
        sequences = [sequence for sequence in sequences if sequence.trained.any()]
        if not sequences:
            raise Unusable("nothing to train on")
        longest = max(len(sequence.ids) for sequence in sequences)
        if longest <= cutoff:
            return Encoded(tuple(sequences))
        if side == "drop":
            raise Unusable("longer than cutoff_len", f"{longest} tokens")
        kept = []
        for sequence in sequences:
            keep = np.arange(len(sequence.ids))[slice(cutoff) if side == "right" else slice(-cutoff, None)]
            if sequence.ids[0] == self.tokenizer.library.bos_token_id:
                keep[0] = 0
            short = _sequence(sequence.ids[keep].tolist(), sequence.trained[keep].tolist())
            if short.trained.any():
                kept.append(short)
        if not kept:
            raise Unusable("the prompt fills cutoff_len", f"{longest} tokens with the answer")
        return Encoded(
            tuple(kept),
            cut=sum(len(s.ids) for s in sequences) - sum(len(s.ids) for s in kept),
            cut_trained=int(sum(s.trained.sum() for s in sequences) - sum(s.trained.sum() for s in kept)),
        )
