"""From a config to its objective, and to the encoder of that objective's rows."""

import pkgutil

from ltune import plugins
from ltune.config import Config
from ltune.config.parts import OBJECTIVES
from ltune.data.tokens.encode import Encoder
from ltune.objectives.objective import Objective


def objective_class(config: Config) -> type[Objective]:
    name = config.objective_part.name
    if name in OBJECTIVES:
        return pkgutil.resolve_name(OBJECTIVES[name].path)
    return plugins.find_subclass(name, "objective", Objective)


def build_objective(config: Config) -> Objective:
    return plugins.construct(objective_class(config), "objective", config.objective_part)


def encoder_class(config: Config) -> type[Encoder]:
    return objective_class(config).encoder(config.objective_part.arguments)


def build_encoder(config: Config) -> Encoder:
    return encoder_class(config)(config)
