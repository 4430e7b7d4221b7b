"""The fraction of an update that is spent outside the model's forward and backward passes.

python benchmarks/step_loop.py DATA_FOLDER [gsm8k] [banking77] [c4]

That is the loader, Lightning's loop, splitting into micro-batches, clipping, the optimizer, logs and the progress bar.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from lightning import Callback, Trainer
from workloads import DEVICE, MODEL, make_config

import ltune
from ltune.run.metrics import read_metrics


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


class PassTimer(Callback):
    """Each update's seconds from the start of a forward pass to the end of its backward pass."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = defaultdict(float)
        self._started = 0.0

    def on_train_start(self, trainer: Trainer, module: ltune.Module) -> None:
        module.network.register_forward_pre_hook(self._start)

    def _start(self, *_: object) -> None:
        self._started = now()

    def on_after_backward(self, trainer: Trainer, module: ltune.Module) -> None:
        self.seconds[trainer.global_step] += now() - self._started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("workloads", nargs="*", default=["gsm8k"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=3, help="Timed updates.")
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as output:
            config, passes = replace(make_config(name, options.data, options.model), output_dir=output), PassTimer()
            ltune.fit(config, max_steps=options.steps + 1, devices=1, callbacks=[passes])
            total = sum(row["step_seconds"] for row in read_metrics(Path(output, "metrics.csv"))[1:])
        outside = total - sum(seconds for step, seconds in passes.seconds.items() if step)
        print(f"{name}: {1000 * outside / options.steps:.0f} ms of each update, which is {outside / total:.2%}")


if __name__ == "__main__":
    main()
