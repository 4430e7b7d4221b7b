"""Random forests: their layout, their attention, and how they are cut into micro-batches."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ltune.model.batches import Budget, assign_to_ranks, split
from ltune.model.hardware import HOST, hardware_of
from ltune.model.kernels.attention import VARLEN, Layout, attend
from ltune.model.kernels.forest import build_forest
from ltune.types import Sequence, count_tokens
from tests.support.rehearsal import kernels


def rows_of(pieces, most=8):
    """Rows made of a few repeated pieces, so that prefixes are shared at many depths."""
    row = st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map(
        lambda parts: np.concatenate(parts, dtype=np.int32)
    )
    return st.lists(row, min_size=1, max_size=most)


rows = rows_of([[1], [2], [1, 2, 1], [300, 1, 1, 1]])


@given(rows, st.integers(1, 4))
def test_each_sequence_sees_exactly_itself(sequences, min_shared):
    forest = build_forest(sequences, True, min_shared)
    for ids, slots in zip(sequences, forest.slots, strict=True):
        assert forest.ids[slots].tolist() == ids.tolist()
        assert forest.positions[slots].tolist() == list(range(len(ids)))
        last = next(segment for segment in forest.segments if segment.start <= slots[-1] < segment.stop)
        assert forest.visible(last)[: len(ids)].tolist() == slots.tolist()
    if min_shared == 1:
        assert len(forest.ids) == len({tuple(ids[: n + 1]) for ids in sequences for n in range(len(ids))})


@settings(max_examples=150)
@given(
    rows,
    st.sampled_from([(None, None), (3, None), (None, 3)]),
    st.sampled_from([None, None, 2.0]),
    st.booleans(),
    st.sampled_from(["blocks", "sdpa", "eager", *VARLEN]),
)
def test_attention_equals_that_of_each_sequence_alone(sequences, reach, softcap, has_sinks, kernel):
    with torch.library._scoped_library("aten", "IMPL") as operators:
        kernels.install(operators)
        assert_attends_as_alone(build_forest(sequences, True, min_shared=1), *reach, softcap, has_sinks, kernel)


def assert_attends_as_alone(forest, window, chunk, softcap, has_sinks, kernel):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, len(forest.ids), 8, requires_grad=True) for heads in (4, 2, 2))
    sinks = torch.randn(4, requires_grad=True) if has_sinks else torch.full([4], -torch.inf)
    layout = Layout(forest, q.device, kernel, window, chunk)
    output, _ = attend(None, q, k, v, layout, scaling=0.5, softcap=softcap, s_aux=sinks if has_sinks else None)
    ours, theirs, inputs = [], [], (q, k, v, sinks)[: 3 + has_sinks]
    for slots in forest.slots:
        scores = 0.5 * q[0][:, slots] @ k[0][:, slots].repeat_interleave(2, 0).mT
        at = torch.arange(len(slots))
        back, chunks = at[:, None] - at, at // (chunk or 999)
        scores = (softcap * torch.tanh(scores / softcap) if softcap else scores).masked_fill(
            (back < 0) | (back >= (window or 999)) | (chunks[:, None] != chunks), -torch.inf
        )
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(slots), 1)], 2).softmax(2)[..., :-1]
        theirs.append((weights @ v[0][:, slots].repeat_interleave(2, 0)).transpose(0, 1))
        ours.append(output[0, slots])
    ours, theirs = torch.cat(ours), torch.cat(theirs)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(ours)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, inputs, upstream) for result in (ours, theirs)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("dtype", "bias"), [(torch.float32, 0), (torch.bfloat16, 0), (torch.bfloat16, 12)])
@pytest.mark.parametrize("key_heads", [2, 4])
def test_onednns_attention_is_as_exact_as_torchs(dtype, bias, key_heads):
    """The bias lifts scores to about 500, where bfloat16 has steps of 2."""
    if not hardware_of(HOST).has_onednn(dtype):
        pytest.skip(f"needs oneDNN in {dtype}")
    torch.manual_seed(0)
    forest = build_forest([np.array([7] * 150 + [n] * n, np.int32) for n in (1, 40, 128, 257)], True)
    q, k, v = (torch.randn(1, len(forest.ids), n, 12).transpose(1, 2) for n in (4, key_heads, key_heads))
    inputs, upstream = (
        [x.to(dtype) for x in (q + bias, k / (1 + bias) + bias, v)],
        torch.randn(1, len(forest.ids), 4, 12),
    )

    def results(kernel, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        output = attend(None, *leaves, Layout(forest, HOST, kernel))[0]
        return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(dtype))

    compared = results("onednn_blocks", dtype), results("blocks", dtype), results("eager", torch.float32)
    for ours, torchs, exact in zip(*compared, strict=True):
        assert (ours - exact).norm() < max(1.5 * (torchs - exact).norm(), 1e-5 * exact.norm())


def examples_of(sequences):
    return [(Sequence(ids, ids > 0, line=line),) for line, ids in enumerate(sequences)]


@given(
    rows_of([[1] * 9, [2] * 5, [3]], 20),
    st.integers(1, 90),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([(True, True), (True, False), (False, False)]),
)
def test_micro_batches_hold_everything_once_within_the_budget(sequences, tokens, size, speed_ups):
    flatten, share = speed_ups
    batches = split(examples_of(sequences), Budget(tokens, tokens, size), flatten, share)
    assert sorted(sequence.line for batch in batches for sequence in batch) == list(range(len(sequences)))
    for batch in batches:
        ids = [sequence.ids for sequence in batch]
        computed = len(build_forest(ids, share).ids) if flatten else len(ids) * max(map(len, ids))
        assert len(batch) <= (size or 99)
        assert len(batch) == 1 or computed <= tokens


def test_a_long_shared_prefix_is_not_computed_again_for_the_sake_of_small_micro_batches():
    sequences = [np.array([7] * 600 + [n] * 25, np.int32) for n in range(10, 42)]
    assert len(split(examples_of(sequences), Budget(8192, 768), True, True)) == 1


@given(rows, st.integers(1, 4))
def test_ranks_get_near_equal_tokens(sequences, ranks):
    loads = [sum(map(count_tokens, share)) for share in assign_to_ranks(tuple(examples_of(sequences)), ranks)]
    assert sum(loads) == sum(map(len, sequences))
    assert max(loads) - min(loads) <= max(map(len, sequences))


def test_large_blocks_are_right_when_key_heads_do_not_divide_among_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    forest = build_forest([np.array([7] * 400 + [n] * 200, np.int32) for n in (1, 2)], True)
    inputs = [torch.randn(1, heads, len(forest.ids), 8, requires_grad=True) for heads in (6, 3, 3)]
    outputs = [attend(None, *inputs, Layout(forest, inputs[0].device, kernel))[0] for kernel in ("blocks", "eager")]
    gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in outputs)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
