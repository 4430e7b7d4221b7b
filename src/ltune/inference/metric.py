"""The user's own score of an answer: `--metric mine.score`."""

import math
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from ltune import plugins
from ltune.config.parts import is_path
from ltune.errors import require
from ltune.inference.prompts import Question

_KEY = "--metric"


class Metric:
    def __init__(self, path: str) -> None:
        require(is_path(path), f"{_KEY}: {path} is not a dotted path. For score() in mine.py, write mine.score.")
        self._path, self.name, self._function = path, path.rpartition(".")[2], plugins.find(path, _KEY)
        plugins.check_call(self._function, _KEY, path, ["prediction", "reference", "row"], {})

    def __call__(self, answer: str, reference: str, question: Question) -> float:
        place = f"{self._path}, on {question.source}:{question.line},"
        with plugins.blaming(_KEY, place):
            value: Any = self._function(answer, reference, deepcopy(question.row))
        is_number = isinstance(value, Real | np.bool_) and math.isfinite(value)
        require(is_number, f"{_KEY}: {place} returns {value!r:.60}. It must return a finite number.")
        return float(value)
