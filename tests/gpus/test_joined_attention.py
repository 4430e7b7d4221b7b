"""Long shared prefixes on CUDA: the arithmetic on FlashAttention's contract, and the real operators on shapes alone."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from ltune.model.hardware import Cpu
from ltune.model.kernels import cuda_attention
from ltune.model.kernels.attention import VARLEN
from ltune.types import Sequence
from tests.gpus.test_traces import traced
from tests.model import test_fast_path
from tests.model.test_fast_path import SPEED_UPS, assert_agree, build, measured, reference
from tests.support.models import tiny
from tests.support.rehearsal import kernels


@pytest.fixture
def forward(monkeypatch):
    """FlashAttention takes float32 here, in which the arithmetic around it can be held to a fine tolerance."""
    monkeypatch.setattr(Cpu, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(cuda_attention, "_forward", spy := Mock(wraps=cuda_attention._forward))
    with torch.library._scoped_library("aten", "IMPL") as operators:
        kernels.install(operators)
        yield spy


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
        output, log_sum, *rest = kernels.flash_forward(*arguments, scale=scale)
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
        traced(monkeypatch, tiny(num_hidden_layers=6), SPEED_UPS | {"fused_layer", *used}, rows=behind_one_prompt())
        for used in (VARLEN[:1], VARLEN)
    )
    assert joining.calls["aten._flash_attention_backward.default"] == 2 * 6
    assert joining.blocking == []
    assert joining.peak < copying.peak / 2
