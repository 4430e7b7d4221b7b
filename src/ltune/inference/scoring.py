"""Scores of generated answers against references."""

import math
import re
from collections import Counter
from statistics import fmean
from typing import Any

import torch
from torchmetrics.functional.classification import multiclass_f1_score
from torchmetrics.functional.text import rouge_score

from ltune.reports.results import Z

INVALID = "(not a label)"


def wilson_interval(hits: int, total: int) -> tuple[float, float]:
    """The 95% interval of a rate. Unlike the normal approximation, it holds near 0 and 1 and for small counts."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    spread = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return (0.0 if hits == 0 else centre - spread), (1.0 if hits == total else centre + spread)


def rate(name: str, hits: list[bool]) -> dict[str, Any]:
    return {name: fmean(hits), f"{name}_interval": list(wilson_interval(sum(hits), len(hits)))}


def _rouge_l(answers: list[str], references: list[str]) -> float:
    # The library's own word splitting drops everything outside ASCII.
    scores = rouge_score(
        answers, references, rouge_keys="rougeL", normalizer=str.lower, tokenizer=re.compile(r"\w+").findall
    )
    return float(scores["rougeL_fmeasure"])


def _label_scores(answers: list[str], references: list[str], labels: set[str]) -> dict[str, Any]:
    guesses = [answer if answer in labels else INVALID for answer in answers]
    classes = {label: number for number, label in enumerate([*sorted(labels), INVALID])}
    predicted, expected = (torch.tensor([classes[label] for label in part]) for part in (guesses, references))
    f1 = multiclass_f1_score(predicted, expected, len(classes), average="none")
    confusions = Counter(pair for pair in zip(references, guesses, strict=True) if pair[0] != pair[1])
    return {
        "macro_f1": float(f1[expected.unique()].mean()),
        **rate("invalid_label", [guess == INVALID for guess in guesses]),
        "confusions": [{"expected": a, "answered": b, "count": count} for (a, b), count in confusions.most_common(5)],
    }


def score_answers(answers: list[str], references: list[str], stopped: list[bool], labels: set[str]) -> dict[str, Any]:
    """Texts are compared without their outer white space. `labels` is empty unless the task is classification."""
    return {
        **rate("exact_match", [answer == reference for answer, reference in zip(answers, references, strict=True)]),
        "rouge_l": _rouge_l(answers, references),
        **rate("stopped", stopped),
        **(_label_scores(answers, references, labels) if labels else {}),
    }
