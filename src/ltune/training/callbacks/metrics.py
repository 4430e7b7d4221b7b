"""`metrics.csv`: one row for each update, written at once and never twice."""

import csv
import io
import time
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ltune.atomic import write_text, writing
from ltune.objectives.terms import LossTerms
from ltune.run.metrics import BASIC_COLUMNS, read_cells


def validation_scores(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items() if name.startswith("val/")}


class Stopwatch:
    """Times updates. Validation and saving happen between them, and do not count."""

    def __init__(self) -> None:
        self._started = self._paused = time.perf_counter()

    def lap(self) -> float:
        before, self._started = self._started, time.perf_counter()
        return self._started - before

    def pause(self) -> None:
        self._paused = time.perf_counter()

    def resume(self) -> None:
        now = time.perf_counter()
        self._started, self._paused = self._started + now - self._paused, now


def score_names(terms: LossTerms, validating: bool) -> list[str]:
    return [f"{'val' if validating else 'train'}/{name}" for name in terms.names(validating)]


class MetricsLog(Callback):
    """Whatever is logged with `self.log` goes into the row of the update before it. A new name adds a column."""

    def __init__(self, path: Path, terms: LossTerms) -> None:
        self._path, self.stopwatch = path, Stopwatch()
        self._columns = list(dict.fromkeys([*BASIC_COLUMNS, *score_names(terms, False), *score_names(terms, True)]))
        self._row: dict[str, Any] = {}
        self._row_start = 0
        self._seen: dict[str, Tensor] = {}

    def _newly_logged(self, trainer: Trainer) -> dict[str, float]:
        """Lightning keeps each name's last value, however old. A new value is told by its memory, as it may be equal.

        Every rank must call this, since a value may be reduced over them only now.
        """
        logged = {name: value for name, value in trainer.logged_metrics.items() if isinstance(value, Tensor)}
        seen, self._seen = self._seen, self._seen | logged
        new = (name for name in logged if name not in seen or logged[name].data_ptr() != seen[name].data_ptr())
        return {name: float(logged[name]) for name in new if name not in ("step", "epoch")}

    def collect(self, trainer: Trainer, *_: Any) -> None:
        if (new := self._newly_logged(trainer)) and self._row:
            self._row |= new
            self._write()

    on_train_batch_start = on_train_epoch_start = on_train_end = collect  # type: ignore[assignment]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            self._rewrite(trainer.global_step)  # later rows belong to updates that are about to be made again
        self.stopwatch.lap()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        seconds, logged = self.stopwatch.lap(), self._newly_logged(trainer)
        if trainer.is_global_zero:
            self._row = {"step": trainer.global_step, "epoch": trainer.current_epoch, **logged, **pl_module.results}
            peak = pl_module.network.hardware.peak_memory()
            self._row |= {"step_seconds": round(seconds, 6), "peak_memory_bytes": peak}
            self._row_start = self._path.stat().st_size
            self._write()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stopwatch.pause()
        if trainer.is_global_zero and trainer.global_step and not self._row:
            self._reopen(trainer.global_step)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stopwatch.resume()
        self.collect(trainer)

    def _reopen(self, step: int) -> None:
        """A resumed run may be validated before its next update. The scores belong in the row of the last one."""
        for row in read_cells(self._path)[-1:]:
            if int(row["step"]) == step:
                self._row = row | {"step": step}
                self._row_start -= len(self._lines([self._row]).encode())

    def _rewrite(self, last_step: int) -> None:
        kept = [row for row in read_cells(self._path) if int(row["step"]) <= last_step]
        self._columns += dict.fromkeys(name for row in (*kept, self._row) for name in row if name not in self._columns)
        write_text(self._path, self._lines([{name: name for name in self._columns}, *kept]))
        self._row_start = self._path.stat().st_size

    def _write(self) -> None:
        """The last row is written over itself as it gains values."""
        if self._row.keys() - self._columns:
            self._rewrite(self._row["step"] - 1)
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(self._row_start)
            file.write(self._lines([self._row]).encode())
            file.truncate()

    def _lines(self, rows: list[dict[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()
