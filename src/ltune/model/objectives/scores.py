"""Loss, perplexity and token accuracy, as means over tokens rather than over batches."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ltune.model.device import to_device


class Scores(Metric):
    """Adds up an objective's sums and counts over micro-batches and ranks, and divides once."""

    full_state_update = False
    totals: Tensor

    def __init__(self, weights: dict[str, float]) -> None:
        super().__init__()
        self.weights = weights
        self.add_state("totals", torch.zeros(2, len(weights), dtype=torch.float32), dist_reduce_fx="sum")

    def update(self, sums: dict[str, Tensor] | None = None, counts: dict[str, int] | None = None) -> None:
        if sums:
            self.totals[0] += torch.stack([sums[name].detach() for name in self.weights])
        if counts:
            self.totals[1] += to_device(np.array([counts[name] for name in self.weights]), self.totals.device)

    def compute(self) -> dict[str, Tensor]:
        """`loss`, `perplexity` and each term, on the host."""
        sums, counts = self.totals.cpu()
        means = dict(zip(self.weights, sums / counts.clamp(min=1), strict=True))
        loss = torch.stack([weight * means[name] for name, weight in self.weights.items()]).sum()
        scores = {"loss": loss, "perplexity": means["next_token"].exp(), **means}
        if sum(map(bool, self.weights.values())) == 1:
            del scores["next_token"]  # it is the loss
        return scores
