"""Under the variables that sbatch and srun set."""

import signal

import pytest
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from ltune.config.files import parse_config
from ltune.errors import Stopped, UserError
from ltune.training.distributed.slurm import requeue
from ltune.training.trainer import build_trainer
from tests.support.callbacks import named
from tests.support.runs import assert_same_run, column


@pytest.fixture
def job(work, monkeypatch):
    def enter(tasks, nodes=1, srun=True):
        values = {"JOB_ID": 77, "JOB_NAME": "tune", "NTASKS": tasks, "NNODES": nodes, "NTASKS_PER_NODE": ""}
        values |= {"PROCID": 0, "LOCALID": 0, "NODEID": 0} | ({"STEP_ID": 0} if srun else {})
        for name, value in values.items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        monkeypatch.delenv("SLURM_NTASKS_PER_NODE")
        monkeypatch.setenv("ENVIRONMENT", "BATCH")

    return enter


def trainer(work, **options):
    return build_trainer(parse_config(work.values()), {"accelerator": "cpu"} | options, None)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("tasks", "srun"), [(1, True), (1, False), (4, False)])
def test_a_single_process_starts_the_other_ranks(work, job, strategy, tasks, srun):
    job(tasks, srun=srun)
    built = trainer(work, devices=2, strategy=strategy)
    assert type(built.strategy.cluster_environment) is LightningEnvironment
    assert built.world_size == 2


def test_sruns_tasks_are_the_ranks(work, job):
    job(tasks=4, nodes=2)
    built = trainer(work, num_nodes=2, strategy="ddp")
    assert type(built.strategy.cluster_environment) is SLURMEnvironment
    assert (built.world_size, built.num_devices) == (4, 2)


@pytest.mark.parametrize(
    ("layout", "options", "fix"),
    [
        ({"tasks": 4}, {"devices": 2}, "--ntasks-per-node=2"),
        ({"tasks": 4, "nodes": 2}, {"devices": 2}, "num_nodes is 1, but the SLURM job has 2"),
        ({"tasks": 3, "nodes": 2}, {"num_nodes": 2}, "unevenly"),
        ({"tasks": 4, "nodes": 2, "srun": False}, {"num_nodes": 2, "devices": 2}, "srun --nodes=2 --ntasks-per-node=2"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(work, job, layout, options, fix):
    job(**layout)
    with pytest.raises(UserError, match=fix):
        trainer(work, **options)


def test_an_array_task_requeues_itself_alone(work, job, monkeypatch):
    work.write("bin/scontrol", '#!/bin/sh\necho "$@" > asked\n')
    (work.path / "bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(work.path / "bin"), prepend=":")
    job(tasks=1)
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "77")
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    requeue()
    assert (work.path / "asked").read_text() == "requeue 77_3\n"


@pytest.mark.parametrize(("name", "requeues"), [("SIGUSR1", True), ("SIGHUP", False)])
def test_a_signal_finishes_the_update_and_saves_before_any_requeue(work, job, monkeypatch, name, requeues):
    unbroken = work.fit(name="unbroken")
    work.write("bin/scontrol", '#!/bin/sh\necho "$@" run/checkpoints/step* > asked\n')
    (work.path / "bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(work.path / "bin"), prepend=":")
    job(tasks=1)
    handler = signal.getsignal(getattr(signal, name))
    with pytest.raises(Stopped, match="143"):
        work.fit(named("Signal", step=2, name=name), "--ckpt_path", "last")
    signal.signal(getattr(signal, name), handler)
    assert column(work.path / "run", "step") == [1, 2]
    asked = [path.read_text() for path in work.path.glob("asked")]
    assert asked == ["requeue 77 run/checkpoints/step-000002.ckpt\n"] * requeues
    assert_same_run(work.fit(None, "--ckpt_path", "last"), unbroken)
