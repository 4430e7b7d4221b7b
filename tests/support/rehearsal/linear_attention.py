"""A stand-in for flash-linear-attention 0.6: what its gated delta kernel demands and returns, a token at a time."""

import sys
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch


def token_by_token(q, k, v, g, beta, state):
    """One sequence, [tokens, heads, ...] each. The state is [heads, key size, value size]."""
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    outputs = []
    for query, key, value, decay, rate in zip(q[:, :, None], k[:, :, None], v[:, :, None], g.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        state = state + rate[:, None, None] * key.mT * (value - key @ state)
        outputs.append((query @ state)[:, 0] * q.shape[-1] ** -0.5)
    return torch.stack(outputs), state


def _kernel(
    q, k, v, g, beta, *, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, cu_seqlens_cpu
):
    assert use_qk_l2norm_in_kernel
    assert (len(q), q.shape[2], beta.shape) == (1, k.shape[2], v.shape[:3])
    assert cu_seqlens.dtype == torch.int64
    assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
    assert (cu_seqlens[0], cu_seqlens[-1]) == (0, q.shape[1])
    if initial_state is None:
        initial_state = torch.zeros(len(cu_seqlens) - 1, *k.shape[2:], v.shape[-1])
    with torch.autocast("cpu", enabled=False):
        results = [
            token_by_token(*(x[0, start:stop].float() for x in (q, k, v, g, beta)), state)
            for (start, stop), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True)
        ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs)[None].to(q.dtype), torch.stack(states) if output_final_state else None


@contextmanager
def installed():
    """It yields the kernel, as a mock."""
    kernel = Mock(wraps=_kernel)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("fla", "fla.ops.gated_delta_rule"):
            module = SimpleNamespace(__spec__=ModuleSpec(name, None), chunk_gated_delta_rule=kernel)
            patch.setitem(sys.modules, name, module)
        yield kernel
