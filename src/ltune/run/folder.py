"""The run folder: its layout, its lock, and `run.json`, the facts that later commands need."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import xxhash
from filelock import FileLock, Timeout

from ltune.atomic import write_text, writing
from ltune.errors import UserError, first_line, require
from ltune.run import migrations
from ltune.types import Score, Vocabulary
from ltune.version import __version__

RECORD_VERSION = 4

Kind = Literal["step", "clock"]
"""Of a checkpoint. One that is saved by the clock lasts only until the next save."""


@dataclass(frozen=True)
class RunRecord:
    """The contents of `run.json`."""

    id: str
    base: str
    """The base model's commit, or its folder's digest."""
    dtype: str
    vocabulary: Vocabulary
    is_chat: bool
    """False if it was trained on plain text alone."""
    data_fingerprint: str
    notes: str = ""
    """The text of `export.readme`."""
    data: list[str] = field(default_factory=list)
    """The summary that `fit` prints."""
    sample: list[tuple[bool, str]] = field(default_factory=list)
    """One training sequence, as runs of trained and masked text."""
    pictures: list[str] = field(default_factory=list)
    """That sequence's images, small and as data URLs. If any row has images, the sequence is of such a row."""
    asks_in_words: bool = True
    """False if an image is all that its rows ask."""
    probe: list[int] = field(default_factory=list)
    """That sequence's prompt without its images, with which exports are checked."""
    frames: dict[str, dict[str, Any]] = field(default_factory=dict)
    """If it trains embeddings: the tokens around a query and around a passage."""
    labels: list[str] = field(default_factory=list)
    """The answers, if they are a small set."""
    baseline: dict[str, float] = field(default_factory=dict)
    """Validation scores before the first update."""
    preview: dict[str, Any] = field(default_factory=dict)
    """A held-out `prompt`, its `expected` answer, and the model's answer `before` and `after`.

    `closing` is the task's score that `fit` ended on, with the step whose weights it is of.
    """
    exported_step: int | None = None
    """The step of the weights in adapter/ or model/. None while the run is unfinished."""
    breakdown: str | None = None
    """Why training was given up, with the likely cause. Such a run is not finished, and its weights are not used."""
    divergence: str | None = None
    """The loss or gradient that was not finite. A resume with the same settings would meet it again."""
    early_end: str | None = None
    """Why training ended in good order before its last step."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """What ltune chose for the keys that the config left to it, such as `optimizer.lr: auto`."""
    validated_from: int = 0
    """Scores before this step were measured on other validation data."""
    output_dir: str | None = None
    """As config.yaml was given it. Where that still stands, it means this folder, wherever it is now."""
    tokenizer: dict[str, str] = field(default_factory=dict)
    """A digest of each file in tokenizer/."""
    held_out: list[list[int]] = field(default_factory=list)
    """For each source of `data.train`, the indices of the rows that `data.val_size` held out."""
    scores: dict[str, Score] = field(default_factory=dict)
    """The objective's own."""
    steps_per_epoch: int | None = None
    """None for a stream."""
    format_version: int = RECORD_VERSION
    ltune_version: str = __version__


def file_digests(folder: Path) -> dict[str, str]:
    """Line ends aside, which git may change."""
    files = (path for path in folder.glob("*") if path.is_file())
    return {path.name: xxhash.xxh3_64_hexdigest(path.read_bytes().replace(b"\r\n", b"\n")) for path in files}


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.record = self.path / "run.json"
        self.tokenizer = self.path / "tokenizer"
        self.recipe = self.path / "merge.json"
        self.parent = self.path / "parent"
        self.prompts = self.path / "prompts.npy"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.adapter = self.path / "adapter"
        self.model = self.path / "model"
        self.merged = self.path / "merged"
        self.evaluation = self.path / "evaluation.json"
        self.predictions = self.path / "predictions.jsonl"
        self.rollouts = self.path / "rollouts.jsonl"
        self.watched = self.path / "watched.jsonl"
        self.report = self.path / "report.html"

    @classmethod
    def of_checkpoint(cls, path: Path) -> "RunFolder":
        return cls(path.resolve().parent.parent)

    @property
    def evaluations(self) -> Path:
        """Not among the `parts`, since nothing in it is ever replaced by another's scores."""
        return self.path / "evaluations"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    def training_rows(self, weights: str) -> Path:
        """Those with the highest loss under the weights of this digest."""
        return self.evaluations / f"training-rows-{weights}.json"

    def checkpoint(self, step: int, kind: Kind = "step") -> Path:
        return self.checkpoints / f"{kind}-{step:06d}.ckpt"

    @property
    def parts(self) -> list[Path]:
        """All that a run may write, or replace."""
        return [path for path in vars(self).values() if path != self.path]

    def saved_steps(self, kind: Kind = "step") -> list[int]:
        numbers = {path: path.stem.removeprefix(f"{kind}-") for path in self.checkpoints.glob(f"{kind}-*.ckpt")}
        return sorted(int(n) for path, n in numbers.items() if n.isdecimal() and path == self.checkpoint(int(n), kind))

    def newest_step(self) -> int | None:
        """The latest that has a checkpoint of either kind."""
        return max(self.saved_steps() + self.saved_steps("clock"), default=None)

    def find_checkpoint(self, ckpt_path: str = "last") -> Path | None:
        if ckpt_path != "last":
            return Path(ckpt_path)
        if self.last.exists():
            return self.last
        if steps := self.saved_steps():  # killed between writing the first checkpoint and linking it
            return self.checkpoint(steps[-1])
        return None

    def tokenizer_digests(self) -> dict[str, str]:
        return file_digests(self.tokenizer)

    def holds_a_run(self) -> bool:
        """Whether there is anything to lose. A start that failed before its first update leaves nothing."""
        has_rows = self.metrics.is_file() and len(self.metrics.read_bytes().splitlines()) > 1
        return has_rows or bool(self.saved_steps()) or any(p.exists() for p in (self.last, self.adapter, self.model))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system frees the lock however the process ends."""
        is_new, lock = not self.path.exists(), FileLock(self.lock)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(timeout=0.5)  # `ltune ui` holds it for a moment, to see whether it is free
            except Timeout:
                raise UserError(
                    f"Another run is writing to {self.path}. Stop it, or choose another output_dir."
                ) from None
        try:
            yield
        finally:
            if is_new and len(list(self.path.iterdir())) == 1:
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def read_record(self) -> RunRecord:
        require(
            self.record.is_file(),
            f"{self.path} is not a run folder: it has no readable run.json. Give the output_dir of a fit.",
        )
        try:
            values: dict[str, Any] = json.loads(self.record.read_bytes())
            require(
                values["format_version"] <= RECORD_VERSION,
                f"A newer ltune wrote {self.path}. Upgrade ltune to open it.",
            )
            values = migrations.record(values)
            values["scores"] = {name: Score(*fields) for name, fields in values["scores"].items()}
            values["vocabulary"] = Vocabulary.from_dict(values["vocabulary"])
            return RunRecord(**values)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{self.record} is damaged, or not ltune's ({first_line(error)}). Restore it.") from None

    def update_record(self, **changes: Any) -> None:
        self.write_record(replace(self.read_record(), **changes))

    def write_record(self, record: RunRecord) -> None:
        write_text(self.record, json.dumps(asdict(record) | {"vocabulary": record.vocabulary._asdict()}) + "\n")
