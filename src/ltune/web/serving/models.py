"""The models that are served, each under its id."""

import logging
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ltune.engine.grammars import Grammars
from ltune.engine.replies import Replies
from ltune.errors import require
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_fast
from ltune.loading.pretrained import has_base, open_model
from ltune.model.kernels.dense import Kept
from ltune.model.loading.sharing import SharedBases
from ltune.model.network import Network
from ltune.run.run import Run

log = logging.getLogger(__name__)

BASE = "base"


@dataclass(eq=False)
class Model:
    name: str
    run: Run
    network: Network = field(repr=False)
    max_length: int
    """Of a prompt and its answer together."""
    batch_length_limit: int | None = None
    """The network's own, which it does not know while an engine has it."""

    @cached_property
    def replies(self) -> Replies:
        return Replies(load_encoder(self.run))

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self.replies, self.network.vocabulary.stop_ids)

    def encode(self, text: str) -> list[int]:
        return load_encoder(self.run).tokenizer.encode_document(text)

    def decode(self, ids: list[int]) -> str:
        return load_encoder(self.run).tokenizer.decode(ids)


def open_runs(paths: list[str], trust_code: bool = False, quantization: str | None = None) -> dict[str, Run]:
    """By their ids: a folder's name, or a Hub id. It loads no weights."""
    runs = dict[str, Run]()
    for path in paths:
        run, is_folder = open_model(path, quantization, trust_code), Path(path).expanduser().exists()
        name = Path(os.path.normpath(Path.cwd() / path)).name if is_folder else path  # a link keeps its own name
        require(
            name not in (BASE, *runs),
            f"{path} would be served as {name}, and that id is taken. Rename the folder, or link to it by another.",
        )
        _ = load_encoder(run), run.checkpoint  # each says what the folder lacks
        runs[name] = run
    return runs


def load_models(runs: dict[str, Run], max_length: int) -> dict[str, Model]:
    """`base` is the first run before training, with that run's prompt."""
    (first_name, first), kept, bases = next(iter(runs.items())), Kept(), SharedBases()
    if len(runs) > 1 and has_base(first):
        log.info(f"{BASE} is the model that {first_name} started from, with that run's template and system prompt.")
    models = {}
    for name, run in (runs | {BASE: first} if has_base(first) else runs).items():
        network = load_fast(run, tuned=name != BASE, bases=bases)
        models[name] = Model(name, run, network, min(max_length, network.max_positions), network.batch_length_limit)
    for model in models.values():  # last, so that dense copies take no room that a model needs
        model.network.keep_dense(kept)
    return models
