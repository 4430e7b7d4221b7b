"""What preference data would teach by accident: length, or one class."""

import math
from typing import NamedTuple

from ltune.config import Config
from ltune.data.corpus import Corpus
from ltune.types import REJECTED

_SAMPLE = 20_000


def longer_wins(corpus: Corpus) -> float:
    """The share of pairs whose chosen answer has more trained tokens. A tie counts half. A large set is sampled."""
    wins = []
    for index in range(0, len(corpus), -(-len(corpus) // _SAMPLE)):
        lead = sum(int(s.trained.sum()) * (-1 if s.role == REJECTED else 1) for s in corpus[index])
        wins.append(0.5 if not lead else lead > 0)
    return sum(wins) / len(wins)


class Balance(NamedTuple):
    line: str
    warnings: list[str]
    figures: dict[str, float]


def of_pairs(corpus: Corpus) -> Balance:
    share = longer_wins(corpus)
    line = f"the longer answer is the chosen one in {share:.0%} of pairs"
    is_telling = abs(share - 0.5) > max(0.15, 1 / math.sqrt(len(corpus)))  # and beyond two standard errors
    warning = (
        f"Length alone predicts the winner: {line}. The model may just learn to answer at "
        f"{'greater' if share > 0.5 else 'lesser'} length. Balance the lengths, or use objective: simpo or ipo, "
        "which score by the token."
    )
    return Balance(line, [warning] * is_telling, {"longer_wins": share})


def of_labelled(corpus: Corpus, config: Config) -> Balance:
    bad = sum(example[0].role == REJECTED for example in corpus)
    good, arguments = len(corpus) - bad, config.objective_part.arguments
    line, warnings = f"{good:,} good and {bad:,} bad answers", []
    if not (good and bad):
        warnings.append(f"The data has {line}, and KTO learns from the difference. Check the label column.")
    elif (
        not 2 / 3 <= good * arguments.get("desirable_weight", 1) / (bad * arguments.get("undesirable_weight", 1)) <= 1.5
    ):
        weights = f"desirable_weight: {max(bad / good, 1):.3g}, undesirable_weight: {max(good / bad, 1):.3g}"
        warnings.append(
            f"The classes are out of balance, at {line}. To weigh them alike:\n  objective: {{name: kto, {weights}}}"
        )
    return Balance(line, warnings, {"good": good, "bad": bad})
