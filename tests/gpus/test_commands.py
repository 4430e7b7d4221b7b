"""The real commands on a rehearsed A100 and T4, and on the real GPU where there is one."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.doctor import machine
from ltune.doctor.checks import all_checks
from ltune.doctor.findings import examine
from ltune.doctor.trial import Site
from ltune.model.hardware import HOST, Cuda
from ltune.model.network import Network
from tests.gpus.test_arithmetic import LIMITS, in_half_precision
from tests.support.callbacks import named
from tests.support.models import tiny, with_outliers
from tests.support.rehearsal import rehearsing
from tests.support.rollouts import distilling, grpo
from tests.support.runs import SGD, assert_same_run, column, pairs, relative_error, slow, sums, weights

REHEARSE = Path(__file__).parents[2] / "scripts/rehearse"
SYSTEM = {"data.system_prompt": "The user asks and the assistant answers what is 12 plus 7, or says hello there."}


def on(gpu):
    return {"trainer.accelerator": gpu.device.type, "trainer.devices": 1}


def moves(run):
    return {name: weight for name, weight in weights(run).items() if "lora_B" in name}


def as_published(work, folder):
    """With weights that bfloat16 holds. Rounded only on loading, some would get other 4-bit codes than in float32."""
    path = shutil.copytree(folder, work.path / "base") / "model.safetensors"
    save_file({name: weight.bfloat16().float() for name, weight in load_file(path).items()}, path, {"format": "pt"})
    return {"model.name_or_path": str(path.parent)}


def in_float32(work, options):
    return work.fit(options | {"model.dtype": "float32"}, name="exact")


@pytest.mark.parametrize("objective", ["next_token", *slow("dpo")])
def test_a_run_is_that_of_float32_and_resumes_exactly(work, gpu, objective):
    work.write("train.jsonl", pairs(10) if objective == "dpo" else sums(10))
    options = SGD | SYSTEM | {"objective": objective, "data.val_size": 2, "trainer.max_epochs": 2, "optimizer.lr": 0.01}
    options |= as_published(work, tiny())
    exact, options = in_float32(work, options), options | on(gpu) | {"checkpoint.every": 1, "checkpoint.keep": 4}
    options |= {"trainer.deterministic": True} if gpu.device != HOST else {}
    run = work.fit(options)
    assert f"computing in {str(gpu.dtype).removeprefix('torch.')} on 1 x {gpu.name}" in work.stderr
    assert ("varlen_prefixes" in work.stderr) == gpu.has_flash_attention(gpu.dtype)
    assert "micro-batches of about 8,192 tokens" in work.stderr
    assert "Running without" not in work.stderr
    assert relative_error(moves(run), moves(exact)) < LIMITS[gpu.dtype]
    copy = shutil.copytree(run, work.path / "resumed")  # in a new folder, metrics.csv would lack the first step
    assert_same_run(work.fit(options, "--ckpt_path", copy / "checkpoints/step-000001.ckpt", name="resumed"), run)


@pytest.mark.slow
@pytest.mark.parametrize("options", [grpo(updates=2, beta=0.1), distilling(on_policy=0.5, max_new_tokens=8, beta=0.5)])
def test_a_run_that_samples_resumes_exactly(work, gpu, options):
    options = options | SYSTEM | on(gpu) | {"trainer.max_steps": 3, "checkpoint.every": 1, "checkpoint.keep": 3}
    options |= {"trainer.deterministic": True} if gpu.device != HOST else {}
    run = work.fit(options)
    assert "Running without" not in work.stderr
    assert "Rows are answered" not in work.stderr
    copy = shutil.copytree(run, work.path / "resumed")
    assert_same_run(work.fit(options, "--ckpt_path", copy / "checkpoints/step-000001.ckpt", name="resumed"), run)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer.name": "paged_adamw_8bit", "model.quantization": "int8"},
        *slow({}, {"model.dtype": "float16"}, {"model.lora": None, "model.quantization": None}),
    ],
)
def test_a_run_learns(work, gpu, options):
    losses = column(work.fit(options | on(gpu) | {"trainer.max_epochs": 8}), "train/loss")
    assert sum(losses[-3:]) < 0.8 * sum(losses[:3])


def test_an_update_that_overflows_float16_is_made_again_and_not_skipped(work):
    options = SGD | as_published(work, with_outliers()) | {"optimizer.lr": 1e-7, "trainer.gradient_clip_val": 0}
    exact = in_float32(work, options)
    with rehearsing("T4"):
        run = work.fit(options)
        assert "The gradient of step 2 is" in work.fit_error(options | named("Poison", step=2), name="poisoned")
    assert torch.load(run / "checkpoints/last.ckpt")["MixedPrecision"]["scale"] < 2**16
    assert column(run, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=0.02)
    assert relative_error(moves(run), moves(exact)) < 0.02


def test_a_cramped_gpu_keeps_layer_inputs_on_the_host(work):
    with rehearsing("T4"):
        roomy = work.fit(SGD, name="roomy")
    with rehearsing("T4", gib=1e-3):
        cramped = work.fit(SGD, name="cramped")
    assert "layer inputs on the host" in work.stderr
    assert relative_error(moves(cramped), moves(roomy)) < LIMITS[torch.float16]


def test_a_run_evaluates_serves_and_exports_as_plain_peft_computes_it(work, gpu):
    options = {"model.name_or_path": str(with_outliers()), "model.quantization": None, "data.val_size": 4}
    options |= {"model.lora.target_modules": ["v_proj", "o_proj", "up_proj", "down_proj"], "trainer.max_epochs": 12}
    run = work.fit(SYSTEM | options | on(gpu) | {"data.val_score": "exact_match"})
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(with_outliers()), run / "adapter")
    rows = [examples[0] for examples in work.data(SYSTEM | options).val_set]
    with torch.no_grad():
        losses = [
            plain(torch.tensor(s.ids)[None].long(), labels=torch.tensor(s.labels)[None].long()).loss for s in rows
        ]
    expected = sum(loss * s.trained.sum() for loss, s in zip(losses, rows, strict=True)) / sum(
        s.trained.sum() for s in rows
    )
    scores = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 8))
    assert scores["tuned"]["loss"] == pytest.approx(float(expected), rel=LIMITS[gpu.dtype])
    assert "engine" not in work.stderr

    work.ltune("export", run, "--format", "merged")
    merged, ids = AutoModelForCausalLM.from_pretrained(run / "merged", dtype="float32"), torch.tensor(rows[0].ids)[None]
    assert relative_error({0: merged(ids).logits.detach()}, {0: plain(ids).logits.detach()}) < LIMITS[gpu.dtype]

    pytest.importorskip("openai")
    from tests.web.test_serve import serving, text_of

    words = AutoTokenizer.from_pretrained(run / "adapter")
    messages = [
        {"role": "system", "content": SYSTEM["data.system_prompt"]},
        {"role": "user", "content": "What is 1 plus 7?"},
    ]
    prompt = words.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with serving([run]) as client:
        answer = text_of(client, "run", messages[1:], temperature=0, max_tokens=2)
    assert answer == words.decode(plain.generate(input_ids=prompt, max_new_tokens=2)[0, prompt.shape[1] :])


def test_a_model_that_the_gpu_cannot_hold_answers_from_the_cpu(work, monkeypatch):
    run, loads = work.fit(), []

    def cramped(*arguments, own=Network.load, **options):
        loads.append(arguments)
        if len(loads) == 1:
            raise torch.OutOfMemoryError
        return own(*arguments, **options)

    monkeypatch.setattr(Network, "load", cramped)
    with rehearsing("T4"):
        assert work.ltune("generate", run, "--prompt", "Hello", "--max_new_tokens", 2)
    assert "does not fit on the GPU" in work.stderr


def site(gpu, scratch):
    return Site(scratch, gpu.device, 1, str(gpu.dtype).removeprefix("torch."))


@pytest.mark.parametrize(
    "name",
    ["defaults, with outliers", "engine, with outliers", "learning from rewards", *slow("learning from a teacher")],
)
def test_the_doctor_finds_half_precision_right(gpu, tmp_path, name):
    finding = examine(name, all_checks(site(gpu, tmp_path))[name])
    assert finding.status == "right", finding


@pytest.mark.slow
def test_only_outliers_show_the_doctor_scores_that_are_rounded(tmp_path, monkeypatch):
    monkeypatch.setattr(Cuda, "attend", in_half_precision)
    with rehearsing("A100"):
        checks = all_checks(Site(tmp_path, HOST, 1, "bfloat16"))
        assert [examine("", checks[name]).status for name in ("engine", "engine, with outliers")] == ["right", "failed"]


def test_the_doctor_lists_a_gpu_and_says_why_one_is_unused(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine.shutil, "which", lambda _: "nvidia-smi")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for version, advice in ((None, "Install a CUDA build"), ("13.0", "has CUDA 13.0")):
        monkeypatch.setattr(torch.version, "cuda", version)
        assert advice in machine.unused_gpu()
    with rehearsing("T4"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        assert machine.devices()[0] == "T4 (rehearsed), 15 GiB, capability 7.5"


def rehearse(name, *arguments):
    variables = os.environ | {"PYTHON": sys.executable}
    return subprocess.run(
        [REHEARSE, name, *map(str, arguments)], env=variables, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize(("name", "strategy"), [("T4", "ddp"), ("A100", "fsdp")])
@pytest.mark.slow
def test_two_ranks_rehearse_through_the_script(work, name, strategy):
    """On the T4 they overflow at first, and must lower the loss scale together."""
    options = SGD | as_published(work, with_outliers()) | {"optimizer.lr": 1e-7, "trainer.gradient_clip_val": 0}
    done = rehearse(name, *work.arguments(options | {"trainer.devices": 2, "trainer.strategy": strategy}))
    assert done.returncode == 0, done.stderr
    assert f"on 2 x {name} (rehearsed)" in done.stderr
    assert relative_error(moves(work.path / "run"), moves(in_float32(work, options))) < (0.02 if name == "T4" else 0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A100", "T4"])
def test_the_whole_doctor_rehearses(name):
    done = rehearse(name, "doctor", "--json")
    assert done.returncode == 0, done.stderr
    others = {check["name"] for check in json.loads(done.stdout)["checks"] if check["status"] != "right"}
    lacking = {"dtype bfloat16", "speed-up varlen", "speed-up varlen_prefixes"} if name == "T4" else set()
    assert others == {"speed-up onednn", "ddp on two devices", "fsdp on two devices"} | lacking
