"""Preference rows as examples, and what such data would teach by accident: length, or one class."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from ltune.data.preferences.detect import labelled_shape, pair_shape
from ltune.data.preferences.shape import EQUAL, Labelled, Pair
from ltune.data.reading.rows import BadRow, Unusable
from ltune.data.shapes.records import Record, Text
from ltune.data.tokens.encode import Balance, Encoded, Encoder
from ltune.errors import require
from ltune.types import Examples, Score, Sequence, shared_length

_SAMPLE = 20_000


def _are_equal(first: list[Sequence], second: list[Sequence]) -> bool:
    return len(first) == len(second) and all(np.array_equal(a.ids, b.ids) for a, b in zip(first, second, strict=True))


class _PreferenceEncoder(Encoder):
    has_answers = False

    def check_options(self) -> None:
        super().check_options()
        require(
            self.config.data.train_on != "all",
            "data.train_on: all would score the prompts, and preferences are about answers. Remove it.",
            "data.train_on",
        )

    def first_side(self, record: Record) -> Record:
        return record[0]


class PairEncoder(_PreferenceEncoder):
    """The chosen answer's sequences, then the rejected one's."""

    sides = ("chosen", "rejected")
    is_paired = True
    scores: Mapping[str, Score] = {"longer_wins": Score("The longer answer wins", is_fraction=True)}
    detect = staticmethod(pair_shape)

    def sequences(self, record: Record, unread: Counter[bool]) -> list[Sequence]:
        assert isinstance(record, Pair)
        chosen, rejected = super().sequences(record.chosen, unread), super().sequences(record.rejected, unread)
        if _are_equal(chosen, rejected):
            raise Unusable(EQUAL)
        if isinstance(record.chosen, Text):  # what they have in common is the prompt
            prefix = shared_length(chosen[0].ids, rejected[0].ids)
            if prefix <= len(self.tokenizer.encode_document("")):
                raise BadRow("no prompt", "the two texts have no common prefix. Name the prompt in data.columns")
            chosen[0].trained[:prefix] = rejected[0].trained[:prefix] = False
        return [*chosen, *(sequence._replace(imitated=False) for sequence in rejected)]

    def encode(self, record: Record) -> Encoded:
        encoded = super().encode(record)
        if encoded.cut and _are_equal(*([s for s in encoded.example if s.imitated is side] for side in (True, False))):
            raise Unusable(f"{EQUAL} within cutoff_len")
        return encoded

    def baselines(self, examples: Examples) -> dict[str, float]:
        """The fraction of pairs whose chosen answer is the longer. A tie counts half. A large set is sampled."""
        wins = []
        for index in range(0, len(examples), math.ceil(len(examples) / _SAMPLE)):
            lead = sum(int(s.trained.sum()) * (1 if s.imitated else -1) for s in examples[index])
            wins.append(0.5 if not lead else lead > 0)
        return {"longer_wins": sum(wins) / len(wins)}

    def balance(self, examples: Examples) -> Balance:
        figures = self.baselines(examples)
        fraction, warnings = figures["longer_wins"], []
        line = f"the longer answer is the chosen one in {fraction:.0%} of pairs"
        if abs(fraction - 0.5) > max(0.15, 1 / math.sqrt(len(examples))):  # and beyond two standard errors
            warnings.append(
                f"Length alone predicts the winner: {line}. The model may just learn to answer at "
                f"{'greater' if fraction > 0.5 else 'lesser'} length. Balance the lengths, or use objective: simpo or "
                "ipo, which score by the token."
            )
        return Balance(f"Preferences {line}", warnings, figures)


class LabelledEncoder(_PreferenceEncoder):
    """One answer, which is imitated if it is good."""

    sides = ("good", "bad")
    detect = staticmethod(labelled_shape)

    def sequences(self, record: Record, unread: Counter[bool]) -> list[Sequence]:
        assert isinstance(record, Labelled)
        sequences = super().sequences(record.conversation, unread)
        return [sequence._replace(imitated=record.is_good) for sequence in sequences]

    def balance(self, examples: Examples) -> Balance:
        good = sum(examples[index][0].imitated for index in range(len(examples)))
        bad, arguments = len(examples) - good, self.config.objective_part.arguments
        for_good, for_bad = (arguments.get(name, 1) for name in ("desirable_weight", "undesirable_weight"))
        line, warnings = f"{good:,} good and {bad:,} bad answers", []
        if not (good and bad):
            warnings.append(f"The data has {line}, and KTO learns from the difference. Check the label column.")
        elif not 2 / 3 <= good * for_good / (bad * for_bad) <= 1.5:
            weights = f"desirable_weight: {max(bad / good, 1):.3g}, undesirable_weight: {max(good / bad, 1):.3g}"
            warnings.append(
                f"The classes are out of balance, at {line}. To weigh them alike:\n"
                f"  objective: {{name: kto, {weights}}}"
            )
        return Balance(f"Preferences {line}", warnings, {"good": good, "bad": bad})
