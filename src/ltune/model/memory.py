"""How much memory is free, and how much this process has held."""

import resource
import sys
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
    free = psutil.virtual_memory().available
    for names in _CGROUPS:
        try:
            limit, usage, statistics = ((cgroup / name).read_text() for name in names)
            reclaimable = dict(line.split() for line in statistics.splitlines()).get("inactive_file", "0")
            free = min(free, int(limit) - int(usage) + int(reclaimable))
        except (OSError, ValueError):  # the other version of cgroups, or no limit
            continue
    return free


def peak_memory(device: torch.device) -> int:
    """The most that this process has held: allocated on a GPU, resident on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
