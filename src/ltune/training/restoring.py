"""From a checkpoint alone to the config and the network that it was saved with."""

import inspect
from dataclasses import astuple, replace
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ltune.config import Config
from ltune.config.files import parse_config
from ltune.config.parts import Part
from ltune.errors import require
from ltune.hub import identify_base
from ltune.model.hardware import hardware_of
from ltune.model.network import Network
from ltune.objectives.objective import Update
from ltune.types import Image, Sequence, Vocabulary


def saved_config(checkpoint: dict[str, Any], path: Path) -> Config:
    """Pinned to the base that was trained on, and to the run's own copy of the adapter that it started from."""
    run, values = checkpoint["ltune"].get("run"), checkpoint.get("hyper_parameters", {}).get("config")
    require(values, f"{path} does not hold its config. Pass it as `config`.")
    config = parse_config(values)
    if not run:
        return config
    model, base = config.model, run["identity"]["model"]["model.name_or_path"]
    if base.startswith("local-"):
        require(
            identify_base(config) == base,
            f"{model.name_or_path} is gone, or is no longer the model that {path} was trained on. "
            "Pass a `config` that names that model.",
        )
    else:
        model = replace(model, revision=base)
    if model.adapter and (copy := path.resolve().parent.with_name("parent")).is_dir():
        model = replace(model, adapter=replace(model.adapter, name_or_path=str(copy)))
    return replace(config, model=model)


def saved_network(checkpoint: dict[str, Any], path: Path, config: Config, device: torch.device) -> Network:
    """As training found it."""
    facts = checkpoint["ltune"]
    require("vocabulary" in facts, f"{path} needs its run folder. Put it back there.")
    dtype = torch.float32 if facts["dtype"] == "float32" else hardware_of(device).dtype
    return Network.load(config, Vocabulary.from_dict(facts["vocabulary"]), device, dtype)


def own_arguments(kind: type, config: Config, hyper_parameters: dict[str, Any]) -> dict[str, Any]:
    """What a subclass of the Module was made with, as far as `kind` takes it."""
    saved = hyper_parameters | (Part.parse(config.module, "module").arguments if config.module else {})
    return {name: saved[name] for name in (inspect.signature(kind).parameters.keys() & saved.keys()) - {"config"}}


def as_plain_update(update: Update) -> dict[str, Any]:
    """For a checkpoint between two updates on one batch. Its rollouts are of weights that are gone."""

    def plain(s: Sequence) -> list[Any]:
        extras = {name: [array.tolist(), array.dtype.name] for name, array in s.extras.items()}
        return [
            s.ids.tolist(),
            s.trained.tolist(),
            s.source,
            s.line,
            s.imitated,
            s.follows,
            extras,
            *map(astuple, s.images),
        ]

    figures = {name: {k: float(v) for k, v in getattr(update, name).items()} for name in ("counts", "sums", "logged")}
    return {"examples": [list(map(plain, example)) for example in update.examples], **figures}


def from_plain_update(values: dict[str, Any]) -> Update:
    def sequence(plain: list[Any]) -> Sequence:
        ids, trained, source, line, imitated, follows, extras, *images = plain
        arrays = {name: np.array(*array) for name, array in extras.items()}
        return Sequence(
            np.array(ids, np.int32),
            np.array(trained),
            source,
            line,
            imitated,
            follows,
            arrays,
            tuple(starmap(Image, images)),
        )

    examples = [tuple(map(sequence, example)) for example in values["examples"]]
    return Update(examples, values["counts"], values["sums"], values["logged"])
