"""How the next token is chosen. Each answer has its own random numbers, so its neighbours never change it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from ltune.errors import require


@dataclass(frozen=True)
class Sampling:
    """How answers are drawn. The defaults are greedy."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    repetition_penalty: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        require(self.max_new_tokens >= 1, "--max_new_tokens must be at least 1.")
        require(self.temperature >= 0 and self.top_k >= 0, "--temperature and --top_k must not be negative.")
        require(0 < self.top_p <= 1, "--top_p must be above 0 and at most 1.")
        require(self.repetition_penalty > 0, "--repetition_penalty must be above 0.")
        require(
            self.temperature or (self.top_p, self.top_k) == (1, 0),
            "--top_p and --top_k narrow sampling. Set --temperature above 0 too.",
        )

    @property
    def takes_the_likeliest(self) -> bool:
        return not self.temperature and self.repetition_penalty == 1


def chooser(sampling: Sampling) -> Callable[[list[int], Tensor], int]:
    """From the tokens so far and their logits [vocabulary] to the next token."""
    random = torch.Generator()
    random.manual_seed(random.seed() if sampling.seed is None else sampling.seed % 2**64)

    def choose(ids: list[int], logits: Tensor) -> int:
        scores = logits[None]
        if sampling.repetition_penalty != 1:
            seen = torch.tensor([ids], device=logits.device)
            scores = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(seen, scores)
        if not sampling.temperature:
            return int(scores.max(1).indices)
        # From 0 down, so that a tiny temperature cannot overflow.
        scores = (scores - scores.max()) / max(sampling.temperature, torch.finfo(scores.dtype).tiny)
        if sampling.top_k:
            scores = TopKLogitsWarper(sampling.top_k)(None, scores)
        if sampling.top_p < 1:
            scores = TopPLogitsWarper(sampling.top_p)(None, scores)
        return int(torch.multinomial(scores.softmax(1).cpu(), 1, generator=random))

    return choose
