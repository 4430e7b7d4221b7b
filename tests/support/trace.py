"""A stand-in for a GPU: the meta device has no values, so a pass that would wait for one raises."""

import traceback
import weakref
from collections import Counter

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

META = torch.device("meta")


def allow_meta(monkeypatch):
    """torch has no autocast for it. The fast path casts for itself.

    Nor has it CUDA's fused RMS norm, so a layer norm stands in: one call each way, which keeps the same tensors.
    """
    monkeypatch.setattr(functional, "rms_norm", lambda x, shape, weight, _: functional.layer_norm(x, shape, weight))
    monkeypatch.setattr(torch, "Generator", lambda _, own=torch.Generator: own())
    autocast, is_enabled = torch.autocast, torch.is_autocast_enabled
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: autocast("cpu", enabled=False))
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: is_enabled("cpu"))


class Trace(TorchDispatchMode):
    """Counts the operator calls that would launch a kernel, the bytes that they hold, and uploads that would block."""

    def __init__(self):
        super().__init__()
        self.calls, self.blocking, self.peak = Counter(), [], 0
        self._live = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        inputs, outputs = ([t for t in tree_leaves(g) if torch.is_tensor(t)] for g in ((args, kwargs), result))
        if operator.is_view or not any(tensor.is_meta for tensor in outputs):
            return result
        self.calls[str(operator)] += "unsafe_view" not in str(operator) and "empty" not in str(operator)
        if any(tensor.is_cpu and tensor.ndim for tensor in inputs):
            callers = [frame.name for frame in traceback.extract_stack()]
            self.blocking += [] if "to_device" in callers else [f"{operator} in {callers[-6:-1]}"]
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        self._live |= {s: s.nbytes() for s in (t.untyped_storage() for t in outputs) if id(s) not in known}
        self.peak = max(self.peak, sum(self._live.values()))
        return result
