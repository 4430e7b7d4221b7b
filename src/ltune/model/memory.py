"""How much memory is free, how much this process has held, and keeping large tensors out of glibc's heap."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

_CGROUPS = (
    ("memory.max", "memory.current", "memory.stat"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat"),
)


def free_memory(device: torch.device, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Bytes that this process could still allocate, within its container's limit."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    free = psutil.virtual_memory().available
    for names in _CGROUPS:
        try:
            limit, usage, statistics = ((cgroup / name).read_text() for name in names)
            reclaimable = dict(line.split() for line in statistics.splitlines()).get("inactive_file", "0")
            free = min(free, int(limit) - int(usage) + int(reclaimable))
        except (OSError, ValueError):  # the other version of cgroups, or no limit
            continue
    return free


def release_cache(device: torch.device) -> None:
    """cuBLAS and the driver cannot use the memory that torch has freed but holds on to."""
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_memory(device: torch.device) -> int:
    """The most that this process has held: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but its allocator keeps what it has had
        return torch.mps.driver_allocated_memory()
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
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, 2**18)
    try:
        yield
    finally:  # for training, fresh pages on every allocation would be a third slower
        mallopt(_MMAP_THRESHOLD, _SETTLED)
        mallopt(_TRIM_THRESHOLD, 2 * _SETTLED)
