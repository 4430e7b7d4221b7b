"""Generation in batches. A prompt that all the rows share is computed once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import DynamicCache, DynamicLayer, GenerationConfig, PreTrainedModel

from ltune.errors import UserError, first_line, is_out_of_memory, require
from ltune.hub import max_positions
from ltune.inference.prefix_attention import after_prefix
from ltune.model.dimensions import Dimensions
from ltune.model.memory import free_memory
from ltune.model.network import SINGLE_ROWS, Network
from ltune.types import Vocabulary, shared_length

_MIN_SHARED = 16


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


class Completion(NamedTuple):
    ids: list[int]
    """Without the stop token."""
    stopped: bool
    """Whether it ended by itself."""


@contextmanager
def _settings(model: PreTrainedModel, sampling: Sampling, vocabulary: Vocabulary) -> Iterator[None]:
    """In place of the base model's own, which may sample or penalize."""
    drawing = {"temperature": float(sampling.temperature), "top_p": sampling.top_p, "top_k": sampling.top_k}
    original = model.generation_config
    model.generation_config = GenerationConfig(
        eos_token_id=list(vocabulary.stop_ids),
        pad_token_id=vocabulary.pad_id,
        repetition_penalty=float(sampling.repetition_penalty),
        do_sample=sampling.temperature > 0,
        use_cache=True,
        **drawing if sampling.temperature else {},
    )
    try:
        yield
    finally:
        model.generation_config = original


def _shared_length(network: Network, prompts: list[list[int]]) -> int:
    """How much of the prompts' common start is computed once.

    A model that can run a flat row knows a token's place from its position id alone. Windows would count the padding.
    """
    first = np.array(prompts[0], np.int32)
    length = min(min(shared_length(first, np.array(prompt, np.int32)), len(prompt) - 1) for prompt in prompts)
    if len(prompts) < 2 or length < _MIN_SHARED or "flatten" not in network.speed_ups:
        return 0
    layers = DynamicCache(config=network.language_model.config).layers
    return length if all(type(layer) is DynamicLayer for layer in layers) else 0


def _rows_that_fit(network: Network, tokens: int) -> int:
    shape = Dimensions.of(network.language_model.config)
    per_token = network.dtype.itemsize * (2 * shape.layers * shape.key_width + 16 * shape.hidden)
    return max(free_memory(network.device) // (3 * per_token * tokens), 1)


def continue_rows(model: PreTrainedModel, ids: torch.Tensor, mask: torch.Tensor, **options: Any) -> list[list[int]]:
    """transformers can train a few models that it cannot generate with."""
    try:
        return model.generate(ids, attention_mask=mask, **options)[:, ids.shape[1] :].tolist()
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError) as error:
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"transformers cannot generate with this model ({type(error).__name__}: {first_line(error)}). "
            "A newer version may."
        ) from error


def generate(
    network: Network, prompts: list[list[int]], sampling: Sampling, batch_size: int = 32, streamer: Any = None
) -> Iterator[tuple[int, Completion]]:
    """Each prompt's index and its completion, shortest prompts first."""
    vocabulary, device = network.vocabulary, network.device
    limit = max_positions(network.language_model.config) or 2**31
    longest = max(map(len, prompts))
    require(longest < limit, f"A prompt has {longest} tokens, and the model has {limit} positions. Shorten it.")
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
    # A repetition penalty has to see the whole prompt, and would count padding as text.
    penalizes = sampling.repetition_penalty != 1
    together = network.longest_together or limit
    is_stretched = network.longest_together and longest + sampling.max_new_tokens > together
    shared = 0 if penalizes or is_stretched else _shared_length(network, prompts)
    alone = penalizes or SINGLE_ROWS in network.speed_ups
    size = 1 if alone else min(batch_size, _rows_that_fit(network, longest + sampling.max_new_tokens))
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    # A row that may reach the model's limit would cut its neighbours short, or change their frequencies.
    count = sum(len(prompt) + sampling.max_new_tokens <= together for prompt in prompts)
    groups = [order[at : min(at + size, count)] for at in range(0, count, size)] + [[index] for index in order[count:]]
    with (
        network.inference() as model,
        _settings(model, sampling, vocabulary),
        after_prefix(network.decoder, prompts[0][:shared]) if shared else nullcontext(),
    ):
        for group in groups:
            rows = [prompts[index][shared:] for index in group]
            width = len(rows[-1])
            ids = torch.tensor([[vocabulary.pad_id] * (width - len(row)) + row for row in rows], device=device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
            options = {"streamer": streamer, "max_new_tokens": min(sampling.max_new_tokens, limit - shared - width)}
            if shared:
                options["position_ids"] = shared + (mask.cumsum(1) - 1).clamp(min=0)
            for index, tokens in zip(group, continue_rows(model, ids, mask, **options), strict=True):
                end = next((n for n, token in enumerate(tokens) if token in vocabulary.stop_ids), None)
                yield index, Completion(tokens[:end], end is not None)


def complete(network: Network, prompt: list[int], sampling: Sampling, streamer: Any = None) -> Completion:
    ((_, completion),) = generate(network, [prompt], sampling, streamer=streamer)
    return completion
