"""`merge.json`: what `ltune merge` made a run of. A run that was trained has none."""

import json
import math
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from ltune.atomic import write_text
from ltune.errors import require
from ltune.run.folder import RunFolder

_PRUNING = ("ties", "dare_ties", "dare_linear", "magnitude_prune")
METHODS = ("cat", "svd", "linear", *_PRUNING, *(f"{name}_svd" for name in _PRUNING))
"""PEFT's names."""
DENSITY = 0.5


@dataclass(frozen=True)
class Recipe:
    runs: list[str]
    weights: list[float]
    method: str = "cat"
    density: float | None = None
    """The fraction of each adapter's values that a pruning method keeps."""
    rank: int | None = None
    """Of the result of a method that ends in an SVD. None: the highest of the runs'."""

    def __post_init__(self) -> None:
        count, method = len(self.runs), self.method
        require(len(set(self.runs)) == count > 1, "Give two or more different run folders.")
        require(len(self.weights) == count, f"--weights needs {count} numbers, one for each run, in their order.")
        require(all(map(math.isfinite, self.weights)) and any(self.weights), "--weights must be finite, and not all 0.")
        require(self.rank is None or self.is_by_svd, f"--rank is for the methods that end in svd, not for {method}.")
        require(self.rank is None or self.rank >= 1, "--rank must be at least 1.")
        if method.startswith(_PRUNING):
            object.__setattr__(self, "density", density := DENSITY if self.density is None else self.density)
            require(0 < density <= 1, "--density is the fraction that is kept, so it must be above 0 and at most 1.")
        else:
            require(self.density is None, f"--density is for the methods that prune, such as ties, not for {method}.")

    @property
    def is_by_svd(self) -> bool:
        return self.method.endswith("svd")


def read_recipe(folder: RunFolder) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        recipe = dict(json.loads(folder.recipe.read_bytes()))
        return recipe if recipe.keys() >= {"runs", "weights", "method"} else {}
    return {}


def write_recipe(folder: RunFolder, recipe: Recipe) -> None:
    write_text(folder.recipe, json.dumps(asdict(recipe), indent=2) + "\n")
