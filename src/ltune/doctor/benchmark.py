"""Speed and memory of the real `fit` on one device, on rows of random tokens."""

import shutil
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import torch

from ltune.config import CheckpointConfig, Config, DataConfig, ExportConfig, ModelConfig, SpeedConfig
from ltune.data.tokens.encode import Encoder
from ltune.doctor.flops import matmul_flops, necessary_work
from ltune.doctor.random_inputs import random_rows, write_model, write_rows
from ltune.doctor.shapes import NAMED
from ltune.doctor.trial import SPEED_UPS, Site
from ltune.model.device import PRECISION_OF
from ltune.run.metrics import read_metrics
from ltune.training.estimate import estimate
from ltune.training.job import Job


class Figures(NamedTuple):
    tokens_per_second: float
    peak_memory_bytes: int
    estimate_error: float
    """`ltune inspect`'s estimate against that peak. Above 0, it was too high."""
    matrix_rate: float
    """Operations a second in large matmuls."""
    share_of_matrix_rate: float
    first_loss: float
    plan: str


def random_config(site: Site, shape: str) -> Config:
    write_model(site.scratch / shape, NAMED[shape])
    return Config(ModelConfig(str(site.scratch / shape)), DataConfig("random rows"))


def _workload(site: Site, config: Config, steps: int) -> Config:
    """The config's model and optimizer, on a batch that fills this kind of device."""
    encoder, (rows, longest) = Encoder(config), (32, 1024) if site.hardware.has_own_memory else (4, 256)
    longest = min(longest, config.data.cutoff_len, encoder.max_positions or longest)
    tokens = random_rows(steps * rows, longest, words=len(encoder.tokenizer.library))
    data = DataConfig(
        write_rows(site.scratch / "benchmark.jsonl", tokens),
        global_batch_size=rows,
        micro_batch_tokens=config.data.micro_batch_tokens,
        micro_batch_size=config.data.micro_batch_size,
        cache_dir=str(site.scratch / "cache"),
    )
    unsaved = {"checkpoint": CheckpointConfig("never"), "export": ExportConfig(), "module": None, "datamodule": None}
    return replace(config, data=data, objective="next_token", output_dir=str(site.scratch / "timed"), **unsaved)  # type: ignore[arg-type]


def measure(site: Site, config: Config, fast: bool) -> Figures:
    """It needs a process of its own, since a peak cannot be reset on a CPU. The first update is not timed."""
    device, dtype, steps = site.device, getattr(torch, site.dtype), 5 if site.hardware.has_own_memory else 3
    config = _workload(site, config, steps)
    if not fast:
        config = replace(config, model=replace(config.model, speed=SpeedConfig(**dict.fromkeys(SPEED_UPS, False))))
    precision = PRECISION_OF[dtype]
    trainer = {"accelerator": device.type, "devices": 1, "precision": precision, "logger": False}
    job = Job(config, trainer, None, training=True)
    data = job.data
    parts = estimate(job.module, data, data.epochs(), device, precision).parts
    # On a GPU, the peak is what torch has allocated.
    expected = sum(size for part, size in parts.items() if part != "runtime" or not site.hardware.has_own_memory)
    shutil.rmtree(job.folder.path, ignore_errors=True)
    job.fit()
    first, *timed = read_metrics(job.folder.metrics)
    seconds, peak = sum(row["step_seconds"] for row in timed), int(timed[-1]["peak_memory_bytes"])
    work = necessary_work(job.module.skeleton(data.vocabulary, dtype), islice(data.epochs(), 1, None))
    flops, speed = matmul_flops(site.hardware, dtype), sum(row["tokens"] for row in timed) / seconds
    plan = str(job.module.learner.plan)
    return Figures(speed, peak, expected / peak - 1, flops, work / seconds / flops, first["train/loss"], plan)
