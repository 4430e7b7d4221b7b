"""One `ltune doctor`: the machine, then each check, then the benchmark."""

import gc
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ltune.config import Config
from ltune.doctor import benchmark, machine
from ltune.doctor.checks import all_checks, own_model
from ltune.doctor.findings import Check, Finding, examine, within
from ltune.doctor.trial import LIMITS, Site
from ltune.errors import Crashed, require
from ltune.hub import load_architecture
from ltune.model.device import choose_dtype
from ltune.model.hardware import HOST
from ltune.supervisor import Child
from ltune.training.distributed.slurm import device_count
from ltune.training.trainer import device_kind

_PATIENCE_SECONDS = 300
_OWN_MODEL = "the config's model"
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_")


def _site(scratch: Path, config: Config | None, trainer: dict[str, Any]) -> Site:
    accelerator = trainer.get("accelerator", "auto")
    device = device_kind(accelerator)
    require(
        accelerator in ("auto", "cpu") or device != HOST,
        f"trainer.accelerator is {accelerator}, and torch finds no such device. Set it to auto to check the CPU.",
    )
    asked = device_count(trainer.get("devices")) or 1
    devices = asked if device == HOST else torch.get_device_module(device).device_count()
    dtype = choose_dtype(config.model.dtype if config else "auto", trainer.get("precision"), device)
    return Site(scratch, device, devices, str(dtype).removeprefix("torch."))


def _on_one_thread(check: Check) -> str:
    """On small models, more threads only wait for each other, and for long when the cores are shared."""
    torch.set_num_threads(1)
    gc.freeze()  # each run collects garbage, and would search all the libraries' objects
    return check()


class Worker(Child):
    """A kernel can crash or hang, and after some CUDA errors every later call fails. Then a new process goes on."""

    def __init__(self, log: Path) -> None:
        # A check is no rank of the job that it runs in.
        super().__init__(log, variables={k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHERS)})
        self.log = log

    def examine(self, seconds: float | None, name: str, check: Check) -> Finding:
        started = time.perf_counter()
        try:
            finding = self.call(examine, name, check, timeout=seconds)
        except (Crashed, TimeoutError) as error:
            self.kill()
            detail = str(error) if isinstance(error, Crashed) else f"It hung for {seconds:g} seconds."
            printed = self.log.read_text(errors="replace")[-2000:]
            return Finding(name, "failed", detail, round(time.perf_counter() - started, 2), printed)
        if finding.status == "failed" and "CUDA" in str(finding.traceback):
            self.kill()
        return finding


class Doctor:
    """`config` and its `trainer` section choose the device and the dtype, and add a check of the config's own model."""

    def __init__(self, scratch: Path, worker: Worker, config: Config | None, trainer: dict[str, Any]) -> None:
        self._worker, self._config = worker, config
        worker.call(gc.set_threshold, 50_000)  # a third of the time of importing would go to collections
        self.site = worker.call(_site, scratch, config, trainer)
        self.versions, self.devices = machine.versions(), worker.call(machine.devices)
        self.checks: dict[str, Check] = {_OWN_MODEL: partial(own_model, self.site, config)} if config else {}
        self.checks |= {name: partial(_on_one_thread, check) for name, check in all_checks(self.site).items()}
        self.figures: dict[str, benchmark.Figures] = {}

    def check(self, name: str) -> Finding:
        """A real model may have to be downloaded first, so it gets all the time that it takes."""
        return self._worker.examine(None if name == _OWN_MODEL else _PATIENCE_SECONDS, name, self.checks[name])

    def benchmark(self, shape: str | None) -> Finding:
        """On random weights of a named shape, or else on the config's model. It fills `figures`."""
        return examine("benchmark", partial(self._benchmark, shape))

    def _benchmark(self, shape: str | None) -> str:
        config = benchmark.random_config(self.site, shape) if shape else self._config
        for path in ("fast", "plain"):
            self._worker.kill()
            self.figures[path] = self._worker.call(benchmark.measure, self.site, config, path == "fast")
        fast, plain = (figures.first_loss for figures in self.figures.values())
        has_dropout = config and config.model.lora and config.model.lora.dropout and config.model.adapter
        return (
            "both paths ran"
            if has_dropout
            else within(LIMITS[self.site.dtype], abs(fast / plain - 1), "the first loss")
        )


@contextmanager
def open_doctor(config: Config | None, trainer: dict[str, Any]) -> Iterator[Doctor]:
    if config:
        load_architecture(config.model)  # a misspelt name is said at once
    with tempfile.TemporaryDirectory(prefix="ltune-doctor-", ignore_cleanup_errors=True) as scratch:
        worker = Worker(Path(scratch, "log"))
        try:
            yield Doctor(Path(scratch), worker, config, trainer)
        finally:
            worker.kill()
