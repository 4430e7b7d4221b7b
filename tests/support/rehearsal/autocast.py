"""CUDA's autocast on CPU tensors. It runs `exp`, `pow`, `sum`, `softmax` and norms in float32, unlike the CPU's."""

import re
import sys
from functools import cache, partial
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map

_KEY = "AutocastCPU"
_OUTSIDE = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_LISTS = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")


@cache
def _policies():
    """Each operator's list, from the header that torch builds CUDA's autocast from."""
    homes = Path(torch.__file__).parent, Path(sys.base_prefix)  # of a wheel's headers, and of conda's
    header = next(path for home in homes if (path := home / "include/ATen/autocast_mode.h").exists()).read_text()
    bodies = {name: header.partition(f"#define AT_FORALL_{name}(_)")[2].partition("\n\n")[0] for name in _LISTS}
    return {
        f"{operator}.{overload}".rstrip("."): name
        for name, body in bodies.items()
        for operator, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", body)
    }


def _is_cast(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64


def _run(operator, policy, *arguments, **options):
    is_wide = any(_is_cast(value) and value.dtype == torch.float32 for value in tree_leaves((arguments, options)))
    is_half = policy == "LOWER_PRECISION_FP" or (policy == "PROMOTE" and not is_wide)
    dtype = torch.get_autocast_dtype("cpu") if is_half else torch.float32
    with torch._C._ExcludeDispatchKeyGuard(_OUTSIDE):
        arguments, options = tree_map(lambda value: value.to(dtype) if _is_cast(value) else value, (arguments, options))
        return operator(*arguments, **options)


def follow_cuda(operators):
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY)
    on_cpu = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    for name in _policies().keys() - on_cpu:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        operators.impl(name, partial(_run, operator, _policies()[name]), _KEY)
    for name in on_cpu - _policies().keys():
        operators.impl(name, torch.library.fallthrough_kernel, _KEY, allow_override=True)
