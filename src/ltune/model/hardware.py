"""What a device can do. Other code is handed a `Hardware`, and never asks which kind of device that is."""

import importlib.util
import os
import re
from functools import cache
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability
from transformers.integrations import sdpa_attention

from ltune.compat import cpu_has_bfloat16, cpu_name
from ltune.model import host_memory
from ltune.model.kernels import lse_attention as kernels

_USE_GQA = sdpa_attention.use_gqa_in_sdpa
_WITHOUT_BFLOAT16 = re.compile(r"SSE41|AVX|AVX2.*|AVX512_CORE(_VNNI)?", re.IGNORECASE)


class Hardware:
    """A device that has torch's portable operators, and works in the host's memory."""

    has_own_memory = False
    dtype = torch.float32
    """What it runs fast. On most CPUs, half precision is emulated and many times slower."""
    micro_batch_tokens = 2048
    """A larger micro-batch would take more memory and gain little speed."""
    engine_tokens = 768
    """In one pass of the engine. More would gain little speed, and hold up the answers that are under way."""
    cheap_tokens = 6
    """A pass of so few takes as long as one of a single token, since it waits for the weights to be read."""
    chunk_logits = 2**20
    """How many logits exist at once: what a CPU's cache holds, or enough to keep a GPU busy."""
    expert_weights = 2**22
    """How many weights of a mixture's experts are dequantized at once, for the same reasons."""
    memory_slack = 1.0
    """The bytes that it takes to hold one byte of activations."""
    has_block_attention = False
    has_fused_norm = True
    has_fused_optimizers = True
    has_8_bit_optimizers = True
    gains_from_compiling = False

    def __init__(self, device: torch.device, name: str) -> None:
        self.device, self.name = device, name

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        return cls(device, device.type)

    @property
    def identity(self) -> str:
        """Devices that agree in it round alike."""
        return self.name if self.has_own_memory else get_cpu_capability()

    def has_flash_attention(self, dtype: torch.dtype) -> bool:
        """The kind that takes sequences of many lengths in one call."""
        return False

    def has_onednn(self, dtype: torch.dtype) -> bool:
        return False

    def gains_from_onednn(self, dtype: torch.dtype) -> bool:
        return False

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> kernels.Attended:
        """Without gradients, and with as many key heads as query heads."""
        return kernels.explicit_attention(q, k, v, mask, scale)

    def greatest(self, values: Tensor, count: int) -> Tensor:
        """So many of each row, the greatest first."""
        return values.topk(count).values

    def bernoulli(self, count: int, probability: float, seed: int, dtype: torch.dtype) -> Tensor:
        """[count] of 1 with that probability, and else 0. A seed always gives the same."""
        generator = torch.Generator(self.device).manual_seed(seed)
        return torch.empty(count, dtype=dtype, device=self.device).bernoulli_(probability, generator=generator)

    def upload(self, tensor: Tensor) -> Tensor:
        """From the host, without waiting for the device's earlier work."""
        return tensor.to(self.device)

    def synchronize(self) -> None:
        """Wait for the device's work."""

    def free_memory(self) -> int:
        """Bytes that this process could still allocate."""
        return host_memory.free()

    def peak_memory(self) -> int:
        """The most that this process has held."""
        return host_memory.peak()

    def runtime_memory(self) -> int:
        """What the libraries take for themselves."""
        return psutil.Process().memory_info().rss

    def release_cache(self) -> None:
        """Give back the memory that torch has freed but holds on to."""


class Cpu(Hardware):
    memory_slack = 1.9  # glibc cannot reuse many of the holes between aligned blocks
    has_block_attention = True
    has_fused_norm = False

    def __init__(self, device: torch.device, name: str) -> None:
        super().__init__(device, name)
        is_held_back = _WITHOUT_BFLOAT16.fullmatch(os.environ.get("ONEDNN_MAX_CPU_ISA", ""))
        if cpu_has_bfloat16() and torch.backends.mkldnn.is_available() and not is_held_back:
            self.dtype = torch.bfloat16

    def has_onednn(self, dtype: torch.dtype) -> bool:
        has_avx = get_cpu_capability().startswith("AVX")
        return has_avx and torch.backends.mkldnn.is_available() and dtype in (torch.float32, self.dtype)

    def gains_from_onednn(self, dtype: torch.dtype) -> bool:
        """torch's own choice, MKL, leaves AVX-512 unused on AMD's processors."""
        return self.has_onednn(dtype) and get_cpu_capability() == "AVX512" and "AMD" in cpu_name()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> kernels.Attended:
        kernel = kernels.cpu_attention if q.shape[-1] == v.shape[-1] else kernels.explicit_attention
        return kernel(q, k, v, mask, scale)

    def greatest(self, values: Tensor, count: int) -> Tensor:
        """numpy's sort is vectorized, and torch's is not."""
        return torch.from_numpy(np.sort(values.numpy())[:, -count:]).flip(1)

    def bernoulli(self, count: int, probability: float, seed: int, dtype: torch.dtype) -> Tensor:
        """Four values from each random word, which is several times as fast as torch. The probability has 16 bits."""
        draws = np.random.SFC64(seed).random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((draws <= np.uint16(round(probability * (2**16 - 1)))).view(np.uint8)).to(dtype)


def _correct_cuda_defaults() -> None:
    """Those that would cost a GPU accuracy or speed. They are set per process: backward has its own thread."""
    # cuDNN's attention, the first choice on an H100, builds a plan for each new length, and few lengths come twice.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # cuBLAS splits a long sum, such as an adapter's gradient over all tokens, and would round the parts.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    # Convolutions in float32 would keep 10 bits of their inputs.
    torch.backends.cudnn.allow_tf32 = False

    def use_gqa(mask: Tensor | None, key: Tensor, *others: Any) -> bool:
        """Where FlashAttention cannot take grouped heads, torch would fall back on keeping all scores."""
        return _USE_GQA(mask, key, *others) and hardware_of(key.device).has_flash_attention(key.dtype)

    sdpa_attention.use_gqa_in_sdpa = use_gqa


class Cuda(Hardware):
    """NVIDIA's GPUs, and AMD's under ROCm, which numbers all of them above Ampere."""

    has_own_memory = True
    micro_batch_tokens = 8192
    engine_tokens = 2048
    cheap_tokens = 16
    chunk_logits = 2**26
    expert_weights = 2**29

    def __init__(self, device: torch.device, name: str, is_ampere_or_later: bool) -> None:
        super().__init__(device, name)
        self.dtype = torch.bfloat16 if is_ampere_or_later else torch.float16
        self._is_ampere_or_later = is_ampere_or_later
        # Triton supports no earlier GPU.
        self.gains_from_compiling = is_ampere_or_later and importlib.util.find_spec("triton") is not None

    @classmethod
    def of(cls, device: torch.device) -> "Cuda":
        _correct_cuda_defaults()
        gpu = torch.cuda.get_device_properties(device)
        return cls(device, gpu.name, gpu.major >= 8)

    def has_flash_attention(self, dtype: torch.dtype) -> bool:
        return self._is_ampere_or_later and dtype != torch.float32

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> kernels.Attended:
        is_aligned = not (q.shape[-1] % kernels.ALIGNMENT or v.shape[-1] % kernels.ALIGNMENT)
        return (kernels.cuda_attention if is_aligned else kernels.explicit_attention)(q, k, v, mask, scale)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def free_memory(self) -> int:
        cached = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return torch.cuda.mem_get_info(self.device)[0] + cached

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self.device)

    def runtime_memory(self) -> int:
        return 2**29

    def release_cache(self) -> None:
        """cuBLAS and the driver cannot use it otherwise."""
        torch.cuda.empty_cache()


class Mps(Hardware):
    has_fused_optimizers = False
    has_8_bit_optimizers = False

    def synchronize(self) -> None:
        torch.mps.synchronize()

    def free_memory(self) -> int:
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()

    def peak_memory(self) -> int:
        """It keeps no peak, but its allocator keeps what it has had."""
        return torch.mps.driver_allocated_memory()


KINDS: dict[str, type[Hardware]] = {"cpu": Cpu, "cuda": Cuda, "mps": Mps}
HOST = torch.device("cpu")
SOME_GPU = Cuda(torch.device("cuda"), "a GPU", is_ampere_or_later=True)
"""For estimates on a machine that has none."""


@cache
def hardware_of(device: torch.device) -> Hardware:
    return KINDS.get(device.type, Hardware).of(device)


def default_device() -> torch.device:
    """MPS is for those who ask for it."""
    return torch.device("cuda") if torch.cuda.is_available() else HOST
