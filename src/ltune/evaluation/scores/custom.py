"""The user's own score of an answer: `--metric mine.score`, or `data.val_score: mine.score`."""

import math
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from ltune import plugins
from ltune.config.parts import is_path
from ltune.errors import require
from ltune.evaluation.prompts import EvalRow


class Metric:
    def __init__(self, path: str, key: str) -> None:
        """`key` is the flag or config key that named it."""
        require(is_path(path), f"{key}: {path} is not a dotted path. For score() in mine.py, write mine.score.")
        self.key, self.name = key, path.rpartition(".")[2]
        self._path, self._function = path, plugins.find(path, key)
        plugins.check_call(self._function, key, path, ["prediction", "reference", "row"], {})

    def __call__(self, answer: str, reference: str, row: EvalRow) -> float:
        place = f"{self._path}, on {row.source}:{row.line},"
        with plugins.blaming(self.key, place):
            value: Any = self._function(answer, reference, deepcopy(row.row))
        is_number = isinstance(value, Real | np.bool_) and math.isfinite(value)
        require(is_number, f"{self.key}: {place} returns {value!r:.60}. It must return a finite number.")
        return float(value)
