"""From records to token sequences: which tokens there are, and which of them are trained."""

import json
from collections import Counter
from collections.abc import Mapping
from datetime import date, datetime
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ltune.compat import sanitizes_control_tokens
from ltune.config import Config
from ltune.data.reading.rows import BadRow, Row
from ltune.data.shapes.detect import detect_shape
from ltune.data.shapes.images import pictures_in
from ltune.data.shapes.keys import refusal
from ltune.data.shapes.records import Conversation, Record, Text, Tokenized
from ltune.data.shapes.shape import Shape
from ltune.data.tokens.controls import ControlTokens
from ltune.data.tokens.dialogue import Dialogue
from ltune.data.tokens.images import ImageTokens
from ltune.data.tokens.template import ChatTemplate
from ltune.data.tokens.tokenizer import Tokenizer
from ltune.data.tokens.truncation import as_sequence, truncate
from ltune.errors import require
from ltune.hub import known_stop_ids, load_architecture, max_positions
from ltune.types import Example, Examples, Score, Sequence, Vocabulary, as_example

_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
"""A chat model's base stopped on these, and the model often still does."""
_CHARACTERS_FOR_A_TOKEN = 16
"""A generous guess, which is checked."""


class Encoded(NamedTuple):
    """A row that is ready to train on."""

    example: Example
    cut: int = 0
    """Tokens that truncation removed."""
    cut_trained: int = 0
    """Those of them that would have been trained."""
    passed_over: tuple[str, ...] = ()
    """The row's keys that nothing read."""
    prompt_hash: int = 0
    pictures: tuple[str | None, ...] = ()
    """The files that it depends on, and None for each image that the row holds itself."""


class Balance(NamedTuple):
    """What a set of examples could teach by accident."""

    line: str
    warnings: list[str]
    figures: dict[str, float]


class Encoder:
    """Turns rows into examples. It holds no weights, and can be sent to worker processes.

    This one reads texts and answers. An objective with other rows has a subclass.
    """

    has_answers = True
    """Whether a row is one text or answer to imitate, and so has a loss of its own."""
    sides: tuple[str, str] | None = None
    """What users call the sequences that are imitated and those that are not, if there are both kinds."""
    is_paired = False
    """Whether each example has both, which are then cut alike and never parted."""
    own_tokens: tuple[str, ...] = ()
    """Added to the tokenizer, and trained."""
    scores: Mapping[str, Score] = {}
    """Those of `baselines`."""
    marked_as = "trained"
    """What users call the tokens that `Sequence.trained` marks."""
    detect = staticmethod(detect_shape)

    def __init__(self, config: Config) -> None:
        self.config = config
        self.check_options()
        architecture = load_architecture(config.model)
        self.max_positions = max_positions(architecture)
        self.tokenizer = Tokenizer(config, self.own_tokens)
        library = self.tokenizer.library
        self.model_stops = known_stop_ids(config.model, architecture) or {library.eos_token_id}
        self.embeddings = max(
            len(library), 0 if config.model.from_scratch else architecture.get_text_config().vocab_size
        )
        today = config.tokenizer.template_date or date.today().isoformat()
        self.date = today if "strftime_now" in str(library.chat_template) else None
        self.images = ImageTokens(config, architecture, self.tokenizer)
        self.template = library.chat_template and ChatTemplate(
            self.tokenizer,
            config.tokenizer.chat_template_kwargs,
            datetime.fromisoformat(today),
            self.model_stops | {library.eos_token_id},
            self.images,
        )

    def check_options(self) -> None:
        """Refuse the keys that would do nothing to these rows."""
        require(
            not self.config.data.remove_stop_words,
            f"data.remove_stop_words has no effect under objective: {self.config.objective_part.name}. Remove it.",
            "data.remove_stop_words",
        )

    def baselines(self, examples: Examples) -> dict[str, float]:
        """What can be scored on these without a model."""
        return {}

    def balance(self, examples: Examples) -> Balance | None:
        return None

    def linked(self, examples: Examples, prompts: NDArray[np.uint64]) -> Examples:
        """The same, with what only the whole set tells of each. `prompts` are their digests."""
        return examples

    def side_of(self, sequence: Sequence) -> str | None:
        return self.sides[not sequence.imitated] if self.sides else None

    def first_side(self, record: Record) -> Record:
        """The text or conversation in a record that stands for it: for telling twins, and for answering it."""
        return record

    @property
    def fingerprint(self) -> str:
        """Changes whenever the same row could be encoded differently."""
        config, data = self.config, self.config.data
        parts = [
            *(type(self).__qualname__, self.tokenizer.identity, self.date, config.tokenizer.chat_template_kwargs),
            *(sorted(self.model_stops), self.embeddings, data.ignore_keys, data.remove_stop_words),
            *(data.system_prompt, data.cutoff_len, data.truncation, data.train_on, data.packing),
            *filter(None, [data.image_options]),
        ]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    @property
    def has_new_template(self) -> bool:
        """A model that came without this template, or does not stop where it does, was not tuned on it."""
        if not self.template:
            return False
        return not self.tokenizer.has_own_template or self.template.stop_ids[0] not in self.model_stops

    def vocabulary(self, has_conversations: bool) -> Vocabulary:
        library = self.tokenizer.library
        stops, markers, new = [library.eos_token_id], [], set(self.tokenizer.added_ids)
        if self.template and has_conversations:
            stops = [*self.template.stop_ids, *stops]
            markers = self.template.marker_ids
            if self.has_new_template:
                new |= set(markers) - {library.bos_token_id, library.eos_token_id}
        stop_ids = tuple(dict.fromkeys([*stops, *sorted(self.model_stops)]))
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
        pictures: tuple[str | None, ...] = ()
        try:
            record, passed_over = shape.read_with_rest(row.value, self.config.data.system_prompt)
            pictures = tuple(p.source if isinstance(p.source, str) else None for p in pictures_in(record))
            for picture in pictures_in(record):  # also one that lies beyond a cut
                self.images.expanded(picture)
            encoded = self.encode(record)._replace(pictures=pictures)
        except BadRow as fault:
            column, blindness = shape.columns.get("image"), self.images.blindness
            found = refusal(column, blindness) if pictures and column and blindness else fault
            found.pictures = pictures
            return found
        example = as_example(sequence._replace(source=source, line=row.line) for sequence in encoded.example)
        prompt_hash = self._prompt_hash(self.first_side(record))
        return encoded._replace(example=example, passed_over=tuple(passed_over), prompt_hash=prompt_hash)

    def _prompt_hash(self, record: Record) -> int:
        """A digest of what the row asks, whatever the run's template and system prompt."""
        match record:
            case Conversation(messages):
                own = (m for m in messages if m["role"] != "system" or m["content"] != self.config.data.system_prompt)
                asked: object = [m["content"] for m in own if m["role"] != "assistant"]
                if digests := [picture.digest for picture in pictures_in(record)]:
                    asked = [asked, digests]
            case Tokenized(ids, trained):
                asked = ids if all(trained[1:]) else [token for token, t in zip(ids, trained, strict=True) if not t]
            case Text(text):
                asked = text
        return xxhash.xxh3_64_intdigest(json.dumps(asked).encode())

    def encode(self, record: Record) -> Encoded:
        data, unread = self.config.data, Counter[bool]()
        sequences = self.sequences(record, unread)
        is_whole_text = isinstance(record, Text | Tokenized) and sequences[0].trained[1:].all()
        if data.packing and is_whole_text and len(sequences[0].ids) > 1:
            return Encoded(tuple(sequences))  # packing splits it across rows instead of cutting it
        whole = [sequence for sequence in sequences if sequence.trained.any()]
        kept = truncate(whole, data, self.tokenizer.library.bos_token_id, self.is_paired, unread.total())
        return Encoded(
            tuple(kept),
            cut=sum(len(s.ids) for s in whole) - sum(len(s.ids) for s in kept) + unread.total(),
            cut_trained=int(sum(s.trained.sum() for s in whole) - sum(s.trained.sum() for s in kept)) + unread[True],
        )

    def sequences(self, record: Record, unread: Counter[bool]) -> list[Sequence]:
        """Before truncation."""
        match record:
            case Conversation(messages):
                short = [
                    m
                    if "images" in m
                    else m | {"content": self._shortened(m["content"], unread, m["role"] == "assistant")}
                    for m in messages
                ]
                dialogue = self.dialogue(record._replace(messages=short))
                sequences = [as_sequence(*piece) for piece in dialogue.pieces()]
                unread[True] += dialogue.unreached
                others = (self.sequences(other, unread) for other in record.with_each_alternative())
                return sum(others, sequences)
            case Text(text):
                ids = self._document(text if self.config.data.packing else self._shortened(text, unread, True))
                return [as_sequence(ids, [True] * len(ids))]
            case Tokenized(ids, trained):
                if ids and not 0 <= min(ids) <= max(ids) < self.embeddings:
                    raise BadRow("invalid token ids", f"this model's are 0 to {self.embeddings - 1}")
                return [as_sequence(ids, trained)]
        raise TypeError(f"{type(self).__name__} cannot encode a {type(record).__name__}")

    def _shortened(self, text: str, unread: Counter[bool], is_trained: bool) -> str:
        """Without a middle that no cut would keep. `unread` gains an estimate of its tokens."""
        data = self.config.data
        size = max(_CHARACTERS_FOR_A_TOKEN * data.cutoff_len, 2**14)
        if len(text) < 4 * size:
            return text
        counts = [len(self.tokenizer.encode(end)) for end in (text[:size], text[-size:])]
        if min(counts) < 2 * data.cutoff_len:
            return text
        unread[is_trained] += (len(text) - 2 * size) * sum(counts) // (2 * size)
        # Templates split an answer at this tag.
        middle = "\n</think>\n" if "</think>" in text[size - 7 : 7 - size] else ""
        return text[:size] + middle + text[-size:]

    def _document(self, text: str) -> list[int]:
        """Plain text may hold control tokens on purpose. It ends in one stop token: its own, or EOS."""
        body, stop = self._controls.without_stops(text)
        ids = self.tokenizer.encode_document(body + stop)
        return ids if stop else self.tokenizer.terminated(ids)

    @cached_property
    def _controls(self) -> ControlTokens:
        library, template = self.tokenizer.library, self.template
        stop_ids = {*self.model_stops, library.eos_token_id, *(template.stop_ids if template else ())}
        stops = [text for token, text in self.tokenizer.markers.items() if token in stop_ids or text in _ENDS_OF_TEXT]
        markers = [*template.control_tokens, *filter(None, [library.bos_token])] if template else []
        return ControlTokens(stops or [library.eos_token], markers, sanitizes_control_tokens(library) or not template)

    def dialogue(self, conversation: Conversation) -> Dialogue:
        variables, template = conversation.variables or {}, self.template
        conversation = self._controls.cleaned(conversation)
        if "documents" in variables and not (template and template.shows_documents):
            raise refusal("documents", "the chat template cannot show them. Put their text in the prompt")
        template = template.with_variables(variables) if template else None
        return Dialogue(conversation, self.tokenizer, template, self.config.data)

    def plain_text(self, ids: list[int]) -> str:
        """A model's answer, as it can go back into a chat."""
        return self.without_controls(self.tokenizer.decode(ids))

    def without_controls(self, text: str) -> str:
        return self._controls.removed(text)

    def prompt(self, conversation: Conversation) -> tuple[str, list[int]]:
        """What the model gets before it answers these messages: the text and its tokens."""
        dialogue = self.dialogue(conversation)
        return dialogue.prompt(dialogue.messages)
