"""What an evaluation is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ltune.config.data import Sources
from ltune.engine.grammars import Schema
from ltune.errors import require
from ltune.evaluation.evaluated_model import Export


@dataclass(frozen=True)
class Options:
    """The flags of `ltune evaluate`."""

    data: Sources | None = None
    max_examples: int | None = None
    max_new_tokens: int | None = None
    """Preferences have no one right answer, so for them nothing is generated without it."""
    batch_size: int = 128
    metric: Sequence[str] = ()
    by: str | None = None
    no_base: bool = False
    rank_base: bool = False
    system: str | None = None
    shots: int | None = None
    against: Sequence[Any] = ()
    judge: Any = None
    rubric: str | None = None
    pairwise: bool = False
    judge_tokens: int | None = None
    train_rows: int | None = None
    export: Export | None = None
    schema: Schema | None = None
    dimensions: int | None = None

    def __post_init__(self) -> None:
        for name in ("max_examples", "max_new_tokens", "batch_size", "judge_tokens"):
            require(getattr(self, name) is None or getattr(self, name) >= 1, f"--{name} must be at least 1.")
        for name in ("train_rows", "shots"):
            require((getattr(self, name) or 0) >= 0, f"--{name} must not be negative.")
        require(self.rubric is not None or not self.judge, "--judge needs --rubric, which says what a good answer is.")
        for name in ("rubric", "pairwise", "judge_tokens"):
            require(self.judge or getattr(self, name) in (None, False), f"--{name} is for --judge. Name a judge.")
