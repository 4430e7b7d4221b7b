"""Llama2Vec (arXiv 2312.15503): a passage's embedding predicts its own words, and those of the next passage.

An example is one passage with two branches, which cannot see each other.
"""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ltune.config import Config
from ltune.config.parts import OBJECTIVES
from ltune.data.reading.rows import Unusable
from ltune.data.retrieval.frames import LLAMA2VEC_TOKENS, WIDTH, EmbeddingEncoder, TextKind, llama2vec_frames
from ltune.data.shapes.keys import Keys, snake
from ltune.data.shapes.records import Record, Text, as_text
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import required
from ltune.data.shapes.shape import Shape, filled
from ltune.data.tokens.encode import Encoded
from ltune.errors import require
from ltune.model.device import to_device
from ltune.model.output import Output
from ltune.objectives.objective import Objective
from ltune.types import Example, Ids, Score, Sequence

_COLUMNS = OBJECTIVES["llama2vec"].columns
_BAGS = ("summarize", "predict")
"""The names, among a branch's `extras`, of the distinct tokens that its embedding should predict."""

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


class Passage(NamedTuple):
    text: str
    summary: str
    following: str


@dataclass(frozen=True)
class PassageShape(Shape):
    @property
    def is_text(self) -> bool:
        return True

    def reads(self, column: str, value: Any) -> bool:
        return snake(column) in _COLUMNS

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        text, *targets = (as_text(required(row, name), name) for name in _COLUMNS)
        return Passage(filled(text, "input"), *targets)


class PassageEncoder(EmbeddingEncoder):
    own_tokens = LLAMA2VEC_TOKENS

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        data, added = config.data, self.tokenizer.library.added_tokens_decoder
        self._special = [token for token, entry in added.items() if entry.special]
        frames = llama2vec_frames(self.tokenizer, data.cutoff_len)
        self._room = frames["passage"].room - len(frames["query"].ending)  # the two branches count together
        self.frames = {
            kind: frame._replace(limit=frame.limit - frame.room + self._room, cuts_left=data.truncation == "left")
            for kind, frame in frames.items()
        }
        require(
            self._room > 0,
            f"data.cutoff_len must be above {data.cutoff_len - self._room}, the length of Llama2Vec's own prompts.",
            "data.cutoff_len",
        )

    def check_options(self) -> None:
        """`data.remove_stop_words` is for these rows."""

    @staticmethod
    def detect(sample: Sample) -> Shape:
        require(not sample.columns, "objective: llama2vec reads fixed columns. Remove data.columns.", "objective")
        require(
            set(_COLUMNS) <= sample.names.keys(),
            f"{sample.source}: llama2vec needs {', '.join(_COLUMNS)}. {sample.listing}",
        )
        return PassageShape(**asdict(replace(sample.blank, name="llama2vec")))

    def first_side(self, record: Record) -> Record:
        return Text(record[0])

    def branch(self, text_ids: list[int], kind: TextKind) -> Sequence:
        """The passage, cut to fit, and one branch. The passage's own tokens are trained in the first."""
        frame = self.frames[kind]
        ids = frame.around(text_ids).ids
        trained = np.full(len(ids), kind == "passage")
        trained[: len(frame.opening)], trained[-len(frame.ending) :] = False, self.config.data.train_on == "all"
        return Sequence(ids, trained)

    def encode(self, record: Record) -> Encoded:
        assert isinstance(record, Passage)
        ids = self.tokenizer.encode(record.text)
        cut = max(len(ids) - self._room, 0)
        if cut and self.config.data.truncation == "drop":
            raise Unusable("longer than cutoff_len")
        first = self.branch(ids, "passage")._replace(extras={"summarize": self._bag(record.summary)})
        second = self.branch(ids, "query")._replace(extras={"predict": self._bag(record.following)})
        return Encoded((first, second), cut=2 * cut, cut_trained=cut)

    def _bag(self, text: str) -> Ids:
        options = self.config.data
        ids = self.tokenizer.encode(without_stop_words(text) if options.remove_stop_words else text)
        return np.setdiff1d(ids[: options.cutoff_len], self._special).astype(np.int32)


class Llama2Vec(Objective):
    """Next-token loss, and a bag-of-words loss for each branch."""

    weights: Mapping[str, float] = {"next_token": 1.0, "summarize": 0.05, "predict": 0.05}
    rows = PassageEncoder
    pipeline_tag = "feature-extraction"
    reads_untrained = True
    scores: Mapping[str, Score] = {"summarize": Score("Summarize loss", "min"), "predict": Score("Predict loss", "min")}

    def counts(self, examples: list[Example]) -> dict[str, float]:
        sequences = [sequence for example in examples for sequence in example]
        return {name: sum(len(sequence.extras.get(name, ())) > 0 for sequence in sequences) for name in _BAGS}

    def sums(self, output: Output) -> dict[str, Tensor]:
        slots = to_device(np.concatenate([slots[-WIDTH:] for slots in output.slots]), output.device)
        logits = output.predictions.logits(slots).unflatten(0, (len(output.slots), -1))
        log_probs, sums = logits.amax(1).log_softmax(-1), {}
        for name in _BAGS:
            targets = np.zeros(log_probs.shape, np.float32)
            for row, sequence in enumerate(output.sequences):
                if len(bag := sequence.extras.get(name, ())):
                    targets[row, bag] = 1 / len(bag)
            sums[name] = -(log_probs * to_device(targets, output.device)).sum()
        return sums
