"""Texts side by side: with their differences marked, or shortened only where all of them agree."""

import re
from difflib import SequenceMatcher
from itertools import pairwise

_WHOLE = 100
"""A text of this many characters is never shortened."""
_CONTEXT = 24
"""Characters that are kept on each side of a difference."""
_PIECES = re.compile(r"\w{1,12}|.", re.DOTALL)


def _differing(text: str, other: str) -> list[tuple[int, int]]:
    ours, theirs = _PIECES.findall(text), _PIECES.findall(other)
    starts = [0]
    for piece in ours:
        starts.append(starts[-1] + len(piece))
    steps = SequenceMatcher(None, ours, theirs, autojunk=len(ours) > 1000).get_opcodes()
    return [(starts[first], starts[last]) for kind, first, last, *_ in steps if kind != "equal"]


def marked(text: str, other: str) -> list[tuple[bool, str]]:
    """The whole text in runs, each with whether it departs from the other."""
    edges = [0, *(edge for place in _differing(text, other) for edge in place), len(text)]
    return [(n % 2 == 1, text[start:stop]) for n, (start, stop) in enumerate(pairwise(edges)) if start < stop]


def _excerpt(text: str, others: set[str]) -> str:
    if len(text) <= _WHOLE:
        return text
    places = sorted(place for other in others for place in _differing(text, other)) or [(0, _WHOLE - _CONTEXT)]
    shown, done = "", 0
    for start, stop in [*places, (len(text) + _CONTEXT, len(text))]:
        start, stop = max(start - _CONTEXT, done), max(stop + _CONTEXT, done)
        shown += ("..." if start - done > _CONTEXT else text[done:start]) + text[start:stop]
        done = stop
    return shown


def told_apart(texts: list[str]) -> list[str]:
    """Each on one line, with every place in which it departs from another."""
    lines = [text.replace("\n", "\\n") for text in texts]
    return [_excerpt(line, set(lines) - {line}) for line in lines]
