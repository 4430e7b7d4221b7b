"""Quantizing to 4 bits on a CPU: the very bytes of bitsandbytes' kernel, sooner.

That kernel finds each weight's code by a binary search, whose branches no processor predicts. Counting the bounds below
a weight has no branches, and a piece at a time stays in the cache.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import bitsandbytes as bnb
import numpy as np
import torch
from torch import Tensor

_PIECE = 2**15
"""Under the size from which each block of memory costs fresh pages while a model loads."""


def _quantize(
    library_kernel: Any, keys: Any, weight: Tensor, block: int, kind: str, storage: torch.dtype
) -> tuple[Tensor, Tensor]:
    if kind != "nf4" or weight.numel() % block or storage != torch.uint8:
        packed, scales = library_kernel.call_boxed(keys, weight, block, kind, storage)
        return packed, scales
    codes, all_packed, all_scales = bnb.functional.get_4bit_type(kind, "cpu"), [], []
    bounds = ((codes[:-1] + codes[1:]) / 2).numpy()
    for piece in weight.reshape(-1, block).split(_PIECE // block):
        piece = piece.float()
        all_scales.append(piece.abs().amax(1))
        scaled = (piece * (1.0 / all_scales[-1].clamp(min=1e-38))[:, None]).flatten().numpy()
        counts = reduce(np.add, ((scaled > bound).view(np.uint8) for bound in bounds))
        all_packed.append(torch.from_numpy(counts[::2] << 4 | counts[1::2]))
    return torch.cat(all_packed)[:, None], torch.cat(all_scales)


@contextmanager
def quantizing_by_counting() -> Iterator[None]:
    library_kernel = torch.library.get_kernel("bitsandbytes::quantize_4bit", "CPU")
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        library.impl("quantize_4bit", partial(_quantize, library_kernel), "CPU", with_keyset=True, allow_override=True)
        yield
