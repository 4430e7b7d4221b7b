"""Lightning's Trainer from the `trainer` section, with ltune's defaults."""

import logging
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.accelerators import CPUAccelerator, CUDAAccelerator, MPSAccelerator
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint, ProgressBar, Timer
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import ClusterEnvironment
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from ltune.config import CheckpointConfig, Config
from ltune.config.length import count_steps
from ltune.errors import UserError, first_line, require
from ltune.model.device import PRECISION_OF, choose_dtype
from ltune.model.hardware import HOST, Mps, default_device, hardware_of
from ltune.model.loading.base import check_attention
from ltune.model.loading.sharding import check_shardable
from ltune.reports.results import KnownScores
from ltune.training.callbacks.metrics import score_names
from ltune.training.callbacks.progress import Progress
from ltune.training.checkpoint_io import AtomicCheckpointIO
from ltune.training.distributed import slurm
from ltune.training.distributed.fsdp import Fsdp
from ltune.training.loggers import build_loggers
from ltune.training.module import TRAINER_KEYS, Module
from ltune.training.monitor import Monitor

log = logging.getLogger(__name__)


def plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those that are not objects, and so can be written down."""
    return {key: value for key, value in options.items() if isinstance(value, int | float | str | None)}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def device_kind(accelerator: Any) -> torch.device:
    """The kind of device that `trainer.accelerator` will come to."""
    wants_gpu = accelerator in ("auto", "gpu", "cuda") or "CUDA" in type(accelerator).__name__
    device = default_device() if wants_gpu else HOST
    wants_mps = accelerator in ("gpu", "mps") or isinstance(accelerator, MPSAccelerator)
    return torch.device("mps") if device == HOST and wants_mps and MPSAccelerator.is_available() else device


def _check_mps(strategy: Any) -> None:
    require(strategy == "auto", "trainer.strategy: MPS is one device. Set it to auto.")
    log.warning("ltune has never run on MPS. `ltune doctor --config` with this config checks that it trains correctly.")


def _strategy(choice: Any) -> Any:
    if choice == "fsdp":
        return Fsdp()
    name = choice if isinstance(choice, str) else type(choice).__name__
    require(
        "deepspeed" not in name.lower(), "trainer.strategy: DeepSpeed is not supported. Use fsdp to shard the model."
    )
    require(
        choice in ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
        or type(choice) in (DDPStrategy, SingleDeviceStrategy, Fsdp),
        f"trainer.strategy: {name} is not supported. Use auto, ddp or fsdp.",
    )
    return choice


def check_monitors(trainer: Trainer, module: Module, task_score: str | None, known: KnownScores) -> None:
    """Lightning would find a wrong name only when it first needs the value, an epoch into the run."""
    data, callbacks = module.config.data, trainer.callbacks  # type: ignore[attr-defined]
    logged = ["lr", "grad_norm", "tokens", "step", "epoch", *score_names(module.terms, False)]
    logged += score_names(module.terms, True) if data.val or data.val_size else []
    logged += [task_score] if task_score else []
    options = module.config.checkpoint
    watchers = [callback for callback in callbacks if isinstance(callback, EarlyStopping | ModelCheckpoint)]
    followed = [(f"trainer.callbacks: {type(watcher).__name__} monitors", watcher.monitor) for watcher in watchers]
    if options.monitor != "auto":
        followed.append(("checkpoint.monitor is", options.monitor))
    # A module or callback of the user's own may log anything.
    if all(type(part).__module__.startswith(("lightning.", "ltune.")) for part in (module, *callbacks)):
        hint = "" if task_score else " A score of answers needs data.val_score."
        for who, name in followed:
            require(name in (None, *logged), f"{who} {name}, but this run logs {', '.join(logged)}.{hint}")
    mode = Monitor.of(
        options if options.monitor in ("auto", task_score) else CheckpointConfig(), task_score, known
    ).mode
    for watcher in watchers:  # whose mode is min unless it is given
        require(
            not task_score or watcher.monitor != task_score or watcher.mode == mode,
            f"trainer.callbacks: {type(watcher).__name__} seeks the {watcher.mode} of {task_score}, whose {mode} is "
            f"best. Give it mode: {mode}, or else set checkpoint.mode to {watcher.mode}.",
        )


def add_callbacks(trainer: Trainer, first: list[Callback], last: list[Callback]) -> None:
    """Around the user's. As Lightning has it, those that save checkpoints run after all others."""
    callbacks = [*first, *trainer.callbacks, *last]  # type: ignore[attr-defined]
    trainer.callbacks = sorted(callbacks, key=lambda callback: isinstance(callback, Checkpoint))  # type: ignore[attr-defined]


def build_trainer(config: Config, options: dict[str, Any], root: Path | None, run_id: str | None = None) -> Trainer:
    """With the user's callbacks. `root` is where loggers write by default."""
    options = {
        key: value
        for key, value in options.items()
        if key not in TRAINER_KEYS
        and (value is not None or key == "check_val_every_n_epoch")  # where null is no default
    }
    require(
        not options.get("overfit_batches"),
        "trainer.overfit_batches is not supported. Use data.max_train_examples with several epochs.",
    )
    for key in ("val_check_interval", "check_val_every_n_epoch", "num_nodes"):
        value = options.get(key)
        require(not isinstance(value, int | float) or value > 0, f"trainer.{key} must be above 0, not {value}.")
    for key in ("max_time", "val_check_interval"):
        if isinstance(value := options.get(key), str | dict):
            try:
                Timer(value, verbose=False)
            except (MisconfigurationException, TypeError):
                raise UserError(f"trainer.{key}: {value!r} is not a duration, such as 00:12:00:00.") from None
    if options.get("max_steps", -1) < 0:  # refuse a run with no end before the data is read
        count_steps(-1, options.setdefault("max_epochs", 1), None if config.data.streaming else 1)

    device = device_kind(options.setdefault("accelerator", "auto"))
    if options["accelerator"] == "auto":  # Lightning might choose MPS, which is there for those who ask for it
        options["accelerator"] = device.type
    dtype = choose_dtype(config.model.dtype, options.pop("precision", None), device)
    check_attention(config.model, hardware_of(device), dtype)
    require(
        hardware_of(device).has_8_bit_optimizers or "bit" not in config.optimizer.name,
        f"optimizer.name: bitsandbytes cannot run {config.optimizer.name} on {device.type.upper()}. Use adamw.",
    )
    if isinstance(hardware_of(device), Mps):
        _check_mps(options.get("strategy", "auto"))
    options["strategy"] = _strategy(options.get("strategy", "auto"))
    if isinstance(options["strategy"], Fsdp):
        check_shardable(config, dtype)

    plugins = _listed(options.get("plugins"))
    require(
        not any(isinstance(plugin, Precision) for plugin in plugins),
        "trainer.plugins: use trainer.precision and model.quantization instead of a precision plugin.",
    )
    if not any(isinstance(plugin, CheckpointIO) for plugin in plugins):
        plugins.append(AtomicCheckpointIO())
    if not any(isinstance(plugin, ClusterEnvironment) for plugin in plugins):
        cluster, options["devices"] = slurm.placement(options.get("devices", "auto"), options.get("num_nodes", 1))
        plugins += [cluster] if cluster else []
    if dtype == torch.float16:  # by name, Lightning would swap it for bfloat16 on a CPU
        plugins.append(MixedPrecision("16-mixed", device.type))
    else:
        options["precision"] = PRECISION_OF[dtype]

    callbacks = _listed(options.get("callbacks"))
    if options.get("enable_progress_bar", True) and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.insert(0, Progress())
    folder = options.setdefault("default_root_dir", root)
    options["logger"] = build_loggers(options.get("logger", True), folder, run_id)
    defaults: dict[str, Any] = {"log_every_n_steps": 1, "enable_model_summary": False, "num_sanity_val_steps": -1}
    fixed: dict[str, Any] = {
        "plugins": plugins,
        "callbacks": callbacks,
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
    }
    if isinstance(options["strategy"], Fsdp):
        fixed["inference_mode"] = False  # FSDP reads version counters, which inference tensors lack
    if not (config.data.val or config.data.val_size):
        fixed["limit_val_batches"] = 0
    try:
        trainer = Trainer(**defaults | options | fixed)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"trainer: {first_line(error)}") from None
    require(
        isinstance(trainer.accelerator, CPUAccelerator | CUDAAccelerator | MPSAccelerator),
        "trainer.accelerator: ltune trains on CUDA, ROCm, MPS and CPUs. Set it to auto.",
    )
    require(
        not (trainer.strategy.launcher and trainer.strategy.launcher.is_interactive_compatible),
        "Several devices cannot be used from a notebook. Pass devices=1, or run `ltune fit` or a script.",
    )
    return trainer
