"""`kill -9` at random moments of a run that saves after every step."""

import random
import time

import psutil
import torch

from ltune.cli.main import run
from tests.support.processes import FORKS
from tests.support.runs import assert_same_run


def frozen_while(process, condition):
    """Whether the process is now stopped at a moment when the condition holds."""
    if not condition():
        return False
    process.suspend()
    while process.status() != psutil.STATUS_STOPPED:
        time.sleep(0.001)
    return condition() or process.resume()


def kill_at_random(work, kills):
    """Each kill must leave a later checkpoint than the one before, and the run must end as an unbroken one does.

    Every other kill comes while the process is frozen in the middle of a save. Returns how many did.
    """
    options = {
        "checkpoint.every": 1,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 0,
        "model.lora": {"r": 64, "dropout": 0.1},
    }
    folder, chance, during_saves = work.path / "run", random.Random(0), 0
    arguments = work.arguments(options | {"trainer.max_steps": 10**6}, "--ckpt_path", "last")
    step = 0

    def is_saving():
        return any(folder.glob("checkpoints/.step-*.partial"))

    for number in range(kills):
        process = FORKS.Process(target=run, args=(arguments,))
        process.start()

        def wait_for(condition, process=process):
            while not condition():
                assert process.is_alive()
                time.sleep(0.0005)

        wait_for(lambda step=step: any(int(path.stem[5:]) > step + 1 for path in folder.glob("checkpoints/step-*")))
        time.sleep(chance.uniform(0, 0.15))
        if number % 2:
            wait_for(lambda pid=process.pid: frozen_while(psutil.Process(pid), is_saving))
        process.kill()
        process.join()
        during_saves += is_saving()
        before, step = step, torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"]
        assert step > before
    ending = options | {"trainer.max_steps": step + 2}
    work.fit(ending, "--ckpt_path", "last")
    assert_same_run(folder, work.fit(ending | {"checkpoint.every": 10**6}, name="unbroken"))
    return during_saves
