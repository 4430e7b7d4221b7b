"""Lightning's Trainer from the `trainer` section, with ltune's defaults."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.plugins import CheckpointIO, MixedPrecision, Precision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from ltune.config import Config
from ltune.errors import UserError, first_line, require
from ltune.model.load import check_attention
from ltune.model.precision import PRECISION_OF, choose_dtype
from ltune.model.sharding import check_shardable
from ltune.run.checkpoint_io import AtomicCheckpointIO
from ltune.run.fsdp import Fsdp
from ltune.run.progress import Progress

MODULE_OPTIONS: dict[str, Any] = {
    "accumulate_grad_batches": 1,
    "gradient_clip_val": 1.0,
    "gradient_clip_algorithm": "norm",
}
"""Keys of the `trainer` section that the Module takes, with their defaults."""


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [value] if value else []


def device_kind(accelerator: Any) -> torch.device:
    """The kind of device that `trainer.accelerator` will come to."""
    wants_gpu = accelerator in ("auto", "gpu", "cuda") or "CUDA" in type(accelerator).__name__
    return torch.device("cuda" if wants_gpu and torch.cuda.is_available() else "cpu")


def _strategy(choice: Any) -> Any:
    if choice == "fsdp":
        return Fsdp()
    name = choice if isinstance(choice, str) else type(choice).__name__
    require(
        "deepspeed" not in name.lower(),
        "trainer.strategy: DeepSpeed is not supported. Use fsdp to shard the model.",
    )
    require(
        choice in ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
        or type(choice) in (DDPStrategy, SingleDeviceStrategy, Fsdp),
        f"trainer.strategy: {name} is not supported. Use auto, ddp or fsdp.",
    )
    return choice


def build_trainer(config: Config, options: dict[str, Any], callbacks: list[Callback], root: Path | None) -> Trainer:
    """`root` is where loggers write by default. With None there is no default logger."""
    options = {key: value for key, value in options.items() if value is not None and key not in MODULE_OPTIONS}
    require(
        not options.get("overfit_batches"),
        "trainer.overfit_batches is not supported. Use data.max_train_examples with several epochs.",
    )
    if options.get("max_steps", -1) < 0:
        require(not config.data.streaming, "data.streaming needs trainer.max_steps: a stream's length is unknown.")
        require(
            options.setdefault("max_epochs", 1) >= 0,
            "The schedule needs an end. Set trainer.max_steps or trainer.max_epochs.",
        )

    device = device_kind(options.get("accelerator", "auto"))
    dtype = choose_dtype(config.model.dtype, options.pop("precision", None), device)
    check_attention(config.model, device, dtype)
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
    if dtype == torch.float16:  # by name, Lightning would swap it for bfloat16 on a CPU
        plugins.append(MixedPrecision("16-mixed", device.type))
    else:
        options["precision"] = PRECISION_OF[dtype]

    callbacks = [*_listed(options.get("callbacks")), *callbacks]
    if options.get("enable_progress_bar", True) and not any(isinstance(c, ProgressBar) for c in callbacks):
        callbacks.insert(0, Progress())
    folder = options.setdefault("default_root_dir", root)
    if options.get("logger", True) is True:
        logger = TensorBoardLogger if importlib.util.find_spec("tensorboard") else CSVLogger
        options["logger"] = logger(folder) if folder else False
    defaults: dict[str, Any] = {"log_every_n_steps": 1, "enable_model_summary": False, "num_sanity_val_steps": -1}
    fixed: dict[str, Any] = {"plugins": plugins, "callbacks": callbacks, "enable_checkpointing": root is not None}
    if not (config.data.val or config.data.val_size):
        fixed["limit_val_batches"] = 0
    try:
        return Trainer(**defaults | options | fixed)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise UserError(f"trainer: {first_line(error)}") from None
