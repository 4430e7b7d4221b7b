"""What the runs of release 0.1.0 left implicit about their data, spelled out as they are opened.

Nothing is written here: a run that is resumed writes the result down. `run.migrations` has all that needs no data.
`rules` is 1 for a run that began in run folder format 1, which read files and rows otherwise, and else 2.
"""

import codecs
import io
import json
import logging
import re
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xxhash

from ltune.config import Config, DataConfig, Source
from ltune.config.files import read_yaml
from ltune.config.schema import flatten, nest
from ltune.data.corpus import HELD_OUT
from ltune.data.reading.folders import suffix_of
from ltune.data.reading.reader import Reader
from ltune.data.reading.sources import DatasetTable, FileTable, Table, is_hub_id, open_tables
from ltune.data.reading.text_files import CHUNK, open_bytes
from ltune.data.split import count_held_out
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.hub import identify_adapter
from ltune.run.checkpoints import Resumed, open_checkpoint
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.migrations import FIRST_VERSION
from ltune.run.parent import read_prompts
from ltune.run.run import Run
from ltune.types import RowIndices

log = logging.getLogger(__name__)

_Part = Literal["train", "val"]
_PARTS: tuple[_Part, ...] = ("train", "val")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_TYPED_FILES = (".parquet", ".xlsx")


def _guessed_encoding(path: Path, rules: int) -> str | None:
    """Of a file that is not valid UTF-8: Windows-1252 if most of what is not ASCII is invalid."""
    with open_bytes(path) as file:
        if file.read(4).startswith(_BYTE_ORDER_MARKS):
            return None
    invalid = valid = 0
    with io.TextIOWrapper(open_bytes(path), "utf-8", "surrogateescape") as text:
        while chunk := text.read(CHUNK):
            count = len(re.findall("[\udc80-\udcff]", chunk))
            invalid, valid = invalid + count, valid + len(chunk) - len(chunk.encode("ascii", "ignore")) - count
    return None if not invalid else "cp1252" if invalid > valid or rules == 1 else "utf-8"


def _tables(entry: dict[str, Any], part: _Part, config: Config) -> list[Table]:
    """None at all where today's rules refuse the source."""
    with suppress(UserError):
        return open_tables(Source.parse(entry, f"data.{part}"), part, (), config)
    return []


def _with_split(entry: dict[str, Any], part: _Part, config: Config, rules: int) -> list[dict[str, Any]]:
    """A glob took all that it matched, and a folder its training files.

    Validation fell back to `test`, and then to a folder's files that are named for no split.
    """

    def names(split: str | None) -> list[str]:
        return [table.name for table in _tables(entry | {"split": split}, part, config)]

    path, on_hub = Path(entry["path"]).expanduser(), is_hub_id(entry["path"])
    if entry.get("split") or path.is_file() or (on_hub and part == "train"):
        return [entry]
    if (unasked := names(None)) and on_hub:
        return [entry]
    if rules == 1 and not on_hub and (everything := names("all")):  # it knew no splits among files
        return [entry if everything == unasked else entry | {"split": "all"}]
    of_folder = {"train": ["train"], "val": ["validation", "val", "dev", "test"]}[part]
    for split in ["test"] if on_hub else of_folder if path.is_dir() else ["all"]:
        if taken := names(split):
            return [entry if taken == unasked else entry | {"split": split}]
    if unasked or on_hub or part == "train":
        return [entry]
    training = names("train")
    return [entry | {"path": name} for name in names("all") if name not in training] or [entry]


def _with_encodings(entry: dict[str, Any], part: _Part, config: Config, rules: int) -> list[dict[str, Any]]:
    """A source has one encoding, so one whose files differ in theirs becomes a source for each file."""
    if entry.get("encoding") or is_hub_id(entry["path"]):
        return [entry]
    files = [table.path for table in _tables(entry, part, config) if isinstance(table, FileTable)]
    texts = [file for file in files if suffix_of(file) not in _TYPED_FILES]
    found = {file: _guessed_encoding(file, rules) for file in texts}
    if not any(encodings := set(found.values())):
        return [entry]
    if len(encodings) == 1:
        return [entry | {"encoding": encodings.pop()}]
    if entry.keys() & {"fraction", "max_examples", "weight"}:  # these count over all files, so no list says the same
        return [entry]
    return [entry | {"path": str(file), "split": None, "encoding": found.get(file)} for file in files]


def _entries(sources: Any) -> list[dict[str, Any]]:
    listed = sources if isinstance(sources, list) else [sources] if sources else []
    return [{"path": entry} if isinstance(entry, str) else entry for entry in listed]


def _spelled_out(config: Config, part: _Part, rules: int) -> Any:
    written = getattr(config.data, part)
    entries = _entries(written)
    with suppress(OSError, EOFError):  # reading the data will say what is wrong with it
        for spell_out in (_with_split, _with_encodings):
            entries = [spelled for entry in entries for spelled in spell_out(entry, part, config, rules)]
    return written if entries == _entries(written) else entries


def _rules_of(folder: RunFolder) -> int:
    with suppress(UserError, KeyError, TypeError):
        return read_yaml(folder.config)["data"].get("rules", 1)
    return 2


def spell_out_sources(config: Config, rules: int) -> Config:
    return replace(config, data=replace(config.data, **{part: _spelled_out(config, part, rules) for part in _PARTS}))


def with_explicit_sources(run: Run, config: Config) -> Config:
    """With the splits, files and encodings that were taken unasked."""
    if run.record.ltune_version != FIRST_VERSION:
        return config
    return spell_out_sources(config, _rules_of(run.folder))


def resumed_config(config: Config, resumed: Resumed) -> tuple[Config, Resumed]:
    """The config and the checkpoint's settings, alike and explicit in what the run has had all along."""
    if resumed.run["began_with"] != FIRST_VERSION:
        return config, resumed

    def unplaced(sources: Any) -> list[dict[str, Any]]:
        return [entry | {"path": Path(entry["path"]).name} for entry in _entries(sources)]

    settings = resumed.run["settings"]
    saved = nest({key: value for key, value in settings.items() if key.startswith("data.")})["data"]
    for part in _PARTS:
        explicit = _spelled_out(config, part, resumed.run.get("rules", 2))
        if unplaced(saved[part]) in (unplaced(getattr(config.data, part)), unplaced(explicit)):
            config = replace(config, data=replace(config.data, **{part: explicit}))
            settings = {key: value for key, value in settings.items() if not f"{key}.".startswith(f"data.{part}.")}
            settings |= flatten({f"data.{part}": explicit})
    if settings["optimizer.warmup_from_zero"]:  # which its config had no need to say
        config = replace(config, optimizer=replace(config.optimizer, warmup_from_zero=True))
    return config, replace(resumed, run=resumed.run | {"settings": settings})


def _encoder_fingerprint(data: DataModule, rules: int) -> str:
    encoder, options, identity = data.encoder, data.config.data, data.encoder.tokenizer.identity
    if rules == 1 and encoder.tokenizer.template_name in ("plain", "chatml"):
        identity[3] = identity[3].removeprefix("{{- bos_token }}")
    kinds = {"PassageEncoder": "llama2vec", "PairEncoder": "pairs", "LabelledEncoder": "labelled"}
    parts = [
        *(FIRST_VERSION if rules == 1 else [rules, options.ignore_keys], identity, encoder.date),
        *(data.config.tokenizer.chat_template_kwargs, sorted(encoder.model_stops), encoder.embeddings),
        *(kinds.get(type(encoder).__name__, "next_token"), options.remove_stop_words, options.system_prompt),
        *(options.cutoff_len, options.truncation, options.train_on, options.packing),
    ]
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def _stream_fingerprint(data: DataModule, written: DataConfig, rules: int) -> str:
    """It covers the sources' keys, as they were `written`. Of a transform it covered the file, and not yet the rows."""
    sources, options = [], data.config.data
    for reader, source in zip(data.readers("train"), written.sources("train"), strict=False):
        keys = {k: v for k, v in source.options.items() if v is not None or k not in ("encoding", "sheet", "weight")}
        tables = [t.fingerprint.rpartition(":")[0] if options.transform else t.fingerprint for t in reader.tables]
        sources.append([keys, tables])
    key = [sources, _encoder_fingerprint(data, rules), options.shuffle_buffer, options.max_train_examples]
    return xxhash.xxh3_128_hexdigest(json.dumps(key).encode())


def _recorded_rows(record: RunRecord, state: Literal["read", "dropped"]) -> int | None:
    """The printed summary is the only place that has these counts."""
    found = re.search(rf"^Rows .*?([\d,]+) {state}", "\n".join(record.data), re.MULTILINE)
    return int(found[1].replace(",", "")) if found else None


def _left_out(data: DataModule) -> int:
    return sum(data.train_set.dropped(number).total() for number in range(len(data.corpus.stores)))


def _drops_other_rows(data: DataModule, record: RunRecord) -> bool:
    held = sum(data.train_set.dropped(number)[HELD_OUT] for number in range(len(data.corpus.stores)))
    return _recorded_rows(record, "dropped") != _left_out(data) - held


def _drawn_rows(data: DataModule, folder: RunFolder, record: RunRecord | None) -> RowIndices:
    """They were drawn one by one, twins or not, from the rows that could be used."""
    rows, trial = data.corpus.distinct(), copy(data)
    count = count_held_out(data.config.data.val_size, len(rows))
    drawn = rows.only(np.random.default_rng([data.config.data_seed, 2]).permutation(len(rows)) < count).rows
    trial.restore_held_out(drawn)
    if record and _drops_other_rows(trial, record):
        # Other rows can be used today, so that draw is lost. What the run never trained on is still known.
        trained = read_prompts(folder.prompts)
        if trained is not None and 0 < rows.count_among(trained) < len(rows):
            return rows.only(~np.isin(rows.prompts, trained)).rows
    return drawn


def held_out_by(run: Run, data: DataModule) -> RowIndices:
    is_listed = run.record.ltune_version != FIRST_VERSION
    return run.record.held_out if is_listed else _drawn_rows(data, run.folder, run.record)


def held_out_before(resumed: Resumed, data: DataModule) -> RowIndices:
    listed = resumed.run["held_out"]
    return _drawn_rows(data, resumed.folder, resumed.record()) if listed is None else listed


def _has_typed_cells(reader: Reader, config: Config) -> bool:
    tables = open_tables(reader.source, "train", (), config)
    return any(isinstance(table, DatasetTable) or suffix_of(Path(table.name)) in _TYPED_FILES for table in tables)


def _has_other_tokens_today(data: DataModule) -> bool:
    tokenizer = data.encoder.tokenizer
    if tokenizer.template_name in ("plain", "chatml") and tokenizer.opening:
        return True
    rows = (json.dumps(row, ensure_ascii=False, default=str) for _, _, row, *_ in data.corpus.records(None))
    return any(marker in row for row in rows for marker in tokenizer.markers.values())


def _may_have_misread(data: DataModule, record: RunRecord, rules: int) -> bool:
    """Whether today's reading explains other tokens, rather than an edit. The run has no digest of its files.

    It misread typed cells (JSON, float32, merged ones), and differed in which of the same rows it could use. Format 1
    also gave a built-in template no BOS, and kept control tokens in text.
    """
    return _recorded_rows(record, "read") == len(data.train_set) + _left_out(data) and (
        (rules == 1 and _has_other_tokens_today(data))
        or _drops_other_rows(data, record)
        or any(_has_typed_cells(reader, data.config) for reader in data.readers("train"))
    )


def explains_other_tokens(run: Run, data: DataModule) -> bool:
    if run.record.ltune_version != FIRST_VERSION or not _may_have_misread(data, run.record, _rules_of(run.folder)):
        return False
    log.info(f"ltune {FIRST_VERSION} misread this data. The rows that it held out are read by today's rules.")
    return True


def resumed_fingerprint(resumed: Resumed, data: DataModule, written: DataConfig) -> tuple[str, bool]:
    """The data's, as the checkpoint's release made it, and whether a corrected misreading explains a difference."""
    if not (rules := resumed.run.get("rules")):
        return data.fingerprint, False
    if data.config.data.streaming:
        log.info(f"The stream goes on by today's rules, which correct what ltune {FIRST_VERSION} misread.")
        return _stream_fingerprint(data, written, rules), False
    record = resumed.record() if resumed.run["identity"]["data"] != data.fingerprint else None
    return data.fingerprint, bool(record and _may_have_misread(data, record, rules))


def uses_original_parent(run: Run) -> bool:
    """A run of format 1 has no copy of the adapter that it started from, so the original must be as it was."""
    adapter = run.config.model.adapter
    if run.record.format_version != 1 or not adapter:
        return False
    if last := run.folder.find_checkpoint():
        require(
            identify_adapter(run.config) == open_checkpoint(last)["ltune"]["run"]["identity"]["model"]["model.adapter"],
            f"{adapter.name_or_path} is gone, or is no longer the adapter that this run started from. "
            f"Point model.adapter in {run.folder.config} at that adapter.",
        )
    else:
        log.warning(f"Without a checkpoint, nothing tells whether {adapter.name_or_path} has changed since this run.")
    return True
