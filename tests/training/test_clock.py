"""Checkpoints that are saved because time has passed."""

import pytest

from ltune.config import CheckpointConfig
from ltune.run.folder import RunFolder
from ltune.run.run import Run
from tests.support.callbacks import named
from tests.support.runs import assert_same_run


def saved(run):
    return sorted(path.name for path in run.glob("checkpoints/*"))


def test_by_default_a_crash_within_the_only_epoch_loses_ten_minutes_at_most(work):
    options = {"data.global_batch_size": 1, "model.lora": {"dropout": 0.2}}
    assert CheckpointConfig().minutes == 10
    assert "crashed" in work.fit_error(options | named("FastClock", minutes=4, crash=9))
    run = work.path / "run"
    assert saved(run) == ["clock-000006.ckpt", "last.ckpt"]
    assert Run(run).step == RunFolder(run).newest_step() == 6
    work.fit(options, "--ckpt_path", "last")
    assert_same_run(run, work.fit(options, name="unbroken"))
    assert saved(run) == ["last.ckpt", "step-000010.ckpt"]


def test_the_clock_changes_neither_the_result_nor_the_best_step_nor_what_stays(work):
    work.write("val.jsonl", [{"prompt": "Hello", "response": "ZQXJ ZQXJ"}])
    options = {"data.val": "val.jsonl", "export.weights": "best", "trainer.max_epochs": 3, "optimizer.warmup_steps": 1}
    options |= {"trainer.val_check_interval": 2, "optimizer.warmup_from_zero": True}
    plain, hurried = work.fit(options, name="plain"), work.fit(options | {"checkpoint.minutes": 1e-9})
    assert_same_run(hurried, plain)
    assert saved(hurried) == saved(plain)
    assert (Run(hurried).step, Run(hurried).digest) == (Run(plain).step, Run(plain).digest)
    assert Run(plain).step < 8


@pytest.mark.parametrize("options", [{"checkpoint.minutes": 0}, {"checkpoint.every": "never"}])
def test_it_can_be_turned_off(work, options):
    work.fit_error(options | named("FastClock", crash=3))
    assert not saved(work.path / "run")


def test_a_best_step_that_is_gone_or_was_never_found_is_refused_rather_than_replaced(work):
    options = {"data.val_size": 2, "export.weights": "best"}
    assert "limit_val_batches is 0" in work.fit_error(options | {"trainer.limit_val_batches": 0})
    run = RunFolder(work.fit(options))
    best = run.read_record().exported_step
    run.checkpoint(best).unlink()
    assert f"is gone: {run.checkpoint(best)}" in work.fit_error(options, "--ckpt_path", "last")
    assert run.read_record().exported_step == best
    work.fit(options | {"export.weights": "last"}, "--ckpt_path", "last")
    assert run.read_record().exported_step == 2
    rarely = options | {"trainer.check_val_every_n_epoch": 5}
    assert "no step has been validated" in work.fit_error(rarely, name="rarely")
