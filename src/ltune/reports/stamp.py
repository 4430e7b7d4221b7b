"""`ltune.json` in an export: which weights it holds, and how its card read when ltune wrote it.

With it, an export can be written again without touching anything else that the folder holds.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from ltune.atomic import link, replacing, write_text
from ltune.errors import require
from ltune.reports.card import card_text, provenance
from ltune.run.folder import RunFolder
from ltune.run.loader import Run
from ltune.run.ownership import inputs_of, set_aside, spare_inputs

_STAMP, _CARD = "ltune.json", "README.md"
_OF_ANOTHER_EXPORT = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json|chat_template\.jinja"
)
"""What one export has and the next may lack. Left in place, these would be loaded instead."""


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _read(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads(_text(folder / _STAMP)))
    except (ValueError, TypeError):
        return {}


def is_export(folder: Path) -> bool:
    """The first release wrote no stamp."""
    return bool(_read(folder)) or " updates with ltune " in _text(folder / _CARD)


def is_current(run: Run, folder: Path) -> bool:
    """Whether an export holds the run's present weights."""
    if folder == run.result and not run.checkpoint:
        return True
    if stamp := _read(folder):
        return stamp.get("weights") == run.digest
    return run.record.format_version == 1 and provenance(run) in _text(folder / _CARD)


def is_edited(run: Run, folder: Path) -> bool:
    """Without a stamp, a card counts as edited if it has a line that ltune would not write."""
    text = _text(folder / _CARD)
    if stamp := _read(folder):
        return bool(text) and stamp.get("card") != xxhash.xxh3_64_hexdigest(text.encode())
    ours = card_text(run, whole_model=not (folder / "adapter_config.json").exists()).splitlines()
    added = set(text.splitlines()) - set(ours)
    return not all(any(line.startswith(f"{old} Training started from") for line in ours) for old in added)


def write_card(run: Run, folder: Path, whole_model: bool) -> None:
    write_text(folder / _CARD, card_text(run, whole_model, folder))
    stamp = {"weights": run.digest, "card": xxhash.xxh3_64_hexdigest(_text(folder / _CARD).encode())}
    write_text(folder / _STAMP, json.dumps(stamp) + "\n")


def check_place(run: Run, path: Path, is_result: bool) -> None:
    """An export never takes the place of an input, a run, or a part of one. `is_result`: it is what `fit` writes."""
    remedy = "Choose another --output."
    spare_inputs(path, inputs_of(run.written) | {run.folder.path: "the run"}, remedy)
    for place in (path, *path.parents):
        home = RunFolder(place.parent)
        is_part = home.record.exists() and place in {*home.parts} - {home.merged}
        require(not is_part or (is_result and path == run.result), f"{place} is part of a run. {remedy}")


@contextmanager
def replacing_export(run: Run, output: Path) -> Iterator[Path]:
    """As `replacing`. What a user has put in the earlier export, or edited in its card, moves to the new one."""
    with replacing(output) as partial:
        yield partial
        for weights in partial.glob("*.safetensors"):  # the library leaves them readable by their owner alone
            weights.chmod(partial.stat().st_mode & 0o666)
        if not output.is_dir():
            return
        if is_edited(run, output):
            set_aside(output / _CARD, partial)
        for old in output.iterdir():
            new = partial / old.name
            if new.exists() or _OF_ANOTHER_EXPORT.fullmatch(old.name):
                continue
            if old.is_symlink():
                new.symlink_to(old.readlink())
            elif old.is_dir():
                shutil.copytree(old, new, symlinks=True, copy_function=lambda a, b: link(Path(a), Path(b)))
            else:
                link(old, new)
