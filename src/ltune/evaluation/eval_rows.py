"""The rows that an evaluation scores: those that the model has not been trained on, and counts of the others."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ltune import plugins
from ltune.config import Config, Source
from ltune.config.data import Sources
from ltune.config.files import with_absolute_paths
from ltune.data.corpus import Corpus
from ltune.data.reading.reader import Reader
from ltune.data.retrieval.beir import is_beir, splits_of
from ltune.data.retrieval.frames import EmbeddingEncoder
from ltune.data.shapes.references import listed, opens_a_list
from ltune.datamodule import DataModule
from ltune.errors import UserError, given_as, require
from ltune.loading.data import data_config, explain_withheld, load_encoder, restore_split
from ltune.loading.lineage import trained_prompts
from ltune.reports.results import NOT_SAMPLED
from ltune.reports.summary import dropped_rows
from ltune.run.ownership import inputs_of, spare_inputs
from ltune.run.run import Run
from ltune.scores.overlap import are_sentences

log = logging.getLogger(__name__)

_TRAINED_ON, _CAPPED = "trained on", "over max_val_examples"


def data_module(run: Run, config: Config) -> DataModule:
    """With the run's own held-out rows."""
    load_encoder(run)  # which checks the run's tokenizer
    data = plugins.build("datamodule", config.datamodule, DataModule, config)
    restore_split(data, run)
    return data


class OpenedData(NamedTuple):
    module: DataModule
    """Its validation set is what is scored."""
    has_own_shape: bool = False
    """Whether the run's columns, transform or objective did not fit the rows, which were read without them."""


def _with_val(config: Config, **changes: Any) -> Config:
    """With these changes to each source of `data.val`."""
    sources: list[Any] = [asdict(replace(source, **changes)) for source in config.data.sources("val")]
    return replace(config, data=replace(config.data, val=sources))


def _val_readers(config: Config) -> list[Reader]:
    """They have found their shapes."""
    readers = DataModule(_with_val(config, lists="json")).readers("val")
    _ = [reader.shape(table) for reader in readers for table in range(len(reader.tables))]
    return readers


@given_as("--data")
def _fitted(run: Run, config: Config) -> tuple[Config, list[Reader]]:
    """As the run reads its own rows, or else by the rows' own shape, with a next-token loss."""
    try:
        return config, _val_readers(config)
    except UserError as error:
        roles = "{query: A, positive: B}}'" if config.is_retriever else "{prompt: A, response: B}}', or {text: A}"
        hint = f"\nFor --data, name them like this: --data '{{path: FILE, columns: {roles}."
        fault = UserError(f"{error}{hint if error.key == 'data.columns' else ''}", error.key)
    options = replace(config.data, columns=None, transform=None, remove_stop_words=False, val_score_passages=None)
    if isinstance(load_encoder(run), EmbeddingEncoder) and not config.data.transform:
        options = replace(options, train_on="responses", truncation="right")
        with suppress(UserError):
            queries = replace(
                config, data=options, objective=config.objective if config.is_retriever else "contrastive"
            )
            return queries, _val_readers(queries)
    plain = replace(config, data=options, objective="next_token")
    try:
        readers = _val_readers(plain)
    except UserError:
        raise fault from None
    if config.is_retriever and not all(reader.shape(0).is_text for reader in readers):
        raise fault
    # Answers that skip a transform may be other ones than the model has learnt, which would pass for its mistakes.
    if config.data.transform and not (run.record.is_chat and all(reader.shape(0).is_text for reader in readers)):
        raise fault
    log.info(f"{readers[0].source.path} is not shaped like the run's rows, and is read as: {readers[0].shape(0)}")
    return plain, readers


def _trained_on_lists(run: Run) -> bool:
    """As far as its training data is still at hand."""
    with suppress(UserError):
        return DataModule(data_config(run)).trains_on_lists()
    return False


def _meaning_of_lists(run: Run, val: Reader) -> str:
    """A run's training tells whether it answers with lists. Of any other model, only sentences are references."""
    if not (items := [item for answer in val.first_answers(None) for item in listed(answer) or ()]):
        return "json"
    if trained := [text for is_trained, text in run.record.sample if is_trained]:
        are_references = not (opens_a_list(trained[-1]) or _trained_on_lists(run))
    else:
        are_references = are_sentences(items) and not any(item.startswith(("{", "[")) for item in items)
    meaning, other = ("several references", "json") if are_references else ("one answer in JSON", "references")
    log.info(f"A list in {val.source.path} is taken for {meaning}. If not: --data '{{path: FILE, lists: {other}}}'")
    return "references" if are_references else "json"


def open_data(run: Run, source: Sources | None, max_examples: int | None) -> OpenedData:
    """With the run's validation set, or else with `source`."""
    explain_withheld(run)
    config, has_own_shape = data_config(run), False
    options = config.data
    if source:
        columns = options.columns or options.sources("train")[0].columns
        if not isinstance(source, list) and is_beir(given := Source.parse(source, "--data")):
            split = given.split or ("test" if "test" in splits_of(given) else None)
            source, columns = asdict(replace(given, split=split)), None
        options = replace(options, val=source, val_size=0, columns=columns, max_val_examples=None, streaming=False)
        config = replace(config, data=options)
        spare_inputs(run.folder.predictions, inputs_of(with_absolute_paths(config)), "Give --data a copy of it.")
    if source and not config.datamodule:
        fitted, (first, *_) = _fitted(run, config)
        lists = fitted.data.sources("val")[0].lists or _meaning_of_lists(run, first)
        config, has_own_shape = _with_val(fitted, lists=lists), fitted is not config
    require(
        options.val or options.val_size,
        f"{run.folder.path} was trained without validation data. Give some with --data.",
    )
    if max_examples:  # `unseen_rows` draws the sample, unless there may be no end of rows to draw from
        limit = max_examples if options.streaming else None
        config = replace(config, data=replace(config.data, max_val_examples=limit))
    return OpenedData(data_module(run, config), has_own_shape)


def sample_of(corpus: Corpus, count: int | None, config: Config) -> Corpus:
    """So many prompts, each with all the rows that have it."""
    prompts = corpus.prompts
    firsts = corpus.only(np.isin(np.arange(len(corpus)), np.unique(prompts, return_index=True)[1]))
    if count is None or count >= len(firsts):
        return corpus
    return corpus.keep(np.isin(prompts, firsts.cap(count, "", config).prompts), _CAPPED)


def _left_out(corpus: Corpus, is_held_out: bool) -> dict[str, int]:
    """By their reasons. Of a training file, the rows that could not be read were never among those held out."""
    if is_held_out:
        counts = Counter({key: int(np.sum(corpus.left_out.get(key, 0))) for key in (_CAPPED, _TRAINED_ON)})
    else:
        counts = dropped_rows(corpus)
    return {NOT_SAMPLED if reason == _CAPPED else reason: count for reason, count in counts.items() if count}


def unseen_rows(run: Run, data: DataModule, max_examples: int | None) -> tuple[Corpus, dict[str, Any]]:
    """The validation set without the rows that were trained on, unless it has no others, and its description."""
    corpus, trained, is_held_out = data.given_val_set, trained_prompts(run), bool(data.config.data.val_size)
    assert corpus
    corpus = sample_of(corpus, max_examples, data.config)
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
