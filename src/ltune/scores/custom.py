"""The user's own score of an answer: `--metric mine.score`, or `data.val_score: mine.score`."""

import math
from collections.abc import Mapping
from copy import deepcopy
from numbers import Real
from typing import Any

import numpy as np

from ltune import plugins
from ltune.config.parts import is_path
from ltune.errors import require


class Metric:
    def __init__(self, path: str, key: str) -> None:
        """`key` is the flag or config key that named it."""
        require(is_path(path), f"{key}: {path} is not a dotted path. For score() in mine.py, write mine.score.")
        self.key, self.name = key, path.rpartition(".")[2]
        self._path, self._function = path, plugins.find(path, key)
        plugins.check_call(self._function, key, path, ["prediction", "reference", "row"], {})

    def __call__(self, answer: str, reference: str, row: dict[str, Any] | None, place: str) -> dict[str, float]:
        """One number goes by the function's name, and each of several by `name.key`. None is no score.

        `place` is the row's file and line.
        """
        culprit = f"{self._path}, on {place},"
        with plugins.blaming(self.key, culprit):
            returned = self._function(answer, reference, deepcopy(row))
        values = {name: value for name, value in self._named(returned).items() if value is not None}
        require(
            all(isinstance(value, Real | np.bool_) and math.isfinite(value) for value in values.values()),
            f"{self.key}: {culprit} returns {returned!r:.60}. It must return a finite number, a dict of them, or None.",
        )
        return {name: float(value) for name, value in values.items()}

    def _named(self, returned: Any) -> dict[str, Any]:
        if isinstance(returned, tuple | list):
            returned = dict(zip(getattr(returned, "_fields", range(len(returned))), returned, strict=True))
        if isinstance(returned, Mapping):
            return {f"{self.name}.{key}": value for key, value in returned.items()}
        return {self.name: returned}
