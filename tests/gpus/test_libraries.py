"""What the libraries would do by default on a GPU, and what ltune decides for each one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama

import ltune
from ltune.model.hardware import HOST, Mps, hardware_of
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.sweep import gpus
from tests.model.test_fast_path import assert_agree, build, measured, reference
from tests.support.models import tiny
from tests.support.rehearsal import GPUS, Gpu, rehearsing

needs_default_kernels = pytest.mark.skipif(
    not hasattr(modeling_llama.LlamaModel, "reset_kernels"), reason="this transformers has Hub kernels off by default"
)


@pytest.mark.parametrize(
    ("name", "dtype", "has_flash"),
    [("T4", torch.float16, False), ("A100", torch.bfloat16, True), ("MI300", torch.bfloat16, True)],
)
def test_each_gpu_gets_what_it_has(monkeypatch, name, dtype, has_flash):
    monkeypatch.setitem(GPUS, "MI300", Gpu(9, 4, 192, 1, 1))
    with rehearsing(name):
        hardware = hardware_of(HOST)
        hardware.release_cache()
        assert (hardware.dtype, hardware.has_flash_attention(dtype)) == (dtype, has_flash)
        assert not hardware.has_flash_attention(torch.float32)
        assert hardware.free_memory() == GPUS[name].gib * 2**30


def test_mps_counts_what_its_allocator_holds(monkeypatch):
    for name, size in (("recommended_max_memory", 9), ("current_allocated_memory", 2), ("driver_allocated_memory", 3)):
        monkeypatch.setattr(torch.mps, name, lambda size=size: size)
    hardware = Mps.of(torch.device("mps"))
    assert (hardware.free_memory(), hardware.peak_memory()) == (7, 3)


def test_a_gpu_that_refuses_to_answer_is_not_free(monkeypatch):
    def memory(index):
        if index:
            raise RuntimeError("CUDA error: all CUDA-capable devices are busy or unavailable")
        return 3, 4

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    assert gpus._free_fractions() == [0.75, 0]


def test_no_sum_is_rounded_in_parts_and_float32_is_float32(gpu):
    matmul = torch.backends.cuda.matmul
    assert not matmul.allow_bf16_reduced_precision_reduction
    assert not matmul.allow_fp16_reduced_precision_reduction
    assert (matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, False)


def test_the_rehearsal_has_cudas_autocast_and_leaves_none_of_it():
    def dtypes():
        with torch.autocast("cpu", torch.bfloat16):
            x = torch.ones(2, 2, dtype=torch.bfloat16)
            return [result.dtype.itemsize for result in (x.exp(), x.sum(), x.softmax(0), x @ x.float(), x + x)]

    with rehearsing("A100"):
        assert dtypes() == [4, 4, 4, 2, 2]
    assert dtypes() == [2] * 5


@needs_default_kernels
def test_no_load_asks_the_hub_for_a_kernel(work, monkeypatch):
    asked = []
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")  # as a user may, for other models of theirs
    monkeypatch.setattr("kernels.LayerRepository.load", lambda repository: asked.append(repository) or 1 / 0)
    with rehearsing("A100"):
        run = work.fit()
        work.ltune("export", run, "--format", "merged")
        work.ltune("generate", run, "--prompt", "Hello", "--max_new_tokens", 2)
        assert not asked
        with pytest.raises(ZeroDivisionError):  # which is what the library does by itself
            AutoModelForCausalLM.from_pretrained(tiny())


class _RotaryWithoutBackward(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        cos, sin = cos[:, None], sin[:, None]
        return tuple(x + (x * cos + modeling_llama.rotate_half(x) * sin - x).detach() for x in (q, k))


@needs_default_kernels
def test_the_check_takes_a_librarys_kernels_out_of_its_reference(monkeypatch):
    import kernels

    built = build()
    expected, model = reference(built, "llama", nf4=True), built.language_model
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr(kernels.LayerRepository, "load", lambda _: _RotaryWithoutBackward)
    rotary = {"rotary_pos_emb": {"cpu": kernels.LayerRepository("nobody/rotary", layer_name="any", version=1)}}
    with kernels.use_kernel_mapping(rotary, inherit_mapping=False):
        kernels.kernelize(model, mode=kernels.Mode.TRAINING, device="cpu")
    model._use_kernels, model._kernels_mode = True, kernels.Mode.TRAINING
    built.use(frozenset())
    with pytest.raises(AssertionError):
        assert_agree(measured(built), expected)
    assert "fused_layer" in choose_speed_ups(built, ltune.ModelConfig(str(tiny())))
    built.use(frozenset())
    assert_agree(measured(built), expected)


def test_a_model_cannot_fetch_a_kernel_for_itself(work, monkeypatch):
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    with pytest.raises(ltune.UserError, match="runs none from the Hub"):
        hub_kernels.get_kernel("kernels-community/rwkv", version=1)
    named = {"attn_implementation": "kernels-community/flash-attn2", "experts_implementation": "sonicmoe"}
    config = work.path / "base/config.json"
    shutil.copytree(tiny("mixtral"), config.parent)
    config.write_text(json.dumps(json.loads(config.read_text()) | named | {f"_{k}": v for k, v in named.items()}))
    assert work.fit({"model.name_or_path": "base", "trainer.max_steps": 1}).exists()


def test_bitsandbytes_fetches_no_kernel_and_says_nothing_of_it():
    pytest.importorskip("kernels")
    program = """
import ltune, sys, kernels
sys.addaudithook(lambda event, _: event == "socket.connect" and print("connects"))
import bitsandbytes
for name in ("quantization-bitsandbytes", "bitsandbytes-mps"):  # which it does only on some machines
    try:
        kernels.get_kernel(f"kernels-community/{name}", version=1)
    except Exception:
        print("absent")
"""
    variables = {name: value for name, value in os.environ.items() if "KERNELS" not in name}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=variables, check=True)
    assert (done.stdout.split(), done.stderr) == (["absent", "absent"], "")


def test_only_these_files_ask_which_device_they_are_on():
    asking = re.compile(r"torch\.(cuda|mps)\b|\.is_(cuda|cpu|mps)\b|\.type (==|!=|in) \(?\"(cuda|cpu|mps)")
    root = Path(ltune.__file__).parent
    found = {str(path.relative_to(root)) for path in root.rglob("*.py") if asking.search(path.read_text("utf-8"))}
    assert found == {"model/hardware.py", "doctor/machine.py", "sweep/gpus.py"}
