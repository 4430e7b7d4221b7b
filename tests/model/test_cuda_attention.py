"""Long shared prefixes on CUDA: the arithmetic on FlashAttention's contract, and the real operators on shapes alone."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ltune import compat
from ltune.model.planning import selfcheck
from ltune.model.speed import cuda_attention
from ltune.model.speed.attention import VARLEN
from ltune.types import Sequence
from tests.model import test_fast_path
from tests.model.test_cuda_path import traced
from tests.model.test_fast_path import SPEED_UPS, assert_agree, build, flash_2_12, measured, reference
from tests.support.models import tiny


def runs(q, k, query_offsets, key_offsets, most_queries, most_keys, causal, scale):
    """Each run's queries, its keys, and its scores as [heads, queries, keys]."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(q), len(k))
    assert (most_queries, most_keys) == (query_offsets.diff().max(), key_offsets.diff().max())
    for n in range(len(query_offsets) - 1):
        rows, keys = slice(*query_offsets[n : n + 2]), slice(*key_offsets[n : n + 2])
        scores = torch.einsum("qhd,khd->hqk", q[rows], k[keys]) * scale
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(scores.shape[2] - scores.shape[1] + 1) & causal
        yield rows, keys, scores.masked_fill(hidden, -torch.inf)


def flash_forward(q, k, v, *arguments, scale):
    *lengths, _, causal, _ = arguments
    k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
    parts = list(runs(q, k, *lengths, causal, scale))
    output = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(2), v[keys]) for _, keys, scores in parts])
    return output, torch.cat([scores.logsumexp(2) for *_, scores in parts], 1), None, None, None


def flash_backward(grad, q, k, v, output, log_sum, *arguments, scale):
    """The paper's algorithm, which makes the weights from the log-sum-exp that it is given."""
    (*lengths, _, causal, _, _), key_heads = arguments, k.shape[1]
    k, v = (part.repeat_interleave(q.shape[1] // key_heads, 1) for part in (k, v))
    grad_q, grad_k, grad_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores in runs(q, k, *lengths, causal, scale):
        weights, mean = (scores - log_sum[:, rows, None]).exp(), (grad * output)[rows].sum(2).T[..., None]
        grad_scores = weights * (torch.einsum("qhd,khd->hqk", grad[rows], v[keys]) - mean) * scale
        grad_q[rows] = torch.einsum("hqk,khd->qhd", grad_scores, k[keys])
        grad_k[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[rows])
        grad_v[keys] = torch.einsum("hqk,qhd->khd", weights, grad[rows])
    return grad_q, *(part.unflatten(1, (key_heads, -1)).sum(2) for part in (grad_k, grad_v))


@pytest.fixture
def forward(monkeypatch):
    """The CPU counts as having FlashAttention."""
    monkeypatch.setattr(selfcheck, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(compat, "varlen_attn", flash_2_12)
    monkeypatch.setattr(compat, "VARLEN_OPTIONS", {"scale", "window_size", "enable_gqa"})
    monkeypatch.setattr(cuda_attention, "_backward", flash_backward)
    monkeypatch.setattr(cuda_attention, "_forward", spy := Mock(wraps=flash_forward))
    return spy


def two_crowds():
    """A nested prefix, a row that ends inside another, and one on its own between the two roots."""
    random = np.random.default_rng(2)
    a, b, c, d, e, f = (random.integers(9, 200, n, dtype=np.int32) for n in (29, 21, 9, 3, 1, 5))
    a[0], f[0], b[0] = 5, 6, 7
    rows = map(np.concatenate, ([a, c, d], [a, c, e], [a, c], [a, f], [f], [b, d], [b, e], [b, f]))
    return [Sequence(ids, np.arange(len(ids)) > 1) for ids in rows]


@pytest.mark.parametrize("architecture", ["llama", "granite", "mistral"])  # the last two have a scale and a window
def test_joined_calls_equal_the_plain_libraries(monkeypatch, forward, architecture):
    monkeypatch.setattr(test_fast_path, "sequences", two_crowds)
    built = build(architecture)
    assert built.speed_ups >= set(VARLEN)
    forward.reset_mock()
    assert_agree(measured(built), reference(built, architecture, nf4=True))
    assert forward.called == (architecture != "mistral")


def test_short_prefixes_take_one_call(forward):
    built = build()
    forward.reset_mock()
    measured(built)
    assert not forward.called


def test_the_check_leaves_off_only_the_joining_when_that_is_wrong(forward, caplog):
    def in_bits(*arguments, scale):
        output, log_sum, *rest = flash_forward(*arguments, scale=scale)
        return output, log_sum / np.log(2), *rest

    forward.side_effect = in_bits
    assert build().speed_ups & set(VARLEN) == {"varlen"}
    assert "without varlen_prefixes" in caplog.text


def behind_one_prompt():
    random = np.random.default_rng(0)
    prompt, *ends = (random.integers(5, 300, n, dtype=np.int32) for n in (560, *[24] * 32))
    return [Sequence(np.concatenate([prompt, end]), np.arange(584) >= 576) for end in ends]


def test_the_real_operators_take_the_calls_and_no_copies_are_kept(monkeypatch):
    copying, joining = (
        traced(monkeypatch, tiny(num_hidden_layers=6), SPEED_UPS | {"fused_layer", *kernels}, rows=behind_one_prompt())
        for kernels in (VARLEN[:1], VARLEN)
    )
    assert joining.calls["aten._flash_attention_backward.default"] == 2 * 6
    assert joining.blocking == []
    assert joining.peak < copying.peak / 2
