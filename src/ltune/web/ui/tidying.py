"""Renaming and deleting a run. Neither takes away what another run needs, and only what ltune wrote is deleted."""

import glob
import os
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from ltune.atomic import writing
from ltune.errors import require
from ltune.export.formats import GGUF_TYPES
from ltune.run.log import LOG, first_command
from ltune.run.migrations import JOB_FILE
from ltune.run.stamp import CARD, MODELFILE, is_card_edited, is_modelfile_edited
from ltune.sweep.state import FILE as SWEEP_FILE
from ltune.web.ui.commands import SUBMITTING
from ltune.web.ui.run_view import RunView
from ltune.web.ui.workspace import Workspace

_OF_A_COMMAND = ("status.json", ".lock", JOB_FILE)
_MODEL_FOLDERS = (
    *("adapter", "model", "merged", "parent", "tokenizer"),
    *("sentence_transformers", "sentence_transformers/query", "sentence_transformers/document"),
)
_OF_A_MODEL = (
    *("model.safetensors", f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "adapter_config.json", "config.json", "generation_config.json"),
    *("README.md", "ltune.json", "prompts.npy", "sentence_bert_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja", "special_tokens_map.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
    *("image_options.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_OF_AN_EMBEDDING_MODEL = (
    *("modules.json", "config_sentence_transformers.json", "router_config.json"),
    *(f"[0-9]_{module}/config.json" for module in ("WordWeights", "Pooling", "Normalize")),
)
_OF_A_RUN = (
    *(f"sentence_transformers/{name}" for name in _OF_AN_EMBEDDING_MODEL),
    *("config.yaml", "run.json", "merge.json", "metrics.csv", "prompts.npy", "report.html"),
    *("evaluation.json", "predictions.jsonl", "rollouts.jsonl", "watched.jsonl"),
    *("evaluations/*/evaluation.json", "evaluations/*/predictions.jsonl"),
    *("evaluations/training-rows-*.json", "evaluations/comparison.html"),
    *("checkpoints/step-*.ckpt", "checkpoints/clock-*.ckpt", "checkpoints/last.ckpt"),
    *(f"lightning_logs/version_*/{name}" for name in ("events.out.tfevents.*", "hparams.yaml", "metrics.csv")),
    *(f"gguf/{name}-{kind}.gguf" for name in ("model", "adapter") for kind in GGUF_TYPES),
    f"gguf/{MODELFILE}",
)


def _check(run: RunView, workspace: Workspace) -> None:
    path = run.folder.path
    require(run.is_a_run and path != workspace.path, f"{run.name} is the served folder, or no run of ltune's.")
    require(not run.trial_of, f"{run.name} is a trial. Rename or delete its sweep as a whole.")
    own = {each.folder.path for each in (run, *run.trials)}
    others = [RunView(workspace, other) for other in workspace.runs() if other not in own]
    for each in (run, *run.trials, *(other for other in others if other.folder.path.is_relative_to(path))):
        require(not each.is_busy, f"{each.name} is busy. Stop it first.")
    users = [other.name for other in others if any(p.is_relative_to(path) for p in other.inputs)]
    require(not users, f"{', '.join(users)} reads files in {run.name}, and would no longer open. Delete that first.")


def rename(run: RunView, path: Path, workspace: Workspace) -> None:
    with SUBMITTING, writing(path):
        _check(run, workspace)
        own = [p for each in (run, *run.trials) for p in each.inputs if p.is_relative_to(run.folder.path)]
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
    names = (*_OF_A_MODEL, *map(glob.escape, run.record.tokenizer if run.record else ()))
    trained = (*_OF_A_RUN, *(f"{folder}/{name}" for folder in _MODEL_FOLDERS for name in names))
    return *_OF_A_COMMAND, *log, *sweep, *(trained if run.folder.record.exists() else config)


def _files(folder: Path) -> list[Path]:
    """No link is followed."""
    entries = (Path(place, name) for place, folders, files in os.walk(folder) for name in folders + files)
    return sorted(path for path in entries if path.is_symlink() or not path.is_dir())


def _is_edited(path: Path) -> bool:
    if path.name == MODELFILE:
        return is_modelfile_edited(path)
    return path.name == CARD and is_card_edited(path.parent, "")


class Removal(NamedTuple):
    going: list[Path]
    staying: list[Path]

    @property
    def size(self) -> int:
        return sum(path.lstat().st_size for path in self.going)


def removal(run: RunView, workspace: Workspace) -> Removal:
    _check(run, workspace)
    going, runs = set[Path](), [run, *run.trials]
    inputs = {path for each in runs for path in each.inputs}
    for each in runs:
        patterns = _patterns(each)
        for path in _files(each.folder.path):
            name = path.relative_to(each.folder.path).as_posix()
            is_ours = any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)
            if is_ours and path not in inputs and not _is_edited(path):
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
