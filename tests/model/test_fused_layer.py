"""What is particular to fused layers. `test_fast_path` compares them with the plain libraries."""

import mmap
import os
import sys
from functools import cache
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from ltune.config import LoraConfig, SpeedConfig
from ltune.errors import UserError
from ltune.model.hardware import hardware_of
from ltune.model.kernels.matmuls import onednn_matmul
from ltune.types import Sequence
from tests.model.test_fast_path import CPU, assert_agree, build, measured, reference


def test_a_layer_compiles_without_a_break_and_no_new_length_compiles_again(monkeypatch):
    counter, built = CompileCounter(), build("qwen3", speed=SpeedConfig(onednn=False))
    whole = cache(lambda function: torch.compile(function, backend=counter, dynamic=True, fullgraph=True))
    monkeypatch.setattr("ltune.model.kernels.fused_layer.compiled", whole)
    monkeypatch.setattr("ltune.model.network.compiled_norms", lambda _: {})
    built.use(built.speed_ups | {"compile"})
    assert_agree(measured(built), reference(built, "qwen3", nf4=True))
    # Before and after attention, each way, and backward again for the first layer, whose input is frozen.
    assert counter.frame_count == 6
    for length in (2, 16, 64, 97, 700):
        built([Sequence(np.full(length, 9, np.int32), np.arange(length) > 0)])["next_token"].backward()
    assert counter.frame_count == 6


def test_a_hook_inside_a_layer_is_still_called():
    built, calls = build(), []
    expected = measured(built)
    built.layers[1].mlp.register_forward_hook(lambda *_: calls.append(1))
    assert_agree(measured(built), expected)
    assert calls == [1]


@pytest.mark.parametrize("lora", [LoraConfig(dropout=0.1), LoraConfig(target_modules=["q_proj", "v_proj"])])
def test_other_adapters_go_without_it_unless_the_config_insists(lora, caplog):
    assert "fused_layer" not in build(lora=lora).speed_ups
    assert "Running without" not in caplog.text
    with pytest.raises(UserError, match="plain LoRA on all linear layers and no dropout"):
        build(lora=lora, speed=SpeedConfig(fused_layer=True))


def test_speed_ups_outlast_a_change_of_mode():
    built = build(speed=SpeedConfig(fused_layer=False))
    built.use(built.speed_ups - {"onednn"} | {"compile"})
    patched = {module: module.forward for module in built.modules() if "forward" in vars(module)}
    built.eval().train()
    assert built.layers[0].input_layernorm in patched
    assert {module: module.forward for module in patched} == patched


@pytest.mark.skipif(not hardware_of(CPU).has_onednn(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("switch", [False, True])
@pytest.mark.parametrize(("key", "operator"), [("onednn", "mkldnn::_linear_pointwise"), ("fused_layer", "_Run")])
def test_each_key_changes_what_runs(key, operator, switch):
    built = build(speed=SpeedConfig(**{key: switch}))
    with torch.autograd.profiler.profile() as profile:
        measured(built)
    assert (operator in {event.name for event in profile.function_events}) == switch


@pytest.mark.parametrize("keys", [{"onednn": True, "compile": True}, {"fused_layer": True, "flatten": False}])
def test_keys_that_exclude_each_other_are_refused(keys):
    with pytest.raises(UserError, match="to auto"):
        SpeedConfig(**keys)


@pytest.mark.skipif(not hardware_of(CPU).has_onednn(torch.float32), reason="needs oneDNN")
@pytest.mark.parametrize("plus", [None, (5,), (9, 5)])
@pytest.mark.parametrize("turn_x", [False, True])
@pytest.mark.parametrize("turn_y", [False, True])
def test_onednn_multiplies_any_layout(turn_x, turn_y, plus):
    torch.manual_seed(0)
    x, y = torch.randn(7, 9).T if turn_x else torch.randn(9, 7), torch.randn(5, 7).T if turn_y else torch.randn(7, 5)
    added = plus and torch.randn(plus)
    expected = x @ y + (added if plus else 0)
    torch.testing.assert_close(onednn_matmul(x, y, added), expected)


@pytest.mark.skipif(
    sys.platform != "linux" or not hardware_of(CPU).has_onednn(torch.float32), reason="it reads torch's library"
)
def test_torch_reads_the_variables_that_bound_onednns_caches():
    with (
        (files("torch") / "lib/libtorch_cpu.so").open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as library,
    ):
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            assert int(os.environ[name]) < 1024
            assert library.find(name.removeprefix("ONEDNN_").encode()) > 0
