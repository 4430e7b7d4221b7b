"""The host's memory: what is free, what this process has held, and keeping large tensors out of glibc's heap."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def free(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that this process could still allocate, within its container's limit."""
    room = psutil.virtual_memory().available
    for names in _CGROUPS:
        try:
            limit, usage, statistics = ((cgroup / name).read_text() for name in names)
            reclaimable = dict(line.split() for line in statistics.splitlines()).get("inactive_file", "0")
            room = min(room, int(limit) - int(usage) + int(reclaimable))
        except (OSError, ValueError):  # the other version of cgroups, or no limit
            continue
    return room


def peak() -> int:
    """The most bytes that have been resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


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
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallopt(_MMAP_THRESHOLD, 2**18)
    libc.mallopt(_TRIM_THRESHOLD, 2 * _SETTLED)
    try:
        yield
    finally:  # passes reuse the heap. Fresh pages for each tensor cost a third more time, and for each pass a tenth
        libc.mallopt(_MMAP_THRESHOLD, _SETTLED)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
