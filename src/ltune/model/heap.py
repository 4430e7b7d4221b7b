"""Keeping the tensors of loading and merging out of glibc's heap."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_SETTLED = 2**25
"""Where glibc's own threshold ends up in a process that frees large blocks."""


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Quantizing frees a full-size weight after each small one that stays.

    In the heap, those holes would stay resident.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 2**18)
    try:
        yield
    finally:  # for training, fresh pages on every allocation would be a third slower
        mallopt(_MMAP_THRESHOLD, _SETTLED)
        mallopt(_TRIM_THRESHOLD, 2 * _SETTLED)
