"""The passes of a loss that compares all embeddings of an update, on any micro-batches and ranks (arXiv 2101.06983).

Everything is embedded first, and the loss is differentiated by the embeddings. Each micro-batch then gets the gradients
of its own. Those that fit into memory together keep their graphs meanwhile. The others are embedded a second time, with
the same dropout.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ltune.model.batches import Budget
from ltune.model.network import Network
from ltune.objectives.objective import BatchObjective
from ltune.types import Example, Sequence

MicroBatches = list[tuple[list[Sequence], bool]]
"""A rank's, each with whether it counts."""
_PLACE = "place"


class Pass(NamedTuple):
    batch: list[Sequence]
    sums: Callable[[], dict[str, Tensor]]
    """It runs the model. The caller differentiates what has a gradient."""
    is_last: bool = False


def numbered(examples: list[Example]) -> list[Example]:
    """Of one sequence each. It then knows its place, whichever rank and micro-batch it falls to."""
    return [(s._replace(extras={**s.extras, _PLACE: np.array(n)}),) for n, (s,) in enumerate(examples)]


def _places(batch: list[Sequence]) -> list[int]:
    return [int(sequence.extras[_PLACE]) for sequence in batch]


def gathered(micro_batches: MicroBatches, embeddings: list[Tensor], ranks: int) -> Tensor:
    """Those of all ranks, in their places and on the host."""
    pairs = zip(micro_batches, embeddings, strict=True)
    parts = [[(_places(batch), own.detach().cpu()) for (batch, is_real), own in pairs if is_real]] * ranks
    if ranks > 1:
        torch.distributed.all_gather_object(parts, parts[0])
    places = torch.tensor([place for part in parts for own, _ in part for place in own])
    return torch.cat([own for part in parts for _, own in part])[places.argsort()]


def kept_tokens(batches: list[list[Sequence]], budget: Budget, is_flat: bool) -> list[int]:
    """The size of each of the last micro-batches that fit into memory at once. The very last always does."""
    kept = list[int]()
    for batch in reversed(batches):
        lengths = [len(sequence.ids) for sequence in batch]
        size = sum(lengths) if is_flat else len(lengths) * max(lengths)
        if kept and (budget.examples or sum(kept) + size > budget.tokens):
            break
        kept.append(size)
    return kept


class GradCache:
    """That of one update. It outlives a lack of memory, so that the second try involves no other rank."""

    def __init__(self) -> None:
        self._totals: dict[str, Tensor] = {}
        self._gradients: Tensor | None = None

    def passes(
        self,
        objective: BatchObjective,
        network: Network,
        examples: list[Example],
        micro_batches: MicroBatches,
        budget: Budget,
        rank: int,
        ranks: int,
    ) -> Iterator[Pass]:
        """`examples` are the whole update's, and `numbered`."""
        batches, is_training = [batch for batch, _ in micro_batches], torch.is_grad_enabled()
        seeds = torch.randint(2**62, (len(batches),), device="cpu").tolist() if is_training else []
        kept = len(kept_tokens(batches, budget, "flatten" in network.speed_ups)) if is_training else 0
        first_kept = len(batches) - (min(kept, 1) if isinstance(network, FSDPModule) else kept)  # its ranks go in step
        term, found = next(iter(objective.weights)), dict[int, Tensor]()

        def embed(number: int, with_graph: bool) -> Tensor:
            if seeds:
                torch.manual_seed(seeds[number])
            with torch.set_grad_enabled(with_graph):
                return network.embed(batches[number])

        def forward(number: int) -> dict[str, Tensor]:
            found[number] = embed(number, number >= first_kept)
            return {}

        def backward(number: int) -> dict[str, Tensor]:
            """A sum that is 0, and has the gradient of the loss."""
            own = found.pop(number) if number in found and number >= first_kept else embed(number, True)
            assert self._gradients is not None
            gradients = self._gradients[_places(batches[number])] if micro_batches[number][1] else 0
            return {term: ((own - own.detach()) * gradients).sum()}

        if not self._totals:
            yield from (Pass(batch, partial(forward, number)) for number, batch in enumerate(batches))
            whole = gathered(micro_batches, list(found.values()), ranks).to(network.device).requires_grad_(is_training)
            totals = objective.compare(whole, [sequence for (sequence,) in examples])
            self._gradients = torch.autograd.grad(totals[term], whole)[0] if is_training else None
            self._totals = {name: total.detach() for name, total in totals.items()}
        yield Pass([], lambda: self._totals if rank == 0 else {})
        for number in reversed(range(len(batches)) if is_training else ()):
            yield Pass(batches[number], partial(backward, number), is_last=not number)
