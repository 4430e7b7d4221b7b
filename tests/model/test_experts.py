"""Grouped experts against transformers' and PEFT's own, on whole dequantized stacks."""

import bitsandbytes as bnb
import peft
import pytest
import torch

from ltune.config import LoraConfig, QuantizationConfig
from ltune.model.hardware import Cpu
from tests.model.test_fast_path import MIXTURES, assert_agree, build, measured, sequences
from tests.support.families import shrunk
from tests.support.models import tiny

STACKS = ["gate_up_proj", "down_proj"]


def assert_grouped_as_plain(built):
    assert "grouped_experts" in built.speed_ups
    grouped = measured(built)
    built.use(frozenset())
    assert_agree(grouped, measured(built))


@pytest.mark.parametrize("quantization", [None, QuantizationConfig(), QuantizationConfig("fp4", double_quant=True)])
@pytest.mark.parametrize("architecture", MIXTURES)
def test_adapters_of_any_rank_on_runs_of_experts(monkeypatch, architecture, quantization):
    """Eight experts in two parts. Under double quantization, a run needs four of them to start a block of scales."""
    monkeypatch.setattr(Cpu, "expert_weights", 1)
    monkeypatch.setattr("ltune.model.loading.experts._MOST_AT_ONCE", 5 * 192 * 64)

    def on_stacks(config, own=peft.LoraConfig.__post_init__):
        config.target_modules, config.target_parameters = ["q_proj"], [f"experts.{name}" for name in STACKS]
        own(config)

    monkeypatch.setattr(peft.LoraConfig, "__post_init__", on_stacks)
    built = build(tiny(architecture, num_local_experts=8), quantization=quantization, lora=LoraConfig(r=3))
    assert sum(".experts." in name for name in built.trainable()) == 8
    assert_grouped_as_plain(built)


def test_experts_without_a_gate():
    assert_grouped_as_plain(build(shrunk("nemotron_h"), lora=LoraConfig(target_modules=["q_proj", "in_proj"])))


def test_only_the_experts_that_a_token_chose_are_dequantized_one_at_a_time(monkeypatch):
    monkeypatch.setattr(Cpu, "expert_weights", 1)
    built, sizes, own = build("mixtral"), [], bnb.functional.dequantize_4bit
    monkeypatch.setattr(bnb.functional, "dequantize_4bit", lambda *a: sizes.append(a[1].shape) or own(*a))
    with built.inference() as model:
        model(torch.tensor([[7]]))
    assert [size for size in sizes if size[1] == 96 or size[0] > 96] == [(192, 64), (192, 64), (64, 96), (64, 96)] * 2


@pytest.mark.parametrize("architecture", MIXTURES)
def test_a_layer_makes_as_many_matmuls_for_any_number_of_experts(architecture):
    def matmuls(experts):
        built = build(tiny(architecture, num_local_experts=experts))
        with torch.profiler.profile() as profile:
            built(sequences())["next_token"].backward()
        return sum(event.name == "aten::_grouped_mm" for event in profile.events())

    assert matmuls(4) == matmuls(8) > 0
