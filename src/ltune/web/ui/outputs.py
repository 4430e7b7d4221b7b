"""What a run has produced: its scores, its answers row by row, and the files that can be taken away."""

import io
import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ltune.errors import UserError
from ltune.export.gguf_header import WEIGHTS_KEY, header_text
from ltune.reports.results import headings
from ltune.run.evaluations import Evaluation, read_evaluation
from ltune.run.folder import RunFolder
from ltune.run.run import Run
from ltune.run.stamp import is_current
from ltune.scores.retrieval import HEADLINE
from ltune.web.ui.run_view import RunView, changed_at
from ltune.web.ui.workspace import Workspace

_CHUNK = 2**20
ROW_FILTERS = {
    "wrong": "Wrong answers",
    "worse": "Wrong, where the base was right",
    "right": "Right answers",
    "all": "All rows",
}
QUERY_FILTERS = {
    "all": "All queries",
    "wrong": "Not ranked first",
    "worse": "Not first, where the base had it first",
    "right": "Ranked first",
}
"""The first of each is the default."""


class Kept(NamedTuple):
    """One of a run's evaluations, without its rows."""

    id: str
    folder: RunFolder
    results: dict[str, Any]
    changed: float
    is_stale: bool


@lru_cache(maxsize=64)
def _results(run: Run, path: Path, _changed: float) -> dict[str, Any] | None:
    evaluation = read_evaluation(run, RunFolder(path))
    return evaluation and evaluation.results


def evaluations(workspace: Workspace, run: Run) -> list[Kept]:
    """Those of its present weights first, and each kind from the latest down. The last has a copy among the others."""
    found = list[Kept]()
    for folder in (run.folder, *map(RunFolder, run.folder.evaluations.glob("*/"))):
        if workspace.holds(folder.evaluation) and workspace.holds(folder.predictions):
            results = _results(run, folder.path, changed := changed_at(folder.evaluation))
            if results and all(results != other.results for other in found):
                name = "last" if folder is run.folder else folder.path.name
                found.append(Kept(name, folder, results, changed, not run.is_scored_by(results)))
    return sorted(found, key=lambda kept: (kept.is_stale, kept.id != "last", -kept.changed))


def latest(kept: list[Kept]) -> Kept | None:
    """Of the present weights. One with fewer dimensions never becomes the run's own, though the form starts it."""
    current = [each for each in kept if not each.is_stale]
    narrow = [each for each in current if "dimensions" in each.results]
    return max(current[:1] + narrow, key=lambda each: each.changed, default=None)


@lru_cache(maxsize=2)
def _rows(run: Run, path: Path, *_changed: float) -> Evaluation | None:
    return read_evaluation(run, RunFolder(path))


def with_rows(run: Run, kept: Kept) -> Evaluation | None:
    """A page of them is turned without reading them all again."""
    return _rows(run, kept.folder.path, kept.changed, changed_at(kept.folder.predictions))


def is_of_queries(results: dict[str, Any]) -> bool:
    """A Llama2Vec run has evaluations of both kinds."""
    return "passages" in results


def worst_rows(evaluation: Evaluation, which: str, words: str) -> list[dict[str, Any]]:
    """From the highest loss down, or from the query whose relevant passage ranks last."""

    def is_shown(row: dict[str, Any]) -> bool:
        is_right, was_right = row["tuned_correct"], row.get("base_correct") or row.get("prompted_correct")
        kinds = {"wrong": not is_right, "worse": not is_right and was_right, "right": is_right}
        text = "\n".join(str(row.get(key, "")) for key in keys).casefold()
        return bool(kinds.get(which, True)) and all(word in text for word in words.casefold().split())

    keys = ("prompt", "reference", "references", *headings(evaluation.results))
    rows = filter(is_shown, evaluation.predictions)
    if is_of_queries(evaluation.results):
        return sorted(rows, key=lambda row: (-(row["tuned_rank"] or math.inf), row["tuned_scores"][HEADLINE]))
    return sorted(rows, key=lambda row: (row["tuned_correct"], -(row.get("tuned_loss") or 0)))


class Download(NamedTuple):
    path: Path
    what: str
    files: list[Path]
    size: int
    is_stale: bool
    """Whether the run has been trained on since it was written."""


def _is_stale(path: Path, run: RunView) -> bool:
    with suppress(UserError):  # a run without weights has none that are newer
        if path.is_dir():
            return not is_current(run.open(), path)
        if path.suffix == ".gguf":
            return header_text(path, WEIGHTS_KEY) not in (None, run.open().digest)
        if path in (run.folder.evaluation, run.folder.predictions, run.folder.report):
            if path == run.folder.report and run.is_finished:  # which has written it again
                return False
            results = _results(run.open(), run.folder.path, changed_at(run.folder.evaluation))
            return not run.open().is_scored_by(results) if results else path == run.folder.report
    return False


def downloads(workspace: Workspace, run: RunView) -> dict[str, Download]:
    """By their names within the run. Nothing else is ever sent."""
    folder = run.folder
    known = {
        folder.adapter: "The LoRA adapter, with its tokenizer and card",
        folder.model: "The trained model",
        folder.merged: "A model that loads without PEFT",
        folder.path / "sentence_transformers": "A model that sentence-transformers loads",
        **dict.fromkeys(sorted(folder.path.glob("gguf/*.gguf")), "For llama.cpp and Ollama"),
        folder.path / "gguf" / "Modelfile": "For `ollama create`, beside the GGUF file",
        folder.report: "Curves, scores and answers on one page",
        folder.evaluation: "The scores of the last evaluation",
        folder.predictions: "Its answers, row by row",
        folder.rollouts: "Every sampled answer, with its rewards",
        folder.metrics: "A row for each step",
        folder.config: "Every setting",
        run.log: "The whole log",
    }
    found = {}
    for path, what in known.items():
        with suppress(FileNotFoundError):  # a command is replacing it
            candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
            if files := [file for file in candidates if file.is_file() and workspace.holds(file)]:
                name, size = path.relative_to(folder.path).as_posix(), sum(file.stat().st_size for file in files)
                found[name] = Download(path, what, files, size, _is_stale(path, run))
    return found


class _Outlet(io.RawIOBase):
    """A file that cannot seek, so that zipfile never goes back to what has been sent."""

    def __init__(self) -> None:
        self.waiting = bytearray()

    def write(self, content: Any) -> int:
        self.waiting += content
        return len(content)

    def take(self) -> bytes:
        taken, self.waiting = bytes(self.waiting), bytearray()
        return taken


def zipped(download: Download) -> Iterator[bytes]:
    """A folder of any size, without a copy on the disk or in memory.

    All files are opened first, so that an export that replaces the folder meanwhile changes nothing of what is sent.
    """
    outlet = _Outlet()
    with ExitStack() as stack, zipfile.ZipFile(outlet, "w") as archive:
        files = [stack.enter_context(path.open("rb")) for path in download.files]
        parent = download.path.parent
        entries = [zipfile.ZipInfo.from_file(p, p.relative_to(parent), strict_timestamps=False) for p in download.files]
        for entry, file in zip(entries, files, strict=True):
            with archive.open(entry, "w") as target:
                while chunk := file.read(_CHUNK):
                    target.write(chunk)
                    yield outlet.take()
    yield outlet.take()
