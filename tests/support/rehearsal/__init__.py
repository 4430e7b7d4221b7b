"""A CPU that ltune and its libraries take for a GPU. Only the driver's answers and the kernels are stand-ins.

So dtype, loss scaling, budgets, attention route and offloading are that GPU's, chosen by the code that would choose
them there. Tensors stay on the CPU: one that is on the wrong device is for `tests.support.trace` to find.
"""

import contextvars
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional
from transformers.integrations import hub_kernels, moe, sdpa_attention

from ltune.model import hardware, host_memory
from tests.support.rehearsal import autocast, kernels


class Gpu(NamedTuple):
    major: int
    minor: int
    gib: float
    memory_clock_rate: int
    memory_bus_width: int


GPUS = {
    "T4": Gpu(7, 5, 15, 5_001_000, 256),
    "A100": Gpu(8, 0, 40, 1_215_000, 5120),
    "H100": Gpu(9, 0, 80, 2_619_000, 5120),
}


def _answer_as_the_driver(patch, name, gpu):
    total = int(gpu.gib * 2**30)
    properties = SimpleNamespace(name=f"{name} (rehearsed)", total_memory=total, **gpu._asdict())
    answers = {
        "get_device_properties": properties,
        "get_device_capability": (gpu.major, gpu.minor),
        "mem_get_info": (total, total),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "get_rng_state": None,
        "set_rng_state": None,
        "synchronize": None,
    }
    for function, answer in answers.items():
        patch.setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    patch.setattr(torch.cuda, "max_memory_allocated", lambda _=None: host_memory.peak())
    patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)


def _attention_route(gpu, q, k, v, mask):
    """The backend that `scaled_dot_product_attention` takes on CUDA."""
    suits_flash = gpu.major >= 8 and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1] <= 256
    if suits_flash and gpu.major == 9 and torch.backends.cuda.cudnn_sdp_enabled():
        return "cudnn"
    if suits_flash and mask is None:
        return "flash"
    return "efficient" if q.shape[1] == k.shape[1] and not q.shape[-1] % 8 else "math"


def _take_cudas_defaults(patch, gpu, calls):
    def attention(query, key, value, attn_mask=None, *others, own=functional.scaled_dot_product_attention, **options):
        if torch.backends.cuda.mem_efficient_sdp_enabled():  # or else the caller insists on the math backend
            calls[_attention_route(gpu, query, key, value, attn_mask)] += 1
        return own(query, key, value, attn_mask, *others, **options)

    def backward(*arguments, own=torch.autograd.backward, **options):
        """On a GPU it runs on another thread, which has none of the caller's context variables."""
        return contextvars.Context().run(own, *arguments, **options)

    torch.backends.cuda.enable_cudnn_sdp(True)
    patch.setattr(functional, "scaled_dot_product_attention", attention)
    patch.setattr(torch.autograd, "backward", backward)
    patch.setattr(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    patch.setattr(sdpa_attention, "use_gqa_in_sdpa", sdpa_attention.use_gqa_in_sdpa)  # to undo ltune's change
    for module in (hub_kernels, moe):  # older versions do not ask
        patch.setattr(module, "get_device_type", lambda *_: "cuda", raising=False)
    if gpu.major < 8:
        patch.setattr(moe, "_can_use_grouped_mm", lambda *_: False)


@contextmanager
def rehearsing(name, gib=None):
    """It yields a count of the calls of each attention kernel. `gib` is the memory that is free."""
    gpu, calls = GPUS[name]._replace(gib=gib or GPUS[name].gib), Counter()
    with pytest.MonkeyPatch.context() as patch, torch.library._scoped_library("aten", "IMPL") as operators:
        _answer_as_the_driver(patch, name, gpu)
        _take_cudas_defaults(patch, gpu, calls)
        autocast.follow_cuda(operators)
        kernels.install(operators, partial(kernels.check_call, gpu, calls))
        for kind in ("cpu", "meta"):
            patch.setitem(hardware.KINDS, kind, hardware.Cuda)
        hardware.hardware_of.cache_clear()
        try:
            yield calls
        finally:
            hardware.hardware_of.cache_clear()
