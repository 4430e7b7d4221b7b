"""Answers to many prompts: by the engine where the model can take a flat row, and else by transformers, padded."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from ltune.errors import UserError, first_line, is_out_of_memory, require
from ltune.hub import max_positions
from ltune.inference.engine.engine import rows_that_fit, running, shared_start
from ltune.inference.engine.programs import Completion, Program, Result, answering
from ltune.inference.engine.sampling import Sampling
from ltune.model.network import SINGLE_ROWS, Network
from ltune.types import Vocabulary


def positions_of(network: Network) -> int:
    return max_positions(network.language_model.config) or 2**31


def runs_together(network: Network, tokens: int) -> bool:
    """Whether the engine can put a row of this length in one pass with others."""
    return "flatten" in network.speed_ups and tokens <= (network.longest_together or tokens)


def run_on_engine(
    network: Network, programs: dict[int, Program[Result]], prompts: list[list[int]], longest: int, batch_size: int
) -> Iterator[tuple[int, Result]]:
    """Each program's key and its result, as they end. They read these prompts, and no more than `longest` tokens."""
    keys, start = list(programs), shared_start(prompts)
    with running(network, min(batch_size, rows_that_fit(network, longest - len(start))), start) as engine:
        yield from ((keys[n], result) for n, result in engine.run(list(programs.values())))


def sampling_for(network: Network, prompt: list[int], sampling: Sampling, number: int = 0) -> Sampling:
    """Within the model's positions, and with a seed of its own for each `number`."""
    limit = positions_of(network)
    require(len(prompt) < limit, f"A prompt has {len(prompt)} tokens, and the model has {limit} positions. Shorten it.")
    seed = None if sampling.seed is None else sampling.seed + number
    return replace(sampling, max_new_tokens=min(sampling.max_new_tokens, limit - len(prompt)), seed=seed)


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


def _in_padded_batches(
    network: Network, prompts: dict[int, list[int]], sampling: Sampling, batch_size: int, streamer: Any
) -> Iterator[tuple[int, Completion]]:
    vocabulary, device, limit = network.vocabulary, network.device, positions_of(network)
    if sampling.seed is not None:
        torch.manual_seed(sampling.seed)
    order = sorted(prompts, key=lambda index: len(prompts[index]))
    # A repetition penalty would count padding as text.
    alone = sampling.repetition_penalty != 1 or SINGLE_ROWS in network.speed_ups
    size = 1 if alone else min(batch_size, rows_that_fit(network, len(prompts[order[-1]]) + sampling.max_new_tokens))
    # A row that may reach the model's limit would cut its neighbours short, or change their frequencies.
    together = network.longest_together or limit
    count = sum(len(prompt) + sampling.max_new_tokens <= together for prompt in prompts.values())
    groups = [order[at : min(at + size, count)] for at in range(0, count, size)] + [[index] for index in order[count:]]
    with network.inference() as model, _settings(model, sampling, vocabulary):
        for group in groups:
            rows = [prompts[index] for index in group]
            width = len(rows[-1])
            ids = torch.tensor([[vocabulary.pad_id] * (width - len(row)) + row for row in rows], device=device)
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=device)
            options = {"streamer": streamer, "max_new_tokens": min(sampling.max_new_tokens, limit - width)}
            for index, tokens in zip(group, continue_rows(model, ids, mask, **options), strict=True):
                end = next((n for n, token in enumerate(tokens) if token in vocabulary.stop_ids), None)
                yield index, Completion(tokens[:end], end is not None)


def generate(
    network: Network, prompts: list[list[int]], sampling: Sampling, batch_size: int = 32, streamer: Any = None
) -> Iterator[tuple[int, Completion]]:
    """Each prompt's index and its completion, as they end. A `streamer` of transformers' takes a single prompt."""
    settings = [sampling_for(network, prompt, sampling, number) for number, prompt in enumerate(prompts)]
    lengths = [len(prompt) + own.max_new_tokens for prompt, own in zip(prompts, settings, strict=True)]
    together = [n for n, length in enumerate(lengths) if runs_together(network, length) and not streamer]
    if together:
        together.sort(key=prompts.__getitem__)
        programs = {n: answering(prompts[n], settings[n], network.vocabulary.stop_ids) for n in together}
        longest = max(lengths[n] for n in together)
        yield from run_on_engine(network, programs, [prompts[n] for n in together], longest, batch_size)
    if apart := {n: prompts[n] for n in sorted({*range(len(prompts))} - {*together})}:
        yield from _in_padded_batches(network, apart, sampling, batch_size, streamer)


def complete(network: Network, prompt: list[int], sampling: Sampling, streamer: Any = None) -> Completion:
    ((_, completion),) = generate(network, [prompt], sampling, streamer=streamer)
    return completion
