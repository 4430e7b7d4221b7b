"""One progress bar for the whole run, on standard error."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ltune.display import progress_bar


class Progress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bars: dict[str, Any] = {}

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        options = {"initial": trainer.global_step, "smoothing": 0.1, "disable": not self._enabled}
        self._bars["train"] = progress_bar("Training", getattr(pl_module, "total_steps", None), "step", **options)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._show_scores(trainer)
        self._bars["train"].update()

    def _show_scores(self, trainer: Trainer) -> None:
        module: Any = trainer.lightning_module
        logged, name = trainer.callback_metrics, module.terms.objective.headline
        scores = {name: logged.get(f"train/{name}"), "val": logged.get(f"val/{name}"), **trainer.progress_bar_metrics}
        self._bars["train"].set_postfix({k: f"{v:.3f}" for k, v in scores.items() if v is not None}, refresh=False)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars["val"] = progress_bar(
            "Validating", self.total_val_batches or None, "batch", leave=False, delay=2, disable=not self._enabled
        )

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        self._bars["val"].update()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars.pop("val").close()
        if "train" in self._bars:
            self._show_scores(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bars.pop("train").close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        while self._bars:
            self._bars.popitem()[1].close()
