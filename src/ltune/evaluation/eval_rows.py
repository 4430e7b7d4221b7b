"""The rows that an evaluation scores: those that the model has not been trained on, and counts of the others."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from ltune import plugins
from ltune.config import Config
from ltune.config.data import Sources
from ltune.config.files import with_absolute_paths
from ltune.data.corpus import Corpus
from ltune.datamodule import DataModule
from ltune.errors import require
from ltune.loading.data import data_config, explain_withheld, load_encoder, restore_split
from ltune.loading.lineage import trained_prompts
from ltune.reports.results import NOT_SAMPLED
from ltune.reports.summary import dropped_rows
from ltune.run.ownership import inputs_of, spare_inputs
from ltune.run.run import Run

_TRAINED_ON, _CAPPED = "trained on", "over max_val_examples"


def data_module(run: Run, config: Config) -> DataModule:
    """With the run's own held-out rows."""
    load_encoder(run)  # which checks the run's tokenizer
    data = plugins.build("datamodule", config.datamodule, DataModule, config)
    restore_split(data, run)
    return data


def open_data(run: Run, source: Sources | None, max_examples: int | None) -> DataModule:
    """Its validation set is the run's, or else `source`."""
    explain_withheld(run)
    config = data_config(run)
    options = config.data
    if source:
        columns = options.columns or options.sources("train")[0].columns
        options = replace(options, val=source, val_size=0, columns=columns, max_val_examples=None, streaming=False)
        config = replace(config, data=options)
        spare_inputs(run.folder.predictions, inputs_of(with_absolute_paths(config)), "Give --data a copy of it.")
    require(
        options.val or options.val_size,
        f"{run.folder.path} was trained without validation data. Give some with --data.",
    )
    config = replace(config, data=replace(options, max_val_examples=max_examples or options.max_val_examples))
    return data_module(run, config)


def _left_out(corpus: Corpus, is_held_out: bool) -> dict[str, int]:
    """By their reasons. Of a training file, the rows that could not be read were never among those held out."""
    if is_held_out:
        counts = Counter({key: int(np.sum(corpus.left_out.get(key, 0))) for key in (_CAPPED, _TRAINED_ON)})
    else:
        counts = dropped_rows(corpus)
    return {NOT_SAMPLED if reason == _CAPPED else reason: count for reason, count in counts.items() if count}


def unseen_rows(run: Run, data: DataModule) -> tuple[Corpus, dict[str, Any]]:
    """The validation set without the rows that were trained on, unless it has no others, and its description."""
    corpus, trained, is_held_out = data.given_val_set, trained_prompts(run), bool(data.config.data.val_size)
    assert corpus
    sample, trained_on = xxhash.xxh3_64_hexdigest(corpus.prompts.tobytes()), None
    if trained is not None:
        is_unseen = ~np.isin(corpus.prompts, trained)
        trained_on = 0 if is_unseen.any() else len(corpus)
        corpus = corpus if trained_on else corpus.keep(is_unseen, _TRAINED_ON)
    sources = [store.reader.source for store in corpus.stores]
    return corpus, {
        "data": [source.path for source in sources],
        "parts": [", ".join(filter(None, (source.subset, source.split, source.sheet))) for source in sources],
        "held_out": is_held_out,
        "sample": sample,
        "examples": len(corpus),
        "trained_on": trained_on,
        "left_out": _left_out(corpus, is_held_out),
    }
