"""Llama2Vec's examples (arXiv 2312.15503): one passage, and two branches that cannot see each other."""

import re
from typing import Literal

import numpy as np

from ltune.config import DataConfig
from ltune.data.reading.rows import Unusable
from ltune.data.shapes.records import Passage
from ltune.data.tokens.tokenizer import LLAMA2VEC_TOKENS, Tokenizer
from ltune.errors import require
from ltune.types import Example, Ids, Sequence

Branch = Literal["passage", "query"]

_BRANCHES: dict[Branch, str] = {
    "passage": '", summarize the above passage within eight words: ' + "".join(LLAMA2VEC_TOKENS[:8]),
    "query": '", predict the following passage within eight words: ' + "".join(LLAMA2VEC_TOKENS[8:]),
}

_FUNCTION_WORDS = {
    "determiners": "a an the this that these those each any all both some such no other own same few more most",
    "pronouns": "i me my myself we us our ours ourselves you your yours yourself yourselves he him his himself "
    "she her hers herself it its itself they them their theirs themselves",
    "questions": "what which who whom when where why how",
    "auxiliaries": "be am is are was were been being have has had having do does did doing can will should",
    "prepositions": "about above after against at before below between by down during for from in into of off "
    "on out over through to under until up with",
    "conjunctions": "and as because but if nor or so than while",
    "adverbs": "again further here just not now once only then there too very",
    "contractions": "d ll m re s t ve aren couldn didn doesn don hadn hasn haven isn mustn needn shouldn wasn "
    "weren won wouldn",
}
STOP_WORDS = frozenset(" ".join(_FUNCTION_WORDS.values()).split())


def without_stop_words(text: str) -> str:
    return " ".join(word for word in re.findall(r"[^\W_]+", text) if word.lower() not in STOP_WORDS)


class PassageEncoder:
    def __init__(self, tokenizer: Tokenizer, options: DataConfig) -> None:
        self._tokenizer, self._options = tokenizer, options
        bos = tokenizer.library.bos_token_id
        self._opening = ([] if bos is None else [bos]) + tokenizer.encode('"')
        self._branches = {name: tokenizer.encode(text) for name, text in _BRANCHES.items()}
        self._special = [token for token, entry in tokenizer.library.added_tokens_decoder.items() if entry.special]
        fixed = len(self._opening) + sum(map(len, self._branches.values()))
        self._room = options.cutoff_len - fixed
        require(self._room > 0, f"data.cutoff_len must be above {fixed}, the length of Llama2Vec's own prompts.")

    def sequence(self, text_ids: list[int], branch: Branch) -> Sequence:
        """The passage, cut to fit, and one branch. The passage's own tokens are trained in the first."""
        text_ids = text_ids[-self._room :] if self._options.truncation == "left" else text_ids[: self._room]
        ending = self._branches[branch]
        trained = [False] * len(self._opening) + [branch == "passage"] * len(text_ids)
        trained += [self._options.train_on == "all"] * len(ending)
        return Sequence(np.array(self._opening + text_ids + ending, np.int32), np.array(trained, np.bool_))

    def encode(self, passage: Passage) -> tuple[Example, int, int]:
        """The example, how many tokens were cut, and how many of those would have been trained."""
        ids = self._tokenizer.encode(passage.text)
        cut = max(len(ids) - self._room, 0)
        if cut and self._options.truncation == "drop":
            raise Unusable("longer than cutoff_len")
        first = self.sequence(ids, "passage")._replace(bag=self._bag(passage.summary))
        second = self.sequence(ids, "query")._replace(role=1, bag=self._bag(passage.following))
        return (first, second), 2 * cut, cut

    def _bag(self, text: str) -> Ids:
        text = without_stop_words(text) if self._options.remove_stop_words else text
        return np.setdiff1d(self._tokenizer.encode(text)[: self._options.cutoff_len], self._special).astype(np.int32)
