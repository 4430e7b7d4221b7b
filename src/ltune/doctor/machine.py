"""Versions and devices."""

import os
import platform
import shutil
from importlib.metadata import version

import psutil
import torch

from ltune.version import __version__

_PACKAGES = ("torch", "transformers", "peft", "bitsandbytes", "lightning", "accelerate", "datasets", "huggingface_hub")


def versions() -> dict[str, str]:
    found = {"ltune": __version__, "python": platform.python_version(), "system": platform.platform(terse=True)}
    toolkits = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    return found | {name: version(name) for name in _PACKAGES} | {k: v for k, v in toolkits.items() if v}


def devices() -> list[str]:
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    found = [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, capability {gpu.major}.{gpu.minor}" for gpu in gpus]
    if torch.backends.mps.is_available():
        found.append("Apple MPS")
    memory = psutil.virtual_memory().total / 2**30
    return [*found, f"CPU, {os.cpu_count()} cores with {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GiB"]


def unused_gpu() -> str | None:
    """Why training would run on the CPU, on a machine that has NVIDIA's driver."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or "CUDA_VISIBLE_DEVICES" in os.environ:
        return None
    if not torch.version.cuda:
        return "NVIDIA's driver is installed, but this torch is built for CPUs only. Install a CUDA build."
    return f"NVIDIA's driver is installed, but torch finds no GPU. Check that the driver has CUDA {torch.version.cuda}."
