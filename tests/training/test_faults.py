"""Whatever goes wrong, the last checkpoint stays, and the error says what to do."""

import errno
import io
import os
import re
import resource
import signal
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from ltune.run.folder import RunFolder
from tests.support.callbacks import named
from tests.support.kills import kill_at_random
from tests.support.models import tiny
from tests.support.runs import assert_same_run, column, slow, weights

IMPORTS_TESTS = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}


def test_a_full_disk_fails_the_run_and_keeps_the_checkpoint(work):
    run = work.fit()
    before = (run / "checkpoints/last.ckpt").read_bytes()
    with files_up_to(len(before) // 2):
        message = work.fit_error({"trainer.max_epochs": 2}, "--ckpt_path", "last")
    assert "Cannot write" in message
    assert "step-000006.ckpt" in message
    assert (run / "checkpoints/last.ckpt").read_bytes() == before
    assert len(list((run / "checkpoints").iterdir())) == 2


@contextmanager
def files_up_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_while_the_tokenizer_is_saved_leaves_a_finished_run_as_it_was(work):
    def files():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    run = work.fit()
    before = files()
    with files_up_to((run / "tokenizer/tokenizer.json").stat().st_size - 1):
        resumed, fresh = work.fit_error({"trainer.max_epochs": 2}, "--ckpt_path", "last"), work.fit_error(name="fresh")
    assert resumed.startswith(f"Cannot write {run}/tokenizer: File too large")
    assert fresh.startswith(f"Cannot write {work.path}/fresh/tokenizer: File too large")
    assert files() == before
    assert_same_run(work.fit(name="fresh"), run)


@pytest.mark.parametrize("stride", [40, *slow(1)])
def test_the_disk_may_fill_up_at_any_write(work, monkeypatch, stride):
    """From the n-th file on, none can be written, the logger's included. Then there is room again."""
    options = {"trainer.logger": "csv", "data.val_size": 2, "export.merge": True, "checkpoint.every": 1}
    unbroken, opened, room = work.fit(options, name="unbroken"), io.open, [0]

    def open_while_there_is_room(file, mode="r", *arguments, **others):
        if set(mode) & set("wa+") and f"{work.path}/full-" in str(file) and "full-" not in Path(file).name:
            room[0] -= Path(file).name != "job.log"  # which a run can do without
            if room[0] < 0:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return opened(file, mode, *arguments, **others)

    monkeypatch.setattr(io, "open", open_while_there_is_room)
    monkeypatch.setattr("builtins.open", open_while_there_is_room)
    room[0] = 1000
    work.fit(options, name="full-never")
    writes = 1000 - room[0]
    assert writes > 20
    for number in range(0, writes - 1, stride):  # the last is status.json, which a run can do without
        room[0] = number
        assert re.fullmatch(
            r"Cannot write [^[]*: (\[Errno 28] )?No space left.*", work.fit_error(options, name=f"full-{number}")
        )
        room[0] = 1000
        run = work.fit(options, "--ckpt_path", "last", name=f"full-{number}")
        assert_same_run(run, unbroken)
        assert (run / "merged/model.safetensors").read_bytes() == (unbroken / "merged/model.safetensors").read_bytes()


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


@pytest.mark.slow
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
