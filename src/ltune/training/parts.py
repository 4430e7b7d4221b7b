"""The Module and the DataModule of a config, ltune's or the user's, and the checks of them that need no weights."""

import logging
from contextlib import nullcontext
from typing import Any

import torch

from ltune import plugins
from ltune.config import Config
from ltune.config.parts import Part, is_path
from ltune.datamodule import DataModule
from ltune.model.loading.adapter import check_readable
from ltune.model.optimizers import dry_run_optimizer
from ltune.training.module import TRAINER_KEYS, Module
from ltune.training.optim.schedules import build_schedule

log = logging.getLogger(__name__)


def build_data(config: Config) -> DataModule:
    return plugins.build("datamodule", config.datamodule, DataModule, config)


def build_module(config: Config, trainer_options: dict[str, Any]) -> Module:
    """Keys of the `trainer` section that are set reach a subclass too, whatever its constructor takes."""
    given = {key: trainer_options.get(key, default) for key, default in TRAINER_KEYS.items()}
    given["gradient_clip_algorithm"] = given["gradient_clip_algorithm"] or "norm"
    if config.module is None:
        return Module(config, **given)
    module = plugins.build("module", config.module, Module, config)
    module.configure_update(
        **{key: getattr(module, key) if value == TRAINER_KEYS[key] else value for key, value in given.items()}
    )
    return module


def check_parts(module: Module, data: DataModule, device: torch.device, dtype: torch.dtype) -> None:
    """Each part is tried on a little made-up input."""
    config, terms = module.config, module.terms
    with (
        plugins.blaming("datamodule", Part.parse(config.datamodule, "datamodule").name)
        if config.datamodule
        else nullcontext()
    ):
        data.prepare_data()
    data.check()
    build_schedule(config.optimizer, 1_000_000)
    if is_path(name := config.objective_part.name):
        terms.dry_run(name, [data.first_example], data.vocabulary.size)
    if (usual := terms.objective.learning_rate) and config.optimizer.peak > 20 * usual:
        log.warning(f"optimizer.lr is {config.optimizer.lr:g}, and {name} usually wants {usual:g} to {2 * usual:g}.")
    skeleton = module.skeleton(data.vocabulary, dtype)
    check_readable(skeleton.model)
    dry_run_optimizer(config.optimizer, list(skeleton.trainable().values()), device)
