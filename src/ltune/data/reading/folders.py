"""Which files a path, a folder or a glob means."""

import glob
import logging
import re
from pathlib import Path

from ltune.config import Source
from ltune.data.reading.text_files import COMPRESSIONS
from ltune.errors import UserError, did_you_mean, require

log = logging.getLogger(__name__)

JSON, CSV = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*JSON, *CSV, ".txt", ".parquet", ".xlsx")
_FORMATS = f"ltune reads {', '.join(SUFFIXES)}, and text packed as {', '.join(COMPRESSIONS)}"
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
"""As the datasets library tells them: a word in a file's or a folder's name, set off by one of -._ or a digit."""
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[sc]e|copying|notice|changelog|citation)([-._ ].*)?\.txt|requirements\.txt|~\$.*|"
    r"(config|dataset_infos?|dataset_dict)\.json"
)


def suffix_of(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def _split_of(relative: Path) -> str | None:
    for part in relative.parts:
        for split, words in _SPLITS.items():
            if re.search(rf"(^|[-._ 0-9])({words})([-._ 0-9]|$)", part.lower()):
                return split
    return None


def _of_split(source: Source, part: str, splits: dict[Path, str | None]) -> list[Path]:
    asked, present = source.split, sorted(set(filter(None, splits.values())))
    if asked and not any(re.fullmatch(words, asked) for words in _SPLITS.values()):  # such as train_sft
        files = [path for path in splits if re.search(rf"(^|[-._ /]){re.escape(asked)}[-._ /0-9]", path.as_posix())]
        require(files, f"data.{part}: no file in {source.path} is named for the split {asked}. Check the spelling.")
        return files
    wanted = ["validation", "test", None] if part == "val" else ["train", None]
    if asked:
        wanted = ["train", None] if _split_of(Path(asked)) == "train" else [_split_of(Path(asked))]
    for split in wanted:
        if files := [path for path, found in splits.items() if found == split]:
            return files
    raise UserError(
        f"data.{part}: {source.path} has no files of the split {wanted[0]}. It has: {', '.join(present) or 'none'}. "
        f"Name a file, or choose one, as in {{path: {source.path}, split: {next(iter(present), 'train')}}}."
    )


def find_files(source: Source, part: str, rules: int) -> list[Path]:
    path = Path(source.path).expanduser()
    no_split = f"data.{part}: only a folder has splits, and {source.path} is not one. Remove `split`."
    if path.is_file():
        require(suffix_of(path) in SUFFIXES, f"data.{part}: {path} has an unknown format. {_FORMATS}.")
        require(not source.split, no_split)
        return [path]
    if not (path.is_dir() or glob.has_magic(source.path)):
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise UserError(f"data.{part}: there is no file {path}.{did_you_mean(str(path), neighbours)}")

    # A folder that exists is no pattern, though its name may have brackets.
    root = next(
        p for p in (path, *path.parents) if p.is_dir() and (rules > 1 or p == path or not glob.has_magic(str(p)))
    )
    pattern = "**/*" if root == path else str(path.relative_to(root))
    matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (it leaves out hidden files)
    found = sorted(match for match in matches if (root / match).is_file())
    files = [file for file in found if suffix_of(file) in SUFFIXES]
    if rules == 1:
        files = [f for f in files if f.suffix.lower() not in (".xlsx", ".bz2", ".xz", ".zst")]
    else:
        files = [f for f in files if not _ABOUT_THE_DATA.fullmatch(f.name.lower()) and "__MACOSX" not in f.parts]
    require(files, f"data.{part}: {source.path} holds no data files. {_FORMATS}.")
    splits = {file: _split_of(file) for file in files}
    if root == path and rules > 1:
        files = _of_split(source, part, splits)
    else:
        require(not source.split, no_split)
        if len(set(splits.values())) > 1 and {"validation", "test"} & set(splits.values()) and part == "train":
            log.warning(f"{source.path} also matches files that are named for testing or validation.")
    if others := sorted(map(str, set(found) - set(files))):
        log.warning(f"{source.path}: left out of data.{part}: {some_of(others)}.")
    return [root / file for file in files]


def some_of(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
