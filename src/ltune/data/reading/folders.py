"""Which files a path, a folder or a glob means."""

import glob
import logging
import re
from collections.abc import Callable
from pathlib import Path

from ltune.config import Source
from ltune.data.reading.rows import source_line
from ltune.data.reading.text_files import COMPRESSIONS
from ltune.errors import UserError, did_you_mean, require
from ltune.images import pictures

log = logging.getLogger(__name__)

JSON, CSV = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
SUFFIXES = (*JSON, *CSV, ".txt", ".parquet", ".xlsx")
_FORMATS = f"ltune reads {', '.join(SUFFIXES)}, and text packed as {', '.join(COMPRESSIONS)}"
_SPLITS = {"train": "train|training", "validation": "validation|valid|dev|val", "test": "test|testing|eval|evaluation"}
"""As the datasets library tells them: a word in a file's or a folder's name, set off by one of -._ or a digit."""
_OWN_SPLITS = {"train": "train", "val": "validation"}
_OTHER_TABLES = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".feather", ".avro", ".orc")
"""Beside data files, these most likely hold more of the data."""
_IMAGES = (*pictures.SUFFIXES, ".heic", ".heif", ".jfif")
"""One that cannot be read is a bad row, and is not left out in silence."""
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


def with_split(source: Source, split: str) -> str:
    return source_line(source.path, subset=source.subset, revision=source.revision, split=split)


def _of_split(source: Source, part: str, splits: dict[Path, str | None]) -> list[Path]:
    asked, present = source.split or _OWN_SPLITS[part], sorted(set(filter(None, splits.values())))
    if asked == "all":
        return list(splits)
    if not any(re.fullmatch(words, asked) for words in _SPLITS.values()):  # such as train_sft
        files = [path for path in splits if re.search(rf"(^|[-._ /]){re.escape(asked)}[-._ /0-9]", path.as_posix())]
        require(files, f"data.{part}: no file in {source.path} is named for the split {asked}. Check the spelling.")
        return files
    wanted = _split_of(Path(asked))
    named, unnamed = ([path for path, found in splits.items() if found == split] for split in (wanted, None))
    if named and unnamed and wanted == "train" and not source.split:
        raise UserError(
            f"data.{part}: {source.path} has files that are named for training, and others that are named for no "
            f"split: {some_of(list(map(str, unnamed)))}. List the files to train on, or leave those out:\n"
            f"  {with_split(source, 'train')}"
        )
    if named or (unnamed and (wanted == "train" or not (present or source.split))):
        return named or unnamed
    choice = "test" if "test" in present and part == "val" else next(iter(present), "train")
    raise UserError(
        f"data.{part}: {source.path} has no files of the split {wanted}. It has: {', '.join(present) or 'none'}. "
        f"Name a file, or choose one, as in {with_split(source, choice)}."
    )


def _refuse_other_splits(source: Source, part: str, pattern: str, splits: dict[Path, str | None]) -> None:
    """A glob takes the files of another split only if it names that split, as `test-*.csv` does."""
    allowed = {None, _OWN_SPLITS[part], _split_of(Path(re.sub(r"[*?\[\]]", "-", pattern)))}
    if others := [str(path) for path, split in splits.items() if split not in allowed]:
        raise UserError(
            f"data.{part}: {source.path} matches files that are named for another split: {some_of(others)}. "
            f"Leave them out with\n  {with_split(source, _OWN_SPLITS[part])}\n"
            f"or take them with\n  {with_split(source, 'all')}"
        )


def _split_folder(image: Path) -> Path | None:
    """Above its class's folder, since a class may well be named train."""
    return next((folder for folder in reversed(image.parents[1:-1]) if _split_of(folder)), None)


def _labelled(source: Source, part: str, images: list[Path]) -> tuple[Path, dict[Path, str]]:
    root, tops = source.local_path, {file: _split_folder(file) or Path(file.parts[0]) for file in images}
    splits = {top: _split_of(top) for top in set(tops.values())}
    if not (any(map(_split_folder, images)) or all(splits.values())):
        require(source.split in (None, "all"), f"data.{part}: {source.path} has no splits. Remove `split`.")
        require(
            not all(_split_of(Path(file.parent.name)) for file in images),
            f"data.{part}: {source.path} has its splits inside its classes, as in {images[0]}. An image's label is the "
            "folder that holds it, so turn that around, as in train/pear/1.jpg.",
        )
        return root, {file: file.parent.name for file in images}
    chosen = set(_of_split(source, part, dict(sorted(splits.items()))))
    labels = {f: "" if f.parent == top and splits[top] else f.parent.name for f, top in tops.items() if top in chosen}
    if len(chosen) > 1 or not (root / (top := chosen.pop())).is_dir():
        return root, labels
    return root / top, {file.relative_to(top): label for file, label in labels.items()}


def find_images(source: Source, part: str, can_see: Callable[[], bool]) -> tuple[Path, dict[Path, str]] | None:
    """If it is a folder of class folders, or of splits that have them: that folder, and its images' labels."""
    if not (root := source.local_path).is_dir():
        return None
    images, texts, others = list[Path](), list[str](), list[str]()
    for file in map(Path, glob.iglob("**/*", root_dir=root, recursive=True)):  # noqa: PTH207
        if "__MACOSX" in file.parts or not (root / file).is_file():
            continue
        if file.suffix.lower() in _IMAGES:
            images.append(file)
        elif not _is_data(file):
            others.append(str(file))
        elif suffix_of(file) == ".txt":
            texts.append(str(file))
        else:
            return None
    if texts and len(images) >= len(texts) and can_see():
        raise UserError(
            f"data.{part}: {source.path} holds images, and text files that cannot name them: {some_of(sorted(texts))}. "
            "For class folders, move the text files out. For captions, write a table with the columns image and "
            f"caption. For the text alone, name {Path(source.path, '**', '*.txt')}."
        )
    if texts or not images:
        return None
    if others:
        log.warning(f"{source.path}: left out of data.{part}: {some_of(sorted(others))}.")
    return _labelled(source, part, sorted(images))


def _is_data(file: Path) -> bool:
    return suffix_of(file) in SUFFIXES and not _ABOUT_THE_DATA.fullmatch(file.name.lower())


def find_files(source: Source, part: str) -> list[Path]:
    path = source.local_path
    if path.is_file():
        require(suffix_of(path) in SUFFIXES, f"data.{part}: {path} has an unknown format. {_FORMATS}.")
        require(not source.split, f"data.{part}: {source.path} is one file, and has no splits. Remove `split`.")
        return [path]
    if not (path.is_dir() or glob.has_magic(source.path)):
        neighbours = map(str, path.parent.iterdir()) if path.parent.is_dir() else ()
        raise UserError(f"data.{part}: there is no file {path}.{did_you_mean(str(path), neighbours)}")

    # A folder that exists is no pattern, though its name may have brackets.
    root = next(p for p in (path, *path.parents) if p.is_dir())
    pattern = "**/*" if root == path else str(path.relative_to(root))
    matches = map(Path, glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (it leaves out hidden files)
    found = sorted(match for match in matches if (root / match).is_file())
    files = [file for file in found if _is_data(file) and "__MACOSX" not in file.parts]
    require(files, f"data.{part}: {source.path} holds no data files. {_FORMATS}.")
    splits = {file: _split_of(file) for file in files}
    if source.split or root == path:
        files = _of_split(source, part, splits)
    else:
        _refuse_other_splits(source, part, pattern, splits)
    if not source.split and (unread := [str(f) for f in found if suffix_of(f) in _OTHER_TABLES]):
        raise UserError(
            f"data.{part}: {source.path} also holds tables of an unknown format: {some_of(unread)}. {_FORMATS}. "
            "Convert them, or name the files to read."
        )
    of_rows = () if all(suffix_of(file) == ".txt" for file in files) else _IMAGES
    if others := sorted(str(file) for file in set(found) - set(files) if file.suffix.lower() not in of_rows):
        log.warning(f"{source.path}: left out of data.{part}: {some_of(others)}.")
    return [root / file for file in files]


def some_of(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
