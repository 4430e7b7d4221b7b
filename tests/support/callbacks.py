"""Callbacks that a test names in `trainer.callbacks`."""

import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from lightning import Callback

from ltune.errors import require
from ltune.model import network
from ltune.model.loading import sharding
from ltune.model.loading.sharding import local_tensor
from ltune.training.callbacks import checkpoints


def named(name, /, **arguments):
    return {"trainer.callbacks": [{"class_path": f"tests.support.callbacks.{name}", "init_args": arguments}]}


class Signal(Callback):
    """Sends this process a signal in the middle of an update."""

    def __init__(self, step: int, name: str = "SIGTERM", rank: int = 0, times: int = 1):
        self.step, self.number, self.rank, self.times = step, getattr(signal, name), rank, times

    def on_before_optimizer_step(self, trainer, *_):
        if trainer.global_step + 1 == self.step and trainer.global_rank == self.rank:
            for _ in range(self.times):
                os.kill(os.getpid(), self.number)


class FastClock(Callback):
    """Each update takes `minutes`, as far as checkpoints can tell. That of step `crash` fails."""

    def __init__(self, minutes: float = 60, crash: int = 0):
        self.minutes, self.crash = minutes, crash

    def on_before_optimizer_step(self, trainer, *_):
        require(trainer.global_step + 1 != self.crash, f"It crashed in step {self.crash}.")

    def on_fit_start(self, trainer, module):
        checkpoints.monotonic = lambda: 60 * self.minutes * trainer.global_step

    def on_fit_end(self, *_):
        checkpoints.monotonic = time.monotonic

    on_exception = on_fit_end


class Poison(Callback):
    def __init__(self, step: int):
        self.step = step

    def on_after_backward(self, trainer, module):
        if trainer.global_step + 1 == self.step:
            next(iter(module.network.trainable().values())).grad[0] = torch.inf


class LittleHostMemory(Callback):
    """Leaves room for one copy of the model, and writes down when each rank holds one."""

    def __init__(self, path: str):
        def noting(event, function):
            def noted(*args, **kwargs):
                with Path(path).open("a") as file:
                    print(event, os.environ["LOCAL_RANK"], file=file)
                return function(*args, **kwargs)

            return noted

        sharding.host_memory = SimpleNamespace(**vars(sharding.host_memory) | {"free": lambda: 0})
        network.load_base, sharding._shard = noting("load", network.load_base), noting("shard", sharding._shard)


class Spy(Callback):
    """Writes down what each rank held and was given."""

    def __init__(self, path: str):
        self.path, self.facts = path, {"training": []}

    def on_before_backward(self, trainer, module, loss):
        self.facts["training"].append(all(layer.training for layer in module.network.modules()))

    def on_train_end(self, trainer, module):
        network = module.network
        self.facts["elements"] = sum(local_tensor(p).numel() for p in network.parameters())
        self.facts["dtypes"] = sorted(
            {f"{'trained' if p.requires_grad else 'frozen'} {p.dtype}" for p in network.parameters()}
        )
        self.facts["frequencies"] = [str(b.dtype) for name, b in network.named_buffers() if name.endswith(".inv_freq")]
        self.facts["speed_ups"], self.facts["checkpointing"] = (
            sorted(network.speed_ups),
            network.checkpointing.layers,
        )
        Path(f"{self.path}.{trainer.global_rank}").write_text(json.dumps(self.facts))
