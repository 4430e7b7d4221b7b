"""A mixture's experts: stacks of matrices, kept in 4 bits and dequantized for one call at a time.

The backward pass would keep each dequantized stack, and PEFT's sum of it and its adapter, so that a pass ended with the
whole model at full size. The call is made again there instead.

bitsandbytes' `replace_parameter_4bit` stores the same bits, but as a parametrization. PEFT adds one of its own in
each call and, from 0.21, removes it only if it is alone, so the adapter would be added once more with every pass.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import bitsandbytes as bnb
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_MOST_AT_ONCE = 2**30
"""bitsandbytes' kernels count weights in 32 bits, and the largest stacks have more."""
_PACKED = "packed_stacks"
"""The attribute of a module in which its packed parameters are described."""


def is_stack(name: str, weight: Tensor) -> bool:
    return weight.ndim == 3 and "expert" in name and "lora_" not in name


def expert_stacks(model: nn.Module) -> dict[str, nn.Parameter]:
    """[experts, rows, columns] each, or [bytes, 1, 1] once packed."""
    return {name: weight for name, weight in model.named_parameters() if is_stack(name, weight)}


def _scales_of(state: Any, start: int, count: int) -> Any:
    """For these of its values. Under double quantization, the scales have scales of their own."""
    first, blocks = start // state.blocksize, -(-count // state.blocksize)
    return bnb.functional.QuantState(
        state.absmax[first : first + blocks],
        **{name: getattr(state, name) for name in ("code", "blocksize", "quant_type", "dtype", "offset")},
        state2=_scales_of(state.state2, first, blocks) if state.nested else None,
    )


class Packing(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    parts: list[tuple[int, bnb.functional.QuantState]]
    """The bytes and the scales of each run of experts."""

    def unpack(self, packed: Tensor) -> Tensor:
        dense = []
        for data, (_, state) in zip(packed.data.view(-1, 1).split([n for n, _ in self.parts]), self.parts, strict=True):
            state.to(data.device)
            dense.append(bnb.functional.dequantize_4bit(data, state))
        return (dense[0] if len(dense) == 1 else torch.cat(dense)).view(self.shape)

    def runs(self, most_weights: int) -> list[tuple[int, int]]:
        """The first expert of each and the one after its last. A run lies in one part, and starts a block of scales."""
        size, state = self.shape[1:].numel(), self.parts[0][1]
        block = state.blocksize * (state.state2.blocksize if state.nested else 1)
        least = block // math.gcd(block, size)
        step, per_part = max(most_weights // size // least, 1) * least, state.shape.numel() // size
        starts = [expert for expert in range(self.shape[0]) if not expert % per_part % step]
        return list(pairwise([*starts, self.shape[0]]))

    def unpack_run(self, packed: Tensor, first: int, stop: int) -> Tensor:
        size = self.shape[1:].numel()
        part, skipped = divmod(first * size, self.parts[0][1].shape.numel())
        whole, count = self.parts[part][1], (stop - first) * size
        whole.to(packed.device)
        state = _scales_of(whole, skipped, count)
        state.shape = torch.Size([(stop - first) * self.shape[1], self.shape[2]])
        start = sum(length for length, _ in self.parts[:part]) + skipped // 2
        data = packed.data.view(-1, 1)[start : start + (count + 1) // 2]
        return bnb.functional.dequantize_4bit(data, state).view(-1, *self.shape[1:])

    def placeholder(self, packed: Tensor) -> Tensor:
        """Its shape, dtype and device, in no memory."""
        return packed.new_zeros((), dtype=self.dtype).expand(self.shape)


def packings(owner: nn.Module) -> dict[str, Packing]:
    """By the names of its packed parameters."""
    return vars(owner).get(_PACKED, {})


def pack(owner: nn.Module, name: str, stack: Tensor, kind: str, double_quant: bool) -> nn.Parameter:
    """What the owner's parameter `name` is to hold in place of `stack`."""
    parts = [
        bnb.functional.quantize_4bit(run.flatten(0, 1).contiguous(), compress_statistics=double_quant, quant_type=kind)
        for run in stack.split(max(_MOST_AT_ONCE // stack[0].numel(), 1))
    ]
    packing = Packing(stack.shape, stack.dtype, [(data.numel(), state) for data, state in parts])
    vars(owner).setdefault(_PACKED, {})[name] = packing
    return nn.Parameter(torch.cat([data for data, _ in parts]).view(-1, 1, 1), requires_grad=False)


@contextmanager
def _swapped(owner: nn.Module, view: Callable[[Packing, Tensor], Tensor]) -> Iterator[None]:
    packed = {name: getattr(owner, name) for name in packings(owner)}
    try:
        for name, packing in packings(owner).items():
            setattr(owner, name, nn.Parameter(view(packing, packed[name]), requires_grad=False))
        yield
    finally:
        for name, parameter in packed.items():
            setattr(owner, name, parameter)


@contextmanager
def with_unpacked_shapes(model: nn.Module) -> Iterator[None]:
    """For PEFT, which sizes an adapter by the parameter that it adapts."""
    with ExitStack() as stack:
        for module in model.modules():
            if _PACKED in vars(module):
                stack.enter_context(_swapped(module, Packing.placeholder))
        yield


def _call(outer: nn.Module, owner: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    def call(*args: Any) -> Any:
        with _swapped(owner, Packing.unpack):
            return type(outer).forward(outer, *args, **kwargs)

    return checkpoint(call, *args, use_reentrant=False) if torch.is_grad_enabled() else call(*args)


def unpack_in_each_call(model: nn.Module) -> None:
    """Call this once the adapter is in place. PEFT wraps a module once for each of its adapted parameters."""
    for name in {name.rpartition(".")[0] for name in expert_stacks(model)}:
        outer, owner = model.get_submodule(name.partition(".base_layer")[0]), model.get_submodule(name)
        if outer is not owner or _PACKED in vars(owner):
            outer.forward = partial(_call, outer, owner)


def unpack_permanently(model: nn.Module) -> None:
    """Onto the CPU, a stack at a time."""
    for module in model.modules():
        for name, packing in vars(module).pop(_PACKED, {}).items():
            setattr(module, name, nn.Parameter(packing.unpack(getattr(module, name)).cpu(), requires_grad=False))
