"""An objective's terms as means over a whole update or validation set, rather than over batches."""

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ltune.model.device import to_device
from ltune.objectives.objective import Update
from ltune.objectives.terms import LossTerms


class LossMetrics(Metric):
    """Adds up sums and counts over micro-batches and ranks, and divides once."""

    full_state_update = False
    totals: Tensor

    def __init__(self, terms: LossTerms, validating: bool) -> None:
        super().__init__()
        self._weights, self._names = terms.weights, terms.names(validating)
        self.add_state("totals", torch.zeros(2, len(terms.weights), dtype=torch.float32), dist_reduce_fx="sum")

    def update(self, sums: dict[str, Tensor] | None = None, known: Update | None = None) -> None:
        """With a micro-batch's sums, or with what is known of a whole update beforehand."""
        if sums:
            nothing = self.totals.new_zeros(())
            self.totals[0] += torch.stack([sums.get(name, nothing).detach() for name in self._weights])
        if known:
            totals = [[values.get(name, 0) for name in self._weights] for values in (known.sums, known.counts)]
            self.totals += to_device(np.array(totals, np.float32), self.device)

    def count(self, term: str) -> int:
        """On this rank."""
        return int(self.totals[1, list(self._weights).index(term)])

    def compute(self) -> dict[str, Tensor]:
        """On the host. A mean over nothing is left out."""
        sums, counts = self.totals.cpu()
        means = {name: sums[n] / counts[n] for n, name in enumerate(self._weights) if counts[n]}
        loss = sum((self._weights[name] * means[name] for name in means if self._weights[name]), torch.zeros(()))
        scores = means | {"loss": loss} | ({"perplexity": means["next_token"].exp()} if "next_token" in means else {})
        return {name: scores[name] for name in self._names if name in scores}
