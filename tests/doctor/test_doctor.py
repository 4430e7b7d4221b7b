"""On a sound machine every check is right, and each planted fault fails its own."""

import json
import os
import time
from functools import partial

import pytest
import torch
from bitsandbytes import functional

from ltune.doctor.checks import all_checks
from ltune.doctor.doctor import Worker
from ltune.doctor.findings import examine
from ltune.doctor.trial import Site
from ltune.engine import coroutines, reads
from ltune.objectives import distill, grpo
from ltune.training import checkpoint_io, learner
from tests.support.models import tiny

CPU = torch.device("cpu")
NEED_FLASH = ("speed-up varlen", "speed-up varlen_prefixes")
NEED_MORE = (*NEED_FLASH, "ddp on two devices", "fsdp on two devices")


@pytest.fixture(scope="module")
def checks(tmp_path_factory):
    return all_checks(Site(tmp_path_factory.mktemp("doctor"), CPU, 1, "float32"))


@pytest.mark.parametrize("name", ["defaults in float32", "quantization int8", "loss scaling", "merging", *NEED_MORE])
def test_a_check_is_right_or_says_what_it_needs(checks, name):
    finding = examine(name, checks[name])
    assert finding.status == ("left off" if name in NEED_MORE else "right"), finding


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_every_check_is_right_in_every_dtype(tmp_path, dtype):
    findings = [examine(*check) for check in all_checks(Site(tmp_path, CPU, 2, dtype)).items()]
    others = {finding.name: finding.status for finding in findings if finding.status != "right"}
    of_dtype = {
        "float32": ["defaults, with outliers"],
        "bfloat16": ["speed-up onednn"],
        "float16": ["speed-up onednn", "fsdp on two devices"],
    }
    assert others == dict.fromkeys([*NEED_FLASH, "engine, with outliers", *of_dtype[dtype]], "left off")


def without_moments(read):
    def forgetful(path, lazily=True):
        checkpoint = read(path, lazily)
        checkpoint["optimizer_states"][0]["state"] = {}
        return checkpoint

    return forgetful


FAULTS = {
    "learning from rewards": (grpo, "advantages_of", lambda real: lambda *args, **kw: real(*args, **kw) * 0.9),
    "learning from a teacher": (distill, "divergence", lambda real: lambda *args: real(*args[:4], 1, *args[5:])),
    "quantization nf4": (functional, "dequantize_4bit", lambda real: lambda *args, **kw: real(*args, **kw) * 0.9),
    "clipping by norm": (
        learner,
        "clip_grads_with_norm_",
        lambda real: lambda p, most, norm: real(p, most, 1.01 * norm),
    ),
    "checkpoint and resume": (checkpoint_io, "read_checkpoint", without_moments),
    "generation": (coroutines, "Read", lambda real: lambda ids, *a, **kw: real(ids[::-1], *a, **kw)),
}
ENGINE_FAULT = (reads, "likeliest", lambda real: lambda logits: real(-logits))


@pytest.mark.parametrize(("name", "fault"), [*FAULTS.items(), ("generation", ENGINE_FAULT)])
def test_a_planted_fault_fails(checks, monkeypatch, name, fault):
    owner, function, spoil = fault
    monkeypatch.setattr(owner, function, spoil(getattr(owner, function)))
    finding = examine(name, checks[name])
    assert finding.status == "failed"
    assert "differs by" in finding.detail


def test_a_speed_up_that_the_start_up_check_refuses_is_left_off(checks, monkeypatch):
    monkeypatch.setattr("ltune.model.kernels.fused_lora._Settings.scale", property(lambda _: 3.0))
    finding = examine("", checks["speed-up fused_lora"])
    assert (finding.status, finding.detail[:23]) == ("left off", "its results differ from")


def test_a_crash_or_a_hang_hides_no_later_check(tmp_path):
    worker = Worker(tmp_path / "log")
    checks = [partial(os._exit, 9), partial(time.sleep, 600), partial(int, "x"), partial(str, "fine")]
    findings = [worker.examine(0.1 if check.func is time.sleep else None, "", check) for check in checks]
    worker.kill()
    assert [finding.status for finding in findings] == ["failed", "failed", "failed", "right"]
    assert [finding.detail[:10] for finding in findings] == ["Its proces", "It hung fo", "ValueError", "fine"]


@pytest.fixture
def in_process(monkeypatch):
    monkeypatch.setattr(Worker, "call", lambda _, function, *arguments, timeout=None: function(*arguments))
    monkeypatch.setattr("ltune.doctor.benchmark.matmul_flops", lambda *_: 1e9)


def test_a_config_adds_its_model_and_the_benchmark_runs_on_it(work, in_process):
    config = work.write("mine.yaml", f"{{model: {{name_or_path: {tiny('bloom')}}}, trainer: {{accelerator: cpu}}}}")
    report = json.loads(work.ltune("doctor", "--config", config, "--json", "--benchmark", "--only", "config"))
    assert report["ok"] is True
    assert [(check["name"], check["status"]) for check in report["checks"]] == [
        ("the config's model", "left off"),
        ("benchmark", "right"),
    ]
    assert report["checks"][0]["detail"].startswith("flatten: ")
    assert report["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert report["benchmark"]["fast"]["plan"].startswith("fused_lora, fused_loss")
    assert report["benchmark"]["plain"]["plan"].startswith("plain path")
    assert "Tokens a second" in work.stderr


def test_a_failure_exits_1_after_the_other_checks(work, in_process, monkeypatch):
    monkeypatch.setattr(learner, "clip_grads_with_norm_", lambda *_: None)
    with pytest.raises(SystemExit, match="1"):
        work.ltune("doctor", "--json", "--only", "clipping")
    report = json.loads(work.stdout)
    assert report["ok"] is False
    assert [check["status"] for check in report["checks"]] == ["failed", "right"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--benchmark", "3B"], "0.6B"),
        (["--only", "nf5"], "no check has nf5"),
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
    ],
)
def test_bad_arguments_are_refused(work, in_process, arguments, message):
    assert message in work.refused("doctor", *arguments)


def test_the_real_command_needs_no_network_and_leaves_nothing(work):
    (work.path / "scratch").mkdir()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(work.path / "scratch")}
    process = work.start("doctor", "--only", "dtype float32", env=environment)
    output, errors = process.communicate(timeout=200)
    assert (process.returncode, errors) == (0, "")
    assert output.endswith("1 right, 0 left off, 0 failed.\n")
    assert not list(work.path.glob("scratch/ltune*"))
