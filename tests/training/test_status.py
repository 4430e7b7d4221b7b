"""`status.json`, as commands from a shell and from Python keep it."""

import errno
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import ltune
from ltune.config.files import parse_config
from ltune.errors import Stopped
from ltune.run.folder import RunFolder
from ltune.run.log import RunLog
from ltune.run.status import Process, Status, read_status, tracking, update_status, write_status
from tests.support.callbacks import named
from tests.support.release import RELEASES
from tests.support.runs import PLAIN

QUICK = PLAIN | {"model.quantization": None, "data.val_size": 2, "trainer.max_steps": 3}


def told(path):
    status = read_status(RunFolder(path))
    return status and (status.command, status.state, status.step)


def test_each_command_says_how_it_ended_and_at_which_step(work):
    run = work.path / "run"
    with pytest.raises(Stopped):
        work.fit(QUICK | named("Signal", step=2))
    assert told(run) == ("fit", "stopped", 2)
    ltune.fit(ltune.read_config(run / "config.yaml"), "last", max_steps=3, accelerator="cpu", logger=False)
    assert (told(run), read_status(RunFolder(run)).is_logged) == (("fit", "finished", 3), False)
    work.ltune("evaluate", run, "--max_new_tokens", 1)
    assert told(run) == ("evaluate", "finished", 3)
    work.ltune("export", run, "--format", "adapter", "--overwrite")
    assert told(run) == ("export", "finished", 3)
    assert not list(run.glob("*/status.json"))

    log = (run / "job.log").read_text()
    assert re.findall(r"(?m)^\$ ltune (.*)|^(Stopped|Done)\.$", log) == [
        *(("fit", ""), ("", "Stopped"), ("evaluate", ""), ("", "Done"), ("export", ""), ("", "Done"))
    ]
    assert log.count("10 read = 8 kept + 2 held out") == 1  # which is said before the log begins

    before = (run / "status.json").read_bytes()
    work.fit_error(QUICK)
    work.refused("evaluate", run, "--max_examples", 0)
    work.refused("export", run, "--format", "adapter")
    assert ((run / "status.json").read_bytes(), (run / "job.log").read_text()) == (before, log)


def test_a_failure_is_kept_with_its_cause_unless_nothing_was_written(work):
    work.plug("""
        import json
        class Mine(ltune.Module):
            def on_train_batch_start(self, *_):
                assert self.global_step < 1, json.load(open("run/status.json"))["state"]
    """)
    work.fit_error(QUICK | {"data.train": "absent.csv"})
    assert not (work.path / "run").exists()
    with pytest.raises(AssertionError):
        ltune.fit(parse_config(work.values(QUICK | {"module": "mine.Mine", "output_dir": "run"})), accelerator="cpu")
    assert told("run") == ("fit", "failed", 1)
    assert read_status(RunFolder("run")).error == "AssertionError: running"


def test_a_run_that_cannot_be_written_is_still_exported(work, monkeypatch):
    run, opened = work.fit(QUICK), os.open

    def read_only(path, flags, *arguments, **options):
        if str(path).startswith(str(run)) and flags & os.O_CREAT:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return opened(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.setattr(os, "access", lambda path, _: not str(path).startswith(str(run)))
    work.ltune("export", run, "--format", "adapter", "--output", "elsewhere")
    assert (work.path / "elsewhere/adapter_model.safetensors").exists()
    assert told(run) == ("fit", "finished", 3)


def test_only_fit_takes_the_file_from_a_command_that_is_at_work(tmp_path):
    folder = RunFolder(tmp_path)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as other:
        write_status(folder, theirs := Status("evaluate", "running", Process.of(other.pid)))
        with tracking(folder, "export"):
            update_status(folder, step=5)
        assert read_status(folder) == theirs
        with tracking(folder, "fit"):
            assert told(tmp_path) == ("fit", "running", None)


def test_a_process_that_has_only_the_same_pid_is_not_taken_for_the_command(tmp_path):
    earlier = replace(Process.of(), started=Process.of().started - 60)
    write_status(folder := RunFolder(tmp_path), Status("fit", "running", earlier))
    assert (read_status(folder).state, read_status(folder).error[:13]) == ("failed", "It was killed")


@pytest.mark.parametrize("is_link", [False, True])
def test_a_log_is_not_added_to_a_users_file_or_through_a_link(tmp_path, is_link):
    (mine := tmp_path / ("other" if is_link else "job.log")).write_text(text := "" if is_link else "My job\n")
    if is_link:
        (tmp_path / "job.log").symlink_to(mine)
    (log := RunLog("fit")).begin(tmp_path / "job.log")
    log.write("Hello")
    assert mine.read_text() == text


def test_a_users_own_file_of_that_name_stays(tmp_path):
    folder = RunFolder(shutil.copytree(RELEASES / "0.1.0" / "run", tmp_path / "run"))
    folder.status.write_text('{"mine": 1}')
    with tracking(folder, "fit"):
        update_status(folder, step=1)
    assert folder.status.read_text() == '{"mine": 1}'
