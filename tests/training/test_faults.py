"""Whatever goes wrong, the last checkpoint stays, and the error says what to do."""

import errno
import os
import re
import resource
import signal
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from ltune.run.folder import RunFolder
from tests.support.callbacks import named
from tests.support.kills import kill_at_random
from tests.support.models import tiny
from tests.support.runs import column, weights

IMPORTS_TESTS = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


def test_a_full_disk_fails_the_run_and_keeps_the_checkpoint(work):
    run = work.fit()
    before, limits = (run / "checkpoints/last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        message = work.fit_error({"trainer.max_epochs": 2}, "--ckpt_path", "last")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in message
    assert "step-000006.ckpt" in message
    assert (run / "checkpoints/last.ckpt").read_bytes() == before
    assert len(list((run / "checkpoints").iterdir())) == 2


def test_a_folder_that_cannot_be_written_fails_the_run(work, monkeypatch):
    assert "Cannot write" in work.fit_error({"output_dir": "train.jsonl/run"})

    def forbidden(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(torch, "save", forbidden)
    assert "Permission denied" in work.fit_error()


def test_a_non_finite_gradient_stops_before_it_reaches_the_weights(work):
    message = work.fit_error(named("Poison", step=3) | {"checkpoint.every": 1, "data.shuffle": False})
    assert "gradient of step 3" in message
    assert "train.jsonl:9,10" in message
    assert all(tensor.isfinite().all() for tensor in weights(work.path / "run").values())
    assert column(work.path / "run", "step") == [1, 2]


def test_a_non_finite_loss_names_its_step(work):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.lm_head.weight.data[7] = torch.nan
    model.save_pretrained("base")
    assert "loss of step 1 is nan" in work.fit_error(
        {"model.name_or_path": "base", "tokenizer.name_or_path": str(tiny())}
    )


def test_float16_skips_such_a_step(work):
    run = work.fit(named("Poison", step=2) | {"model.dtype": "float16", "checkpoint.every": 1, "checkpoint.keep": 3})
    torch.testing.assert_close(weights(run, "step-000001.ckpt"), weights(run, "step-000002.ckpt"), rtol=0, atol=0)
    assert column(run, "step") == [1, 2, 3]
    assert "Step 2 overflows float16" in work.stderr


def test_damaged_and_foreign_checkpoints(work):
    good = work.fit(name="first") / "checkpoints/last.ckpt"
    torch.save({"state_dict": {}}, "foreign.ckpt")
    torch.save(RunFolder("."), "code.ckpt")
    newer, lacking = torch.load(good), torch.load(good)
    newer["ltune"]["format_version"] = 99
    lacking["state_dict"].popitem()
    torch.save(newer, "newer.ckpt")
    torch.save(lacking, "lacking.ckpt")
    expected = {
        work.write("cut.ckpt", good.read_bytes()[:5000]): "cut short",
        work.write("text.ckpt", "hello"): "not a checkpoint",
        "foreign.ckpt": "not a checkpoint of an ltune run",
        "code.ckpt": "not a checkpoint of an ltune run",
        "newer.ckpt": "format version 99",
        "lacking.ckpt": "do not fit this model: 1 differ",
        "absent.ckpt": "no checkpoint file",
    }
    for path, message in expected.items():
        assert message in work.fit_error(None, "--ckpt_path", path), path


def test_two_runs_cannot_write_one_folder(work):
    with RunFolder(work.path / "run").locked():
        assert "Another run is writing" in work.fit_error(None, "--ckpt_path", "last")


def test_a_second_ctrl_c_ends_the_real_process_at_once(work):
    options = named("Signal", step=2, name="SIGINT", times=2) | {"trainer.max_epochs": 4}
    process = work.start(*work.arguments(options), env=IMPORTS_TESTS)
    _, errors = process.communicate(timeout=120)
    assert process.returncode == 130
    assert not (work.path / "run/checkpoints/last.ckpt").exists()
    assert not re.search(r"Traceback|Warning|\.py:\d+", errors), errors


def test_a_hang_up_that_takes_the_output_with_it_still_saves(work):
    process = work.start(*work.arguments({"trainer.max_steps": 10**6}))
    while len(column(work.path / "run", "step")) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    process.send_signal(signal.SIGHUP)
    process.stdout.close()
    process.stderr.close()
    assert process.wait(timeout=60) == 143
    assert torch.load("run/checkpoints/last.ckpt")["global_step"] == column(work.path / "run", "step")[-1]


def test_kill_9_at_any_moment_leaves_a_checkpoint_that_resumes(work):
    kills = int(os.environ.get("LTUNE_TEST_KILLS", 4))
    assert kill_at_random(work, kills) >= kills // 2
