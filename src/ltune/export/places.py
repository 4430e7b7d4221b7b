"""Where an export may go, and how it takes an earlier one's place without touching anything else in that folder."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ltune.atomic import link, replacing
from ltune.errors import require
from ltune.export.contents import MODEL_FILE
from ltune.reports.card import is_edited
from ltune.run.folder import RunFolder
from ltune.run.ownership import inputs_of, set_aside, spare_inputs
from ltune.run.run import Run
from ltune.run.stamp import CARD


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
        for weights in partial.rglob("*.safetensors"):  # the library leaves them readable by their owner alone
            weights.chmod(partial.stat().st_mode & 0o666)
        if not output.is_dir():
            return
        if is_edited(run, output):
            set_aside(output / CARD, partial)
        for old in output.iterdir():
            new = partial / old.name
            if new.exists() or MODEL_FILE.fullmatch(old.name):
                continue
            if old.is_symlink():
                new.symlink_to(old.readlink())
            elif old.is_dir():
                shutil.copytree(old, new, symlinks=True, copy_function=lambda a, b: link(Path(a), Path(b)))
            else:
                link(old, new)
