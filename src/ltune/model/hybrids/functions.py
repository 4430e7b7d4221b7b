"""transformers' convolutions and scans, made to respect a flat row's borders.

Each hybrid's modeling file has its own copy of the same few functions, and offers no way to replace them. So they are
wrapped in that module, and outside a flat pass the wrapper calls the original. A family that has other functions
leaks between rows, which the start-up check finds.
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.activations import ACT2FN

from ltune.model.hybrids import delta_rule, fla
from ltune.model.hybrids.convolution import convolve
from ltune.model.hybrids.row import Row, current_row
from ltune.model.kernels.attention import Declined

Function = Callable[..., Any]
GATED_DELTA, STATELESS_SCAN = "torch_chunk_gated_delta_rule", "mamba_selective_scan"
"""The second is that of the first Mamba. It takes no state to start from."""


# Only the start-up check runs transformers' slow versions of these two, so its advice on speeding them up misleads.
logging.getLogger("transformers.integrations.hub_kernels").addFilter(
    lambda record: not record.getMessage().startswith(("`causal_conv1d_fn` is", "`chunk_gated_delta_rule` is"))
)


def _convolution(
    row: Row,
    _: Function,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **__: Any,
) -> Tensor:
    """[1, channels, tokens] -> the same."""
    y = convolve(row, x.squeeze(0).T, weight, dilation)
    y = y if bias is None else y + bias.to(y.dtype)
    return (ACT2FN[activation](y) if activation else y).T[None]


def _gated_delta(
    row: Row, _: Function, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    if not options.get("use_qk_l2norm_in_kernel"):
        raise Declined("its linear attention does not normalize queries and keys")
    if (groups := v.shape[2] // k.shape[2]) > 1:
        q, k = q.repeat_interleave(groups, 2), k.repeat_interleave(groups, 2)
    rule = fla.gated_delta_rule if row.uses_fla else delta_rule.gated_delta_rule
    return rule(row, *(tensor.squeeze(0) for tensor in (q, k, v, g, beta)))[None], None


def _chunk_size(usual: int, x: Tensor) -> int:
    """These scans pad a row to whole chunks."""
    return min(usual, max(1 << (x.shape[1] - 1).bit_length(), 16))


def _kimi_delta(row: Row, own: Function, *qkv: Tensor, g: Tensor, beta: Tensor, **options: Any) -> tuple[Tensor, None]:
    def rule(state: Tensor | None, *inputs: Tensor) -> Any:
        carried = {"initial_state": state, "output_final_state": True, "chunk_size": _chunk_size(64, inputs[0])}
        return own(*inputs, **options | carried)

    return row.scan(rule, *(tensor.squeeze(0) for tensor in (*qkv, g, beta)))[None], None


def _mamba2(
    row: Row, own: Function, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, chunk_size: int, **options: Any
) -> Tensor:
    def rule(state: Tensor | None, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> Any:
        carried = {"initial_states": state, "return_final_states": True}
        return own(x, dt, a, b, c, chunk_size=_chunk_size(chunk_size, x), **options | carried)

    return row.scan(rule, *(tensor.squeeze(0) for tensor in (x, dt, b, c)))[None]


def _mamba(
    row: Row, own: Function, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, *, z: Tensor, **options: Any
) -> Tensor:
    """Its tensors have their tokens last."""

    def rule(state: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        assert state is None
        x, dt, b, c, z = (tensor.mT for tensor in inputs)
        output, end = own(x, dt, a, b, c, z=z, **options | {"return_last_state": True})
        return output.mT, end

    return row.scan(rule, *(tensor.squeeze(0).T for tensor in (x, dt, b, c, z))).T[None]


def _unfused(*_: Any, **__: Any) -> None:
    """mamba-ssm can run a whole layer in one call, which knows no borders. Given None, the layer takes its steps."""


_FLAT: dict[str, Function] = {
    "causal_conv1d_fn": _convolution,
    GATED_DELTA: _gated_delta,
    "chunk_kimi_delta_attention": _kimi_delta,
    "mamba2_chunk_scan": _mamba2,
    STATELESS_SCAN: _mamba,
    "mamba2_split_conv1d_scan_combined": _unfused,
    "mamba_inner_fn": _unfused,
}


def _dispatch(flat: Function, own: Function, /, *args: Any, **kwargs: Any) -> Any:
    row = current_row.get()
    return flat(row, own, *args, **kwargs) if row else own(*args, **kwargs)


def wrap_recurrences(decoder: nn.Module) -> frozenset[str]:
    """Returns the names of the functions that this model has. All such models have a convolution."""
    owners = (module for module in decoder.modules() if any(isinstance(c, nn.Conv1d) for c in module.children()))
    found = set()
    for namespace in [vars(sys.modules[name]) for name in {type(owner).__module__ for owner in owners}]:
        for name in _FLAT.keys() & namespace.keys():
            found.add(name)
            if getattr(namespace[name], "func", None) is not _dispatch:
                namespace[name] = partial(_dispatch, _FLAT[name], namespace[name])
    return frozenset(found)
