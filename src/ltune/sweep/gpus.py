"""The GPUs that a sweep may use, each as the variable that shows a process that one alone."""

import logging
import os
from contextlib import closing

from ltune.supervisor import Child

log = logging.getLogger(__name__)

FREE_FRACTION = 0.75
"""A desktop, and the sweep's own processes, take some memory of a GPU that nothing trains on."""


def _free_fractions() -> list[float]:
    import torch

    def fraction(index: int) -> float:
        try:
            free, total = torch.cuda.mem_get_info(index)
        except RuntimeError:  # it is full, or another process has it for itself
            return 0
        return free / total

    return [fraction(index) for index in range(torch.cuda.device_count())]


def free_fractions() -> list[float]:
    """Of each visible GPU's memory. A process keeps memory on every GPU that it has asked, so another one asks."""
    with closing(Child()) as child:
        return child.call(_free_fractions)


def visibility_variable() -> str:
    return "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in os.environ else "CUDA_VISIBLE_DEVICES"


def visible_gpus() -> dict[str, float]:
    """The free fraction of each, by its name in that variable."""
    fractions, variable = free_fractions(), visibility_variable()
    names = os.environ[variable].split(",") if variable in os.environ else map(str, range(len(fractions)))
    return {name.strip(): fraction for name, fraction in zip(names, fractions, strict=False)}


def free_gpus() -> list[dict[str, str]]:
    visible = visible_gpus()
    free = [name for name, fraction in visible.items() if fraction >= FREE_FRACTION]
    if not free:
        free = [max(visible, key=visible.__getitem__)]
        log.warning(f"No GPU is free. Trials take turns on GPU {free[0]}, of which {visible[free[0]]:.0%} is.")
    log.info(f"GPUs        {', '.join(free)}, with one trial at a time on each")
    return [{visibility_variable(): name} for name in free]
