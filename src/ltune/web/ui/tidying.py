"""Renaming and deleting a run. Neither takes away what another run needs, and only what ltune wrote is deleted."""

import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from ltune.atomic import writing
from ltune.errors import require
from ltune.run.log import LOG, first_command
from ltune.run.migrations import JOB_FILE
from ltune.run.stamp import CARD, is_card_edited
from ltune.sweep.state import FILE as SWEEP_FILE
from ltune.web.ui.commands import SUBMITTING
from ltune.web.ui.run_view import RunView
from ltune.web.ui.workspace import Workspace, with_paths

_OF_A_COMMAND = ("status.json", ".lock", JOB_FILE)
_OF_A_MODEL = (
    *("*.safetensors", "*.safetensors.index.json", "*config.json", "*.jinja", "README.md", "ltune.json", "prompts.npy"),
    *("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "image_options.json"),
)
_OF_AN_EMBEDDING_MODEL = (
    *("modules.json", "config_sentence_transformers.json"),
    *(f"[0-9]_{module}/config.json" for module in ("WordWeights", "Pooling", "Normalize")),
    *(route + name for route in ("", "query/", "document/") for name in _OF_A_MODEL),
)
_OF_A_RUN = (
    *(f"sentence_transformers/{name}" for name in _OF_AN_EMBEDDING_MODEL),
    *("config.yaml", "run.json", "merge.json", "metrics.csv", "prompts.npy", "report.html"),
    *("evaluation.json", "predictions.jsonl", "rollouts.jsonl", "watched.jsonl"),
    *("evaluations/*/evaluation.json", "evaluations/*/predictions.jsonl"),
    *("evaluations/training-rows-*.json", "evaluations/comparison.html"),
    *("checkpoints/step-*.ckpt", "checkpoints/clock-*.ckpt", "checkpoints/last.ckpt"),
    *(f"lightning_logs/version_*/{name}" for name in ("events.out.tfevents.*", "hparams.yaml", "metrics.csv")),
    *("gguf/model-*.gguf", "gguf/adapter-*.gguf", "gguf/Modelfile"),
    *(f"{folder}/{name}" for folder in ("adapter", "model", "merged", "parent", "tokenizer") for name in _OF_A_MODEL),
)


def _inputs(run: RunView, workspace: Workspace) -> list[Path]:
    """What it would read again. It has a copy of the adapter that it began with, and needs a teacher only to train."""
    found = []

    def note(key: str, name: str) -> str:
        is_copied = key == "model.adapter.name_or_path" and run.folder.parent.is_dir()
        if "\0" not in name and not (is_copied or (key == "objective.teacher" and run.is_finished)):
            found.append(Path(os.path.realpath(workspace.from_here(name))))
        return name

    with_paths(run.settings, note)
    return found


def _check(run: RunView, workspace: Workspace) -> None:
    path = run.folder.path
    require(run.is_a_run and path != workspace.path, f"{run.name} is the served folder, or no run of ltune's.")
    require(not run.trial_of, f"{run.name} is a trial. Rename or delete its sweep as a whole.")
    require(not any(each.is_busy for each in (run, *run.trials)), f"{run.name} is busy. Stop it first.")
    others = (RunView(workspace, other) for other in workspace.runs() if not other.is_relative_to(path))
    users = [other.name for other in others if any(p.is_relative_to(path) for p in _inputs(other, workspace))]
    require(not users, f"{', '.join(users)} reads files in {run.name}, and would no longer open. Delete that first.")


def rename(run: RunView, path: Path, workspace: Workspace) -> None:
    with SUBMITTING, writing(path):
        _check(run, workspace)
        own = [p for each in (run, *run.trials) for p in _inputs(each, workspace) if p.is_relative_to(run.folder.path)]
        require(not own, f"Its config names {own and own[0]}, which would move with it.")
        require(not path.is_relative_to(run.folder.path), "A run cannot move into its own folder.")
        require(not os.path.lexists(path), f"{workspace.name_of(path)} is taken. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        run.folder.path.rename(path)


def _patterns(run: RunView) -> tuple[str, ...]:
    """Until it has trained, a folder's config is ltune's only if a page has written it."""
    config = ("config.yaml",) if run.is_from_a_page else ()
    log = (LOG,) if first_command(run.log) != "" else ()
    sweep = (SWEEP_FILE, *(f"{name}.log" for name in run.sweep.outcomes)) if run.sweep else ()
    return *_OF_A_COMMAND, *log, *sweep, *(_OF_A_RUN if run.folder.record.exists() else config)


def _files(folder: Path) -> list[Path]:
    """No link is followed."""
    entries = (Path(place, name) for place, folders, files in os.walk(folder) for name in folders + files)
    return sorted(path for path in entries if path.is_symlink() or not path.is_dir())


class Removal(NamedTuple):
    going: list[Path]
    staying: list[Path]

    @property
    def size(self) -> int:
        return sum(path.lstat().st_size for path in self.going)


def removal(run: RunView, workspace: Workspace) -> Removal:
    _check(run, workspace)
    going, runs = set[Path](), [run, *run.trials]
    inputs = {path for each in runs for path in _inputs(each, workspace)}
    for each in runs:
        patterns = _patterns(each)
        for path in _files(each.folder.path):
            name = path.relative_to(each.folder.path).as_posix()
            is_ours = any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
            if is_ours and path not in inputs and not (path.name == CARD and is_card_edited(path.parent, "")):
                going.add(path)
    return Removal(sorted(going), [path for path in _files(run.folder.path) if path not in going])


def delete(run: RunView, workspace: Workspace) -> None:
    """The record goes last, so that a run that could not be deleted whole is still listed."""
    with SUBMITTING, writing(run.folder.path):
        for path in sorted(removal(run, workspace).going, key=lambda path: path.name in ("run.json", SWEEP_FILE)):
            path.unlink(missing_ok=True)
        for folder, _, _ in os.walk(run.folder.path, topdown=False):
            with suppress(OSError):  # unless it is empty
                Path(folder).rmdir()
