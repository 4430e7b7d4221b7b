"""`metrics.csv`: one row for each update, written at once and never twice."""

import time
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ltune.atomic import write_text, writing
from ltune.model.memory import peak_memory
from ltune.run.metrics import read_cells

_COLUMNS = ["step", "epoch", "train/loss", "lr", "grad_norm", "tokens", "step_seconds", "peak_memory_bytes"]
_VAL_COLUMNS = ["val/loss", "val/perplexity", "val/token_accuracy"]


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


class MetricsLog(Callback):
    def __init__(self, path: Path, terms: list[str], stopwatch: Stopwatch) -> None:
        """`terms` are the parts of the loss, where it has several."""
        self._path, self._stopwatch = path, stopwatch
        self._columns = _COLUMNS + _VAL_COLUMNS + [f"{part}/{term}" for part in ("train", "val") for term in terms]
        self._row: dict[str, Any] = {}
        self._row_start = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            # Rows after the checkpoint belong to updates that are about to be made again.
            kept = [row for row in read_cells(self._path) if int(row["step"]) <= trainer.global_step]
            self._columns += dict.fromkeys(name for row in kept for name in row if name not in self._columns)
            write_text(self._path, ",".join(self._columns) + "\n" + "".join(map(self._line, kept)))
        self._stopwatch.lap()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        seconds = self._stopwatch.lap()
        if trainer.is_global_zero:
            self._row = {"step": trainer.global_step, "epoch": trainer.current_epoch, **outputs}
            self._row |= {"step_seconds": round(seconds, 6), "peak_memory_bytes": peak_memory(pl_module.device)}
            self._row_start = self._path.stat().st_size
            self._write()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch.pause()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stopwatch.resume()
        if self._row:
            self._row |= validation_scores(trainer)
            self._write()

    def _write(self) -> None:
        """A row that gains its validation scores only grows, so it can be written over itself."""
        with writing(self._path), self._path.open("r+b") as file:
            file.seek(self._row_start)
            file.write(self._line(self._row).encode())

    def _line(self, row: dict[str, Any]) -> str:
        return ",".join(str(row.get(name, "")) for name in self._columns) + "\n"
