"""From a text to the sequence whose last hidden states are its embedding."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np

from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.tokenizer import Tokenizer
from ltune.types import Sequence

TextKind = Literal["passage", "query"]
WIDTH = 8
"""A prompt of Llama2Vec's ends in this many special tokens, which hold its embedding."""
LLAMA2VEC_TOKENS = tuple(f"<s{number}>" for number in range(1, 2 * WIDTH + 1))
_LLAMA2VEC_PROMPTS: dict[TextKind, str] = {
    "passage": '", summarize the above passage within eight words: ' + "".join(LLAMA2VEC_TOKENS[:WIDTH]),
    "query": '", predict the following passage within eight words: ' + "".join(LLAMA2VEC_TOKENS[WIDTH:]),
}
_SUFFIX = "\nKeywords:"
"""A model that is about to name them has the text in its state. After EOS, it has learnt to forget the text."""


class Frame(NamedTuple):
    """The tokens around a text. Only the text is ever cut."""

    opening: list[int]
    ending: list[int]
    pooled: int
    """The embedding is the mean state of so many last tokens."""
    limit: int
    """The most tokens, with the frame's own."""
    instruction: str = ""
    """It is tokenized together with the text that follows it."""
    cuts_left: bool = False

    @property
    def room(self) -> int:
        return self.limit - len(self.opening) - len(self.ending)

    def around(self, ids: list[int]) -> Sequence:
        """The pooled tokens are marked as the trained ones."""
        ids = self.opening + (ids[-self.room :] if self.cuts_left else ids[: self.room]) + self.ending
        return Sequence.of(ids, np.arange(len(ids)) >= len(ids) - self.pooled)


def llama2vec_frames(tokenizer: Tokenizer, limit: int) -> dict[TextKind, Frame]:
    bos = tokenizer.library.bos_token_id
    opening = ([] if bos is None else [bos]) + tokenizer.encode('"')
    return {kind: Frame(opening, tokenizer.encode(text), WIDTH, limit) for kind, text in _LLAMA2VEC_PROMPTS.items()}


def last_token_frames(tokenizer: Tokenizer, limit: int, suffix: str | None) -> dict[TextKind, Frame]:
    frame = Frame(tokenizer.opening, tokenizer.encode(suffix or _SUFFIX), 1, limit)
    return {"passage": frame, "query": frame}


class EmbeddingEncoder(Encoder):
    """That of an objective that trains embeddings."""

    has_answers = False
    frames: Mapping[TextKind, Frame]

    def text_ids(self, text: str, kind: TextKind) -> list[int]:
        return self.tokenizer.encode(self.frames[kind].instruction + text)

    def embedded(self, text: str, kind: TextKind) -> Sequence:
        return self.frames[kind].around(self.text_ids(text, kind))
