"""Objectives of your own. Name one as `objective: examples.losses.Focal`."""

from torch import Tensor

import ltune


class Focal(ltune.Objective):
    """Cross-entropy that counts a token less, the better the model already knows it."""

    def __init__(self, gamma: float = 2.0) -> None:
        self.gamma = gamma

    def sums(self, output: ltune.Output) -> dict[str, Tensor]:
        log_probs = output.token_log_probs
        return {"loss": -((1 - log_probs.exp()) ** self.gamma * log_probs).sum()}


class Hinge(ltune.DPO):
    """DPO that leaves a pair alone once its margin has reached 1."""

    def loss(self, margins: Tensor) -> Tensor:
        return (1 - margins).relu()
