"""The run folder: its layout, its lock, and `run.json`, the facts that later commands need."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from ltune import __version__
from ltune.atomic import write_text, writing
from ltune.errors import UserError, first_line, require
from ltune.types import Vocabulary

RECORD_VERSION = 2
"""Version 1 lacks the last three facts, and its scores and exports do not say whose weights they are."""


@dataclass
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
    probe: list[int] = field(default_factory=list)
    """That sequence's prompt, with which exports are checked."""
    labels: list[str] = field(default_factory=list)
    """The answers, if they are a small set."""
    baseline: dict[str, float] = field(default_factory=dict)
    """Validation scores before the first update."""
    preview: dict[str, str] = field(default_factory=dict)
    """A held-out `prompt`, its `expected` answer, and the model's answer `before` and `after`.

    For labels, also how many rows were `asked`, and how many were right.
    """
    exported_step: int | None = None
    """The step of the weights in adapter/ or model/. None while the run is unfinished."""
    validated_from: int = 0
    """Scores before this step were measured on other validation data."""
    output_dir: str | None = None
    """As config.yaml was given it. Where that still stands, it means this folder, wherever it is now."""
    tokenizer: dict[str, str] = field(default_factory=dict)
    """A digest of each file in tokenizer/."""
    format_version: int = RECORD_VERSION
    ltune_version: str = __version__


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.csv"
        self.record = self.path / "run.json"
        self.tokenizer = self.path / "tokenizer"
        self.parent = self.path / "parent"
        self.prompts = self.path / "prompts.npy"
        self.checkpoints = self.path / "checkpoints"
        self.last = self.checkpoints / "last.ckpt"
        self.adapter = self.path / "adapter"
        self.model = self.path / "model"
        self.merged = self.path / "merged"
        self.evaluation = self.path / "evaluation.json"
        self.predictions = self.path / "predictions.jsonl"
        self.report = self.path / "report.html"

    @property
    def evaluations(self) -> Path:
        """Not among the `parts`, since nothing in it is ever replaced by another's scores."""
        return self.path / "evaluations"

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def training_rows(self, weights: str) -> Path:
        """Those with the highest loss under the weights of this digest."""
        return self.evaluations / f"training-rows-{weights}.json"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}.ckpt"

    @property
    def parts(self) -> list[Path]:
        """All that a run may write, or replace."""
        return [path for path in vars(self).values() if path != self.path]

    def saved_steps(self) -> list[int]:
        numbers = {path: path.stem.removeprefix("step-") for path in self.checkpoints.glob("step-*.ckpt")}
        return sorted(int(n) for path, n in numbers.items() if n.isdecimal() and path == self.checkpoint(int(n)))

    def tokenizer_digests(self) -> dict[str, str]:
        """Line ends aside, which git may change."""
        files = (path for path in self.tokenizer.glob("*") if path.is_file())
        return {path.name: xxhash.xxh3_64_hexdigest(path.read_bytes().replace(b"\r\n", b"\n")) for path in files}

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
            values["vocabulary"] = Vocabulary.from_dict(values["vocabulary"])
            return RunRecord(**values)
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{self.record} is damaged, or not ltune's ({first_line(error)}). Restore it.") from None

    def write_record(self, record: RunRecord) -> None:
        write_text(self.record, json.dumps(asdict(record) | {"vocabulary": record.vocabulary._asdict()}) + "\n")
