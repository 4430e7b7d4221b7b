"""`sweep.json`: which sweep a folder holds, and the marks so far."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ltune.atomic import write_text
from ltune.errors import UserError, first_line, require
from ltune.run import migrations
from ltune.run.folder import RunFolder
from ltune.sweep.trial import Fault, Mark, Trial

FILE = "sweep.json"
FORMAT_VERSION = 2
_MAY_CHANGE = (
    *("model.speed.", "model.gradient_checkpointing", "model.cache_dir"),
    *("checkpoint.every", "checkpoint.keep", "checkpoint.minutes"),
    *("data.micro_batch", "data.cache_dir", "data.preprocessing_workers"),
    *("trainer.accelerator", "trainer.devices", "trainer.strategy", "trainer.logger", "trainer.enable_progress_bar"),
)
"""These change time, memory or what is written, and no update."""
_ELSEWHERE = "Choose another --output_dir."


def lasting(settings: dict[str, Any]) -> dict[str, Any]:
    """Those that make it the same sweep, as they come back from the file."""
    return json.loads(json.dumps({key: value for key, value in settings.items() if not key.startswith(_MAY_CHANGE)}))


def _mark(values: dict[str, Any]) -> Mark:
    return Mark(values["step"], values["scores"], values["fault"] and Fault(*values["fault"]))


class Given(NamedTuple):
    """What the trials share, as the latest command had it. With `--over`, that is enough to run it again."""

    folder: str
    """The one that its paths start from."""
    config: str
    """In YAML, with the flags and the variables merged in."""


class SweepState:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self._version = FORMAT_VERSION
        self._kept: dict[str, Any] = {}
        self._identity: dict[str, Any] = {}
        self._marks: dict[str, dict[int, Mark]] = {}
        self.date: str | None = None
        """For templates that print one. All trials have the same, on whichever day they start."""
        self.given: Given | None = None
        if self._path.exists():
            self._read()

    def _read(self) -> None:
        try:
            saved = json.loads(self._path.read_bytes())
            require(saved["format_version"] <= FORMAT_VERSION, f"A newer ltune wrote {self._path}. Upgrade ltune.")
            self._version, self._identity, self.date = saved["format_version"], dict(saved["identity"]), saved["date"]
            self.given = Given(*map(str, saved["given"])) if saved.get("given") else None
            self._marks = {name: {int(n): _mark(m) for n, m in marks.items()} for name, marks in saved["marks"].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{self._path} is damaged, or not ltune's ({first_line(error)}). {_ELSEWHERE}") from None

    @property
    def stored(self) -> tuple[dict[str, Any], dict[str, dict[int, Mark]]]:
        """What makes it this sweep, and the marks by each trial's name."""
        return self._identity, self._marks

    @property
    def is_of_an_earlier_release(self) -> bool:
        return self._version < FORMAT_VERSION

    def kept_defaults(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Those that a trial with these settings began under, and that have changed since."""
        kept = migrations.sweep_defaults(self._identity, settings) if self.is_of_an_earlier_release else {}
        self._kept |= {key: self._identity[key] for key in kept}
        return kept

    def open(self, identity: dict[str, Any], trials: list[Trial]) -> None:
        """Give the trials their marks. One that failed for any reason but divergence gets another try."""
        folder, identity = self._path.parent, lasting(identity) | self._kept
        changed = [key for key, value in self._identity.items() if identity.get(key, value) != value]
        require(
            not (changed and any(RunFolder(folder / name).holds_a_run() for name in self._marks)),
            f"{folder} holds a sweep that differs in {', '.join(changed)}. {_ELSEWHERE}",
        )
        for trial in trials:
            is_known = trial.name in self._marks and not changed
            require(is_known or not trial.folder.holds_a_run(), f"{trial.folder.path} holds another run. {_ELSEWHERE}")
            marks = self._marks[trial.name] if is_known and trial.folder.record.exists() else {}
            trial.marks = {number: mark for number, mark in marks.items() if not mark.fault or mark.fault.diverged}
        self._identity, self._marks = identity, {trial.name: trial.marks for trial in trials}
        self.save()

    def save(self) -> None:
        marks = {name: {n: mark._asdict() for n, mark in marks.items()} for name, marks in self._marks.items()}
        contents = {"format_version": self._version, "identity": self._identity, "date": self.date, "marks": marks}
        write_text(self._path, json.dumps(contents | {"given": self.given}, indent=1) + "\n")
