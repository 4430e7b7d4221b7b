"""A query's row as an example: the query, its positives, and then its negatives, which are not imitated."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from ltune.config import Config
from ltune.config.parts import check
from ltune.data.retrieval.frames import LLAMA2VEC_TOKENS, EmbeddingEncoder, last_token_frames, llama2vec_frames
from ltune.data.retrieval.shape import Query, query_shape
from ltune.data.shapes.records import Record, Text
from ltune.data.tokens.encode import Balance, Encoded
from ltune.types import Example, Examples, Sequence

KNOWN = "known"
"""Among a query's `extras`, the keys of further passages that must never be its negatives."""
_SAMPLE = 20_000


def passage_key(sequence: Sequence) -> int:
    return xxhash.xxh3_64_intdigest(sequence.ids.tobytes())


def known_positives(example: Example) -> set[int]:
    query, *passages = example
    return {*query.extras[KNOWN].tolist(), *(passage_key(passage) for passage in passages if passage.imitated)}


def _knowing(query: Sequence, keys: Iterable[int]) -> Sequence:
    return query._replace(extras={KNOWN: np.array(sorted(keys), np.uint64)})


class _Linked:
    """A query that comes in several rows knows the positives of all of them."""

    def __init__(self, examples: Examples, prompts: NDArray[np.uint64]) -> None:
        self._examples, self._prompts, self._known = examples, prompts, defaultdict[int, set[int]](set)
        distinct, counts = np.unique(prompts, return_counts=True)
        for index in np.flatnonzero(np.isin(prompts, distinct[counts > 1])).tolist():
            self._known[int(prompts[index])] |= known_positives(examples[index])

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        example, known = self._examples[index], self._known.get(int(self._prompts[index]))
        return (_knowing(example[0], known), *example[1:]) if known else example


class QueryEncoder(EmbeddingEncoder):
    marked_as = "pooled"
    detect = staticmethod(query_shape)

    def __init__(self, config: Config) -> None:
        arguments = config.objective_part.arguments
        pooling, instruction = arguments.get("pooling", "auto"), str(arguments.get("instruction") or "")
        self.own_tokens = LLAMA2VEC_TOKENS if pooling == "llama2vec" else ()
        super().__init__(config)
        has_the_tokens = set(LLAMA2VEC_TOKENS) <= set(self.tokenizer.markers.values())
        self.pooling = "llama2vec" if has_the_tokens and pooling != "last_token" else "last_token"
        limit = min(config.data.cutoff_len, self.max_positions or config.data.cutoff_len)
        if self.pooling == "llama2vec":
            frames = llama2vec_frames(self.tokenizer, limit)
            check("objective.suffix", not arguments.get("suffix"), "needs objective.pooling: last_token.")
        else:
            frames = last_token_frames(self.tokenizer, limit, arguments.get("suffix"))
            check("objective.suffix", frames["passage"].ending, "has no token to pool.")
        own_limit = int(arguments.get("query_cutoff_len") or limit)
        instruction += " " if instruction and not instruction[-1].isspace() else ""
        self.frames = frames | {"query": frames["query"]._replace(limit=min(own_limit, limit), instruction=instruction)}
        for kind, frame in self.frames.items():
            key = "objective.query_cutoff_len" if frame.limit < limit else "data.cutoff_len"
            fixed = frame.limit - frame.room + len(self.text_ids("", kind))
            check(key, frame.limit > fixed, f"must be above {fixed}, the tokens of a {kind}'s own prompt.")

    def check_options(self) -> None:
        super().check_options()
        data = self.config.data
        for key, is_set in (
            ("packing", data.packing),
            ("train_on", data.train_on != "responses"),
            ("truncation", data.truncation != "right"),
            ("system_prompt", data.system_prompt),
            ("val_score_tokens", data.val_score_tokens),
        ):
            hint = " objective.instruction goes before each query." if key == "system_prompt" else ""
            check(f"data.{key}", not is_set, f"does not go with objective: contrastive. Remove it.{hint}")

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(f"{super().fingerprint} {self.frames}".encode())

    def first_side(self, record: Record) -> Record:
        return Text(record[0])

    def side_of(self, sequence: Sequence) -> str:
        return "query" if not sequence.follows else "positive" if sequence.imitated else "negative"

    def encode(self, record: Record) -> Encoded:
        assert isinstance(record, Query)
        frame, asked = self.frames["passage"], self.text_ids(record.text, "query")
        texts = [self.text_ids(text, "passage") for text in (*record.positives, *record.negatives)]
        passages = [frame.around(ids)._replace(imitated=n < len(record.positives)) for n, ids in enumerate(texts)]
        # Among paraphrases, one row's query is another's positive.
        query = _knowing(self.frames["query"].around(asked), [passage_key(self.embedded(record.text, "passage"))])
        cut = max(len(asked) - self.frames["query"].room, 0) + sum(max(len(ids) - frame.room, 0) for ids in texts)
        return Encoded((query, *passages), cut=cut)

    def linked(self, examples: Examples, prompts: NDArray[np.uint64]) -> Examples:
        return _Linked(examples, prompts)

    def balance(self, examples: Examples) -> Balance:
        sample = [examples[index][1:] for index in range(0, len(examples), math.ceil(len(examples) / _SAMPLE))]
        positives, negatives = (sum(s.imitated is side for own in sample for s in own) for side in (True, False))
        figures, warnings = {"positives": positives / len(sample), "negatives": negatives / len(sample)}, []
        if self.config.objective_part.arguments.get("negatives") and not negatives:
            warnings.append(
                "No row has hard negatives for objective.negatives to draw, so a query's negatives are the other "
                "queries' positives. `ltune mine` finds hard ones."
            )
        counts = f"{figures['positives']:.1f} positives and {figures['negatives']:.1f} hard negatives in a row"
        return Balance(f"Passages    {counts}; pooling: {self.pooling}", warnings, figures)
