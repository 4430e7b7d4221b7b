"""Requests in, completions out: for commands, servers and training alike."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ltune.engine.check import choose_mode, is_plain
from ltune.engine.coroutines import Completion, Coroutine, Request, Result, check_prompt, completing
from ltune.engine.engine import Engine, Mode, cache_budget
from ltune.model.network import Network

BATCH_SIZE = 128
"""The most rows at once, if memory allows."""


@contextmanager
def running(network: Network, batch_size: int = BATCH_SIZE, memory: int | None = None) -> Iterator[Engine]:
    """`memory` is the cache's budget, in bytes. The weights must not change inside."""
    mode = choose_mode(network)
    with network.inference(is_plain(network, mode)):
        yield Engine(network, mode, batch_size, memory or cache_budget(network))


def run_coroutines(
    network: Network, coroutines: Sequence[Coroutine[Result]], prompts: Sequence[list[int]], batch_size: int
) -> Iterator[tuple[int, Result]]:
    """Each one's index and its result, as they end. `prompts` are what their reads begin with."""
    if not coroutines:
        return
    with running(network, batch_size) as engine:
        # Neighbours then share prefixes, or need little padding.
        keys = prompts if engine.mode >= Mode.FLAT else [[len(prompt)] for prompt in prompts]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        for place, result in engine.run(coroutines[number] for number in order):
            yield order[place], result


def generate(
    network: Network, requests: Sequence[Request], batch_size: int = BATCH_SIZE
) -> Iterator[tuple[int, Completion]]:
    """Each request's index and its completion, as they end.

    It uses the adapter as it is now, and leaves the network's mode and torch's random state as they were.
    """
    for request in requests:
        check_prompt(network, request.prompt)
    coroutines = [completing(network, request) for request in requests]
    return run_coroutines(network, coroutines, [request.prompt for request in requests], batch_size)


def complete(network: Network, request: Request) -> Completion:
    ((_, completion),) = generate(network, [request])
    return completion
