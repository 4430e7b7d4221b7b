"""`kill -9` at random moments of a run that saves after every step."""

import multiprocessing
import random
import time

import torch

from ltune.cli.main import run
from tests.support.runs import assert_same_run, column


def kill_at_random(work, kills):
    """How many of the kills left a checkpoint that loads. Every other kill waits for a save to be under way."""
    options = {
        "checkpoint.every": 1,
        "optimizer.schedule": "constant",
        "optimizer.warmup_steps": 0,
        "model.lora": {"r": 64, "dropout": 0.1},
    }
    folder, chance, loadable, during_saves = work.path / "run", random.Random(0), 0, 0
    arguments = work.arguments(options | {"trainer.max_steps": 10**6}, "--ckpt_path", "last")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ltune.cli.fit", "transformers.models.llama.modeling_llama"])
    step = 0
    for number in range(kills):
        process = context.Process(target=run, args=(arguments,))
        process.start()

        def wait_for(condition, process=process):
            while not condition():
                assert process.is_alive()
                time.sleep(0.0005)

        wait_for(lambda step=step: any(int(path.stem[5:]) > step + 1 for path in folder.glob("checkpoints/step-*")))
        time.sleep(chance.uniform(0, 0.15))
        if number % 2:
            wait_for(lambda: any(folder.glob("checkpoints/.*.partial")))
        process.kill()
        process.join()
        during_saves += any(folder.glob("checkpoints/.*.partial"))
        step = torch.load(folder / "checkpoints/last.ckpt", weights_only=True)["global_step"]
        loadable += 1
    ending = options | {"trainer.max_steps": step + 2}
    work.fit(ending, "--ckpt_path", "last")
    assert_same_run(folder, work.fit(ending | {"checkpoint.every": 10**6}, name="unbroken"))
    work.write("kills.txt", f"{kills} kills, {during_saves} during a save, {len(column(folder, 'step'))} steps")
    return loadable
