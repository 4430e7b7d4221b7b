"""Which prompts a model has been trained on, in its own run and in those before it."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ltune.config import Config
from ltune.data.reading.sources import is_hub_id
from ltune.errors import UserError
from ltune.loading.data import unchanged_data
from ltune.run.folder import RunFolder
from ltune.run.parent import NO_PROMPTS, Prompts, from_copy, read_prompts
from ltune.run.run import Run


def _own_prompts(run: Run) -> Prompts | None:
    """A run that stored none is asked through its data, if that is at hand and as it was."""
    options, stored = run.written.data, read_prompts(run.folder.prompts)
    if stored is not None or options.streaming or any(is_hub_id(source.path) for source in options.sources("train")):
        return stored
    data = unchanged_data(run)
    return data.train_set.prompts if data else None


def inherited_prompts(config: Config, below: tuple[Path, ...] = ()) -> Prompts:
    """Those behind `model.adapter`, as far as a run folder tells. `below` are the runs that ask."""
    if not config.model.adapter:
        return NO_PROMPTS
    adapter = Path(config.model.adapter.name_or_path)
    if (copied := read_prompts(adapter / RunFolder(adapter).prompts.name)) is not None:
        return copied
    with suppress(UserError):
        if adapter == RunFolder(adapter.parent).adapter and adapter not in below:
            parent = Run(adapter.parent)
            own = _own_prompts(parent)
            earlier = inherited_prompts(from_copy(parent.written, parent.folder), (*below, adapter))
            return earlier if own is None else np.union1d(own, earlier)
    return NO_PROMPTS


def trained_prompts(run: Run) -> Prompts | None:
    """None if nothing is known."""
    own, inherited = _own_prompts(run), inherited_prompts(run.config)
    return np.union1d(own, inherited) if own is not None else inherited if len(inherited) else None
