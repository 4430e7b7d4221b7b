"""The size of micro-batch at which this GPU is fastest on this model, from a few timed passes."""

import time

import numpy as np

from ltune.errors import is_out_of_memory
from ltune.model.network import Network
from ltune.model.planning.probes import probing
from ltune.types import Sequence

_SMALLEST = 2048
_PASSES = 2
"""Of each size. The first pays for new memory and for choosing kernels."""
_SHARE_OF_RUN = 0.01
_TIE = 1.02
"""A larger size must be this much faster to be worth its memory."""


def sizes_to_time(fitting: int, step_tokens: float, run_tokens: float) -> list[int]:
    """Powers of two, up to the first that holds a whole step. None unless the run is long enough to repay them all."""
    sizes = [size for size in (_SMALLEST << n for n in range(8)) if size <= fitting and size < 2 * step_tokens]
    return sizes if len(sizes) > 1 and _PASSES * sum(sizes) <= _SHARE_OF_RUN * run_tokens else []


def _seconds(network: Network, rows: list[Sequence]) -> float:
    started = time.perf_counter()
    network(rows)["next_token"].backward()
    network.hardware.synchronize()
    return time.perf_counter() - started


def fastest_size(network: Network, sizes: list[int], row_length: int) -> int:
    """On random rows of about this length. The network is left as it was."""
    random, best, best_rate = np.random.default_rng(0), sizes[0], 0.0
    with probing(network), network.patched():
        for size in sizes:
            shape = max(size // row_length, 1), row_length
            ids = random.integers(network.vocabulary.size, size=shape, dtype=np.int32)
            rows = [Sequence(row, np.arange(row_length) > 0) for row in ids]
            try:
                rate = ids.size / min(_seconds(network, rows) for _ in range(_PASSES))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                break
            if rate > _TIE * best_rate:
                best, best_rate = size, rate
    network.hardware.release_cache()
    return best
