"""Scores of answers as text or as labels, and their intervals."""

import unicodedata
from collections import Counter
from typing import Any

import torch
from torchmetrics.functional.classification import multiclass_f1_score
from torchmetrics.functional.text import rouge_score

from ltune.scores.intervals import proportion
from ltune.scores.overlap import WORD

INVALID = "(not a label)"


def _normalized(text: str) -> str:
    return unicodedata.normalize("NFC", text.casefold())


def rouge_l(answer: str, references: list[str]) -> float:
    """Against the reference that suits it best."""
    # The library's own word splitting drops everything outside ASCII.
    scores = rouge_score([answer], [references], rouge_keys="rougeL", normalizer=_normalized, tokenizer=WORD.findall)
    return float(scores["rougeL_fmeasure"])


def label_scores(answers: list[str], references: list[str], labels: set[str]) -> dict[str, Any]:
    predictions = [answer if answer in labels else INVALID for answer in answers]
    classes = {label: number for number, label in enumerate([*sorted(labels), INVALID])}
    predicted, expected = (torch.tensor([classes[label] for label in part]) for part in (predictions, references))
    f1 = multiclass_f1_score(predicted, expected, len(classes), average="none")
    confusions = Counter(pair for pair in zip(references, predictions, strict=True) if pair[0] != pair[1])
    return {
        "macro_f1": float(f1[expected.unique()].mean()),
        **proportion("invalid_label", [label == INVALID for label in predictions]),
        "confusions": [{"expected": a, "answered": b, "count": count} for (a, b), count in confusions.most_common(5)],
    }
