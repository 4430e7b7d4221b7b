import bitsandbytes as bnb
import pytest
import torch

from ltune.model.loading.cpu_quantizing import quantizing_by_counting


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("kind", "shape"), [("nf4", (300, 576)), ("nf4", (7, 33)), ("fp4", (8, 64))])
def test_the_bytes_are_those_of_bitsandbytes(monkeypatch, kind, shape, dtype):
    weight, codes = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)),
        bnb.functional.get_4bit_type(kind, "cpu"),
    )
    weight.view(-1)[:128] = 0
    weight.view(-1)[:16] = torch.cat([(codes[:-1] + codes[1:]) / 2, torch.ones(1)])  # ties
    expected, expected_state = bnb.functional.quantize_4bit(weight.to(dtype), quant_type=kind)
    if shape == (300, 576):
        monkeypatch.delattr(torch, "bucketize")
    with quantizing_by_counting():
        packed, state = bnb.functional.quantize_4bit(weight.to(dtype), quant_type=kind)
    torch.testing.assert_close((packed, state.absmax), (expected, expected_state.absmax), rtol=0, atol=0)
