"""The Module and the DataModule of a config, ltune's or the user's, and the checks of them that need no weights."""

import logging
import math
from contextlib import nullcontext
from typing import Any

import torch

from ltune import plugins
from ltune.config import Config
from ltune.config.parts import Part, is_path
from ltune.datamodule import DataModule
from ltune.errors import require
from ltune.model.loading.adapter import check_readable
from ltune.model.optimizers import dry_run_optimizer
from ltune.objectives.objective import BatchObjective, Objective
from ltune.training.module import TRAINER_KEYS, Module
from ltune.training.optim.schedules import build_schedule
from ltune.types import Example

log = logging.getLogger(__name__)

_CHECKED_EXAMPLES = 20_000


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


def _some_examples(data: DataModule) -> list[Example]:
    """From all over both sets."""
    sets = filter(None, (None if data.config.data.streaming else data.train_set, data.val_set))
    spread = (corpus[n] for corpus in sets for n in range(0, len(corpus), math.ceil(len(corpus) / _CHECKED_EXAMPLES)))
    return [data.first_example, *spread]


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
    objective, name = terms.objective, config.objective_part.name
    if type(objective).check is not Objective.check:
        objective.check(_some_examples(data), data.encoder)
    if isinstance(objective, BatchObjective):
        objective.check_step_size(_some_examples(data), module.step_size)
    if teacher := module.companions(data, device, dtype).teacher:
        longest, limit = data.longest + objective.max_new_tokens, teacher.size.max_positions
        require(
            longest <= (limit or longest),
            f"objective.teacher has {limit} positions, and a row may have {longest} tokens. Lower data.cutoff_len.",
            "data.cutoff_len",
        )
    if is_path(name) and not (objective.max_new_tokens or teacher):  # which no made-up model can stand in for
        terms.dry_run(name, [data.first_example], data.vocabulary.size)
    if (usual := terms.objective.learning_rate) and config.optimizer.peak > 20 * usual:
        log.warning(f"optimizer.lr is {config.optimizer.lr:g}, and {name} usually wants {usual:g} to {2 * usual:g}.")
    skeleton = module.skeleton(data.vocabulary, dtype)
    check_readable(skeleton.model)
    dry_run_optimizer(config.optimizer, list(skeleton.trainable().values()), device)
