"""The folder that is served: what lies inside it, its runs and its data files."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH207 (pathlib raises for text that cannot be a path)

import filecmp
import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from ltune.atomic import claimed, replacing
from ltune.config.files import dump_yaml
from ltune.config.schema import dotted
from ltune.config.values import read_flag
from ltune.data.reading.folders import SUFFIXES, suffix_of
from ltune.errors import UserError, require
from ltune.run.folder import RunFolder
from ltune.run.migrations import JOB_FILE
from ltune.run.status import is_held, read_status
from ltune.sweep.state import FILE as SWEEP_FILE

_DEPTH = 4
_LISTED_FILES = 200
_MARKS = {"run.json", "status.json", ".lock", JOB_FILE, SWEEP_FILE}
"""A run has the first once it trains. Before that, it has one of the others."""
_PATH_KEYS = re.compile(
    r"(.*\.)?(\w*name_or_path|cache_dir|readme|teacher)|data\.(train|val)(\.path)?|objective\.rewards\.model"
)


def argument(name: str) -> str:
    """A path that no parser takes for a flag."""
    return f"./{name}" if name.startswith("-") else name


def with_paths(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    """A config's values, with each text that may be a path changed. `change` gets its dotted key too."""
    if isinstance(value, dict):
        return {name: with_paths(item, change, dotted(key, str(name))) for name, item in value.items()}
    if isinstance(value, list):
        return [with_paths(item, change, key) for item in value]
    is_template = key == "tokenizer.chat_template" and str(value).endswith(".jinja")
    return change(key, value) if isinstance(value, str) and (is_template or _PATH_KEYS.fullmatch(key)) else value


def with_flag_paths(key: str, text: str, change: Callable[[str, str], str]) -> str:
    """The same for a flag's value."""
    with suppress(UserError):
        given = read_flag(key, text)
        if (value := with_paths(given, change, re.sub(r"\.\d+\b", "", key))) != given:
            return value if isinstance(value, str) else dump_yaml(value, inline=True).strip()
    return text


def is_free(folder: RunFolder) -> bool:
    """Whether a new run may take it: it holds nothing, or a start that failed."""
    if status := read_status(folder):
        is_begun = folder.holds_a_run() or (folder.path / SWEEP_FILE).exists()
        return not (status.is_active or is_held(folder.lock) or is_begun)
    return not folder.path.exists() or (folder.path.is_dir() and not any(folder.path.iterdir()))


def check_name(name: str) -> None:
    """Of a file that is about to be added."""
    require(name.lower() not in _MARKS, f"A folder that holds a {name} would pass for a run. Rename that file.")


def stem_of(path: Path) -> str:
    """Its name without the suffixes of a data file. Other dots belong to the name."""
    suffix = suffix_of(path)
    return path.name[: path.name.lower().rindex(suffix)] if suffix in SUFFIXES else path.name


def _numbered(place: Path) -> Iterator[Path]:
    suffixes = place.name.removeprefix(stem := stem_of(place))
    return chain([place], (place.with_name(f"{stem}-{n}{suffixes}") for n in count(2)))


def _takes_from(folder: Path, source: Path) -> bool:
    """Whether it is that folder, or a pattern for what lies in it."""
    return source == folder or (source.is_relative_to(folder) and glob.has_magic(source.relative_to(folder).parts[0]))


class Workspace:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().resolve()

    def holds(self, path: Path) -> bool:
        """Links are followed. Hidden files, where keys and tokens live, count as outside."""
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self.path) and not any(p.startswith(".") for p in real.relative_to(self.path).parts)

    def from_here(self, name: str) -> Path:
        return self.path / os.path.expanduser(name)

    def has(self, name: str) -> bool:
        """Whether any text, as a path from here, leads to something. That may be outside."""
        return os.path.exists(self.from_here(name))

    def has_file(self, name: str) -> bool:
        return os.path.isfile(self.from_here(name))

    def matches(self, name: str) -> Iterator[Path]:
        """All that a file's name, a folder or a pattern stands for."""
        name = os.path.expanduser(name)
        pattern = f"{glob.escape(name)}/**" if os.path.isdir(self.path / name) else name
        if os.path.isfile(self.path / name):
            yield self.path / name
        else:
            yield from (self.path / match for match in glob.iglob(pattern, root_dir=self.path, recursive=True))

    def locate(self, name: str, key: str) -> Path:
        """Where a path leads. If it is a folder or a pattern, all that it stands for must be inside."""
        require("\0" not in name, f"{key}: a path cannot hold a null character.")
        path = self.from_here(name)
        require(
            self.holds(path) and all(map(self.holds, self.matches(name))),
            f"{key}: {name} is outside {self.path}, hidden, or leads to such a file. "
            "Use one inside, or start `ltune ui` in a folder above it.",
        )
        return path

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def _walk(self) -> Iterator[tuple[Path, list[str], bool]]:
        """Each folder with its files, and whether it is a run."""
        for folder, folders, files in os.walk(self.path):
            path, is_run = Path(folder), not _MARKS.isdisjoint(files)
            is_deep = len(path.relative_to(self.path).parts) >= _DEPTH + (SWEEP_FILE in files)
            is_last = is_deep or "run.json" in files or "pyvenv.cfg" in files
            folders[:] = [] if is_last else sorted(name for name in folders if not name.startswith("."))
            yield path, files, is_run

    def runs(self) -> list[Path]:
        return [path for path, _, is_run in self._walk() if is_run]

    def run_place(self, name: str) -> Path:
        """Where a run of that name would lie, if it would be found there."""
        path = self.locate(name, "Name").resolve()
        above = path.relative_to(self.path).parents
        is_listed = len(above) <= _DEPTH and not any((self.path / folder / "run.json").exists() for folder in above)
        require(is_listed, f"{name} lies too deep, or inside another run, to be listed. Choose another.")
        return path

    def run(self, name: str) -> Path:
        path = self.path / name
        is_run = "\0" not in name and self.holds(path) and any(os.path.lexists(path / mark) for mark in _MARKS)
        require(is_run, f"There is no run {name} in {self.path}. It may have been moved or deleted.")
        return path.resolve()

    def _data(self) -> Iterator[Path]:
        """A folder in BEIR's layout is one source, and stands in for its files of grades."""
        for path, files, is_run in self._walk():
            if path.name == "qrels" and path != self.path:
                yield path.parent
            elif not is_run and "config.json" not in files:
                yield from (path / name for name in sorted(files) if suffix_of(Path(name)) in SUFFIXES)

    def data_files(self) -> list[str]:
        return [self.name_of(path) for path in islice(filter(self.holds, self._data()), _LISTED_FILES)]

    def place_for(self, name: str, inputs: list[Path], is_folder: bool = False) -> Path:
        """For data that is about to be added, in a folder where it does not become a part of any of the `inputs`."""
        name = re.sub(r"[\x00-\x1f*?\[\]{}]", "_", re.split(r"[/\\]", name)[-1]).lstrip(". ").rstrip()
        require(
            name if is_folder else suffix_of(Path(name)) in SUFFIXES,
            f"{name or 'That'} is not a data file. ltune reads {', '.join(SUFFIXES)}, and folders, also as a zip.",
        )
        check_name(name)
        require(name != "qrels", "qrels is a part of BEIR's layout. Upload the folder that holds it.")
        require(len(name.encode()) <= 200, "The file's name is longer than 200 bytes. Shorten it.")
        folders = chain([self.path / "data"], _numbered(self.path / "uploads"))
        folder = next(f for f in folders if not any(_takes_from(Path(os.path.realpath(f)), path) for path in inputs))
        require(self.holds(folder), f"{folder} leads outside {self.path}, so nothing is added.")
        return folder / name

    def add(self, source: Path, place: Path) -> str:
        """Returns its name here. A run may depend on a file that is there, so another of that name gets a number."""

        def is_a_copy(path: Path) -> bool:
            return self.holds(path) and path.is_file() and filecmp.cmp(path, source, shallow=False)

        with claimed(place):
            place = next(p for p in _numbered(place) if not os.path.lexists(p) or is_a_copy(p))
            if not place.exists():
                with replacing(place) as partial:
                    shutil.copyfile(source, partial)
        return self.name_of(place)

    def add_folder(self, source: Path, place: Path) -> str:
        """As `add` does, but it moves the folder."""
        with claimed(place):
            place = next(p for p in _numbered(place) if not os.path.lexists(p))
            shutil.move(source, place)
        return self.name_of(place)
