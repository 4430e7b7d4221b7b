"""Training of your own: `module: examples.training.Watched`, and `optimizer.schedule: examples.training.staircase`."""

from typing import Any

import torch

import ltune


class Watched(ltune.Module):
    """Logs the size of the trained weights, and trains them with momentum."""

    def __init__(self, config: ltune.Config, momentum: float = 0.9, **options: Any) -> None:
        super().__init__(config, **options)
        self.save_hyperparameters("momentum")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = self.network.trainable().values()
        return torch.optim.SGD(weights, lr=self.config.optimizer.lr, momentum=self.hparams["momentum"])

    def on_validation_epoch_end(self) -> None:
        self.log("val/weight_norm", torch.nn.utils.get_total_norm(self.network.trainable().values()))


def staircase(step: int, total_steps: int, stairs: int = 3) -> float:
    """The fraction of the peak learning rate, halved at each stair."""
    return 0.5 ** (step * stairs // total_steps)
