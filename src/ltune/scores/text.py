"""Scores of answers as text or as labels, and their intervals."""

import unicodedata
from collections import Counter
from typing import Any

import regex
import torch
from torchmetrics.functional.classification import multiclass_f1_score
from torchmetrics.functional.text import rouge_score

from ltune.scores.intervals import proportion

INVALID = "(not a label)"
_UNSPACED = r"\p{Ideographic}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Other_Symbol}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{Mark}}*|[^\W{_UNSPACED}]+")
"""Where a script has no spaces, as Chinese, Japanese and Thai have none, each character counts as a word."""


def rouge_l(answer: str, references: list[str]) -> float:
    """Against the reference that suits it best."""
    return max(_rouge_l([answer], [reference]) for reference in references)


def _rouge_l(answers: list[str], references: list[str]) -> float:
    def normalized(text: str) -> str:
        return unicodedata.normalize("NFC", text.casefold())

    # The library's own word splitting drops everything outside ASCII.
    scores = rouge_score(answers, references, rouge_keys="rougeL", normalizer=normalized, tokenizer=_WORD.findall)
    return float(scores["rougeL_fmeasure"])


def _label_scores(answers: list[str], references: list[str], labels: set[str]) -> dict[str, Any]:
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


def score_answers(answers: list[str], references: list[str], stopped: list[bool], labels: set[str]) -> dict[str, Any]:
    """Those that are not a mean over rows. `labels` is empty unless the task is classification."""
    return {
        "rouge_l": _rouge_l(answers, references),
        **proportion("stopped", stopped),
        **(_label_scores(answers, references, labels) if labels else {}),
    }
