"""Corpus BLEU and chrF, by sacrebleu, as fractions. No torch."""

import logging
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import zip_longest
from statistics import fmean
from typing import Any

import numpy as np
import regex

from ltune.scores.intervals import Statistics

log = logging.getLogger(__name__)

UNSPACED = r"\p{Ideographic}\p{Hiragana}\p{Katakana}\p{Line_Break=Complex_Context}\p{Other_Symbol}"
WORD = regex.compile(rf"[{UNSPACED}]\p{{Mark}}*|[^\W{UNSPACED}]+")
"""Where a script has no spaces, as Chinese, Japanese and Thai have none, each character counts as a word."""
CORPUS_SCORES = ("bleu", "chrf")


def are_sentences(texts: Sequence[str]) -> bool:
    """BLEU counts runs of up to four words, so shorter references give even the right answer 0."""
    return fmean(len(WORD.findall(text)) for text in texts) > 3


def _lacks_spaces(texts: Sequence[str]) -> bool:
    text = " ".join(texts)
    return 2 * len(regex.findall(f"[{UNSPACED}]", text)) > len(WORD.findall(text))


@cache
def _library() -> Any:
    """A machine without a network may lack it, and the other scores need not wait for it."""
    try:
        import sacrebleu
    except ImportError:
        log.warning("BLEU and chrF are left out. They need: pip install sacrebleu")
        return None
    return sacrebleu


def _statistics(metric: Any, answers: Sequence[str], streams: list[Any]) -> Statistics:
    rows = np.array(metric._extract_corpus_statistics(answers, streams), np.float64)
    return Statistics(rows, lambda totals: min(metric._compute_score_from_stats(totals.tolist()).score / 100, 1.0))


@lru_cache(maxsize=8)
def corpus_statistics(answers: tuple[str, ...], references: tuple[tuple[str, ...], ...]) -> dict[str, Statistics]:
    """Each answer has any number of references."""
    if not (sacrebleu := _library()):
        return {}
    tokenize = "char" if _lacks_spaces([texts[0] for texts in references]) else "13a"
    metrics = sacrebleu.BLEU(tokenize=tokenize, force=True), sacrebleu.CHRF()
    streams = list(zip_longest(*references))
    return {name: _statistics(metric, answers, streams) for name, metric in zip(CORPUS_SCORES, metrics, strict=True)}
