"""A stored run's data, opened again: its tokenizer, the sources that it read, and the rows that it held out."""

import logging
from contextlib import suppress
from weakref import WeakKeyDictionary

from ltune.config import Config
from ltune.data.tokens.encode import Encoder
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.loading import migrations
from ltune.objectives.registry import build_encoder
from ltune.run.run import TRUST, Run

log = logging.getLogger(__name__)

_encoders = WeakKeyDictionary[Run, Encoder]()


def load_encoder(run: Run) -> Encoder:
    """With the tokenizer and the template that it was trained with. It is loaded once."""
    if run not in _encoders:
        for name, _ in run.record.tokenizer.items() - run.folder.tokenizer_digests().items():
            raise UserError(f"{run.folder.tokenizer / name} has changed since training. Restore it.")
        encoder = build_encoder(run.tuned_config)
        require(
            encoder.tokenizer.has_own_template or run.written.tokenizer.chat_template == "none",
            f"{run.folder.tokenizer} has lost its chat_template.jinja. Copy it back from {run.result}.",
        )
        _encoders[run] = encoder
    return _encoders[run]


def data_config(run: Run, tuned: bool = True) -> Config:
    """The run's config, for reading its own `data.train` and `data.val`."""
    return migrations.with_explicit_sources(run, run.tuned_config if tuned else run.config)


def restore_split(data: DataModule, run: Run) -> None:
    """Have `data`, whose sets are not yet built, hold out the rows that the run did."""
    if not data.config.data.val_size:
        return
    data.restore_held_out(migrations.held_out_by(run, data))
    require(
        data.fingerprint == run.record.data_fingerprint or migrations.explains_other_tokens(run, data),
        "The training data has changed since the run, so its held-out rows cannot be found again. "
        "Restore it, or give --data (to validate: --data.val).",
    )


def unchanged_data(run: Run) -> DataModule | None:
    """As ltune's own DataModule reads it, if that gives the tokens that the run was trained on."""
    with suppress(UserError):
        restore_split(data := DataModule(data_config(run)), run)
        return data if data.fingerprint == run.record.data_fingerprint else None
    return None


def explain_withheld(run: Run) -> None:
    """Before scoring: refuse where the rows would differ without the run's own code, and name a stand-in loss."""
    run.require_transform()
    if path := run.withheld.get("datamodule"):
        require(
            unchanged_data(run),
            f"This run's rows are read by {path}, which is not imported unasked, and ltune's own reader does not "
            f"find the rows that it trained on. {TRUST}",
        )
    if path := run.withheld.get("objective.rewards"):
        raise UserError(f"This run's rewards need {path}, which ltune does not call unasked. {TRUST}")
    if path := run.withheld.get("objective"):
        log.info(f"This run's objective, {path}, is not imported, so the loss here is next_token. {TRUST}")
