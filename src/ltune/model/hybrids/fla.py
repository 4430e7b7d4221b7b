"""The gated delta rule over a forest by flash-linear-attention's kernel, which takes borders and first states.

It is called once for all the roots, once for all their children, and so on.
"""

import importlib
import importlib.util
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.model.device import to_device
from ltune.model.hybrids.row import Row, generations
from ltune.model.kernels.forest import Segment

FLA = "fla"
"""The package, and its name as a speed-up."""


def has_fla() -> bool:
    return importlib.util.find_spec(FLA) is not None


class _Call(NamedTuple):
    offsets: Tensor
    host_offsets: Tensor
    """Without them, the kernel would wait for the device to read the others."""
    parents: Tensor | None
    """Among the segments of the call before."""


class _Calls(NamedTuple):
    calls: list[_Call]
    order: tuple[Tensor, Tensor] | None
    """From the row to the calls' tokens, and back. None if one call has them all."""

    @classmethod
    def of(cls, segments: list[Segment], device: torch.device) -> "_Calls":
        levels, calls, slots, before = np.array(generations(segments)), [], list[NDArray[np.int64]](), list[int]()
        for level in range(levels.max() + 1):
            members = np.flatnonzero(levels == level).tolist()
            runs = [np.arange(segments[n].start, segments[n].stop) for n in members]
            offsets = np.cumsum([0, *map(len, runs)])
            parents = np.searchsorted(before, [segments[n].parent or 0 for n in members])
            calls.append(
                _Call(to_device(offsets, device), torch.tensor(offsets), to_device(parents, device) if level else None)
            )
            slots, before = slots + runs, members
        order = np.concatenate(slots)
        return cls(calls, (to_device(order, device), to_device(np.argsort(order), device)) if len(calls) > 1 else None)


def gated_delta_rule(row: Row, *inputs: Tensor) -> Tensor:
    """As `delta_rule.gated_delta_rule`."""
    kernel = importlib.import_module(f"{FLA}.ops.gated_delta_rule").chunk_gated_delta_rule
    (calls, order), outputs, states = row.derived(_Calls.of), [], torch.empty(0)
    sizes = [int(call.host_offsets[-1]) for call in calls]
    pieces = [(tensor.index_select(0, order[0]) if order else tensor)[None].split(sizes, 1) for tensor in inputs]
    for call, *own in zip(calls, *pieces, strict=True):
        output, states = kernel(
            *own,
            initial_state=None if call.parents is None else states.index_select(0, call.parents),
            output_final_state=call is not calls[-1],
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=call.offsets,
            cu_seqlens_cpu=call.host_offsets,
        )
        outputs.append(output.squeeze(0))
    return torch.cat(outputs).index_select(0, order[1]) if order else outputs[0]
