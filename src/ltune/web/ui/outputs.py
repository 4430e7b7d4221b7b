"""What a run has produced: its scores, its answers row by row, and the files that can be taken away."""

import io
import json
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ltune.errors import UserError
from ltune.web.ui.home import Home
from ltune.web.ui.status import Status, changed_at

_CHUNK = 2**20
_STAMP = "ltune.json"
_TEXTS = ("prompt", "reference", "tuned", "base")
ROW_FILTERS = {
    "wrong": "Wrong answers",
    "worse": "Wrong, where the base was right",
    "right": "Right answers",
    "all": "All rows",
}


class Weights:
    """A run's present weights, as `reports.results` needs them. The export's stamp says which they are."""

    def __init__(self, run: Status) -> None:
        assert run.record
        self.folder, self.record, self.digest = run.folder, run.record, ""
        self.step = run.record.exported_step or run.saved or 0
        if run.is_finished:
            for stamp in (run.folder.adapter / _STAMP, run.folder.model / _STAMP):
                with suppress(OSError, ValueError, KeyError, TypeError):
                    self.digest = json.loads(stamp.read_bytes())["weights"]

    def is_scored_by(self, results: dict[str, Any]) -> bool:
        if self.record.exported_step is None:  # with export.weights: best, that need not be the last
            return results["step"] in self.folder.saved_steps()
        return results["step"] == self.step and self.digest in ("", results.get("weights"))


@lru_cache(maxsize=2)
def _predictions(path: Path, _changed: float) -> list[dict[str, Any]]:
    """From the highest loss down. The first release stored neither that nor whether an answer is right."""
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines()]
        for row in rows:
            row.pop("row", None)
            for model in row.keys() & {"base", "tuned"}:
                row.setdefault(f"{model}_correct", row[model] == row["reference"])
        return sorted(rows, key=lambda row: (row["tuned_correct"], -(row.get("tuned_loss") or 0)))
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        raise UserError(f"{path} is missing or damaged. Evaluate the run again.") from None


def worst_rows(run: Status, which: str, words: str) -> list[dict[str, Any]]:
    def is_shown(row: dict[str, Any]) -> bool:
        is_right = row["tuned_correct"]
        kinds = {"wrong": not is_right, "worse": not is_right and row.get("base_correct"), "right": is_right}
        return bool(kinds.get(which, True)) and any(words in str(row.get(key, "")).casefold() for key in _TEXTS)

    words = words.strip().casefold()
    return list(filter(is_shown, _predictions(run.folder.predictions, changed_at(run.folder.predictions))))


class Download(NamedTuple):
    path: Path
    what: str
    files: list[Path]
    is_stale: bool
    """Whether the run has been trained on since it was written."""

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def _is_stale(files: list[Path], run: Status) -> bool:
    """Copying a run shuffles its files' times, so a stamp, or a GGUF file's header, that names the weights wins."""
    weights = [file for file in files if file.suffix in (".safetensors", ".gguf")]
    if not (weights and run.record) or max(map(changed_at, weights)) >= changed_at(run.folder.metrics):
        return False
    digest = Weights(run).digest.encode()
    for path in (file for file in files if digest and (file.name == _STAMP or file.suffix == ".gguf")):
        with path.open("rb") as file:
            return digest not in file.read(4096)
    return bool(digest) or not run.is_finished


def downloads(home: Home, run: Status) -> dict[str, Download]:
    """By their names within the run. Nothing else is ever sent."""
    folder = run.folder
    known = {
        folder.adapter: "The LoRA adapter, with its tokenizer and card",
        folder.model: "The trained model",
        folder.merged: "A model that loads without PEFT",
        **dict.fromkeys(sorted(folder.path.glob("gguf/*.gguf")), "For llama.cpp and Ollama"),
        folder.path / "gguf" / "Modelfile": "For `ollama create`, beside the GGUF file",
        folder.report: "Curves, scores and answers on one page",
        folder.evaluation: "The scores of the last evaluation",
        folder.predictions: "Its answers, row by row",
        folder.metrics: "A row for each step",
        folder.config: "Every setting",
        run.job.log: "The whole log",
    }
    found = {}
    for path, what in known.items():
        candidates = sorted(path.rglob("*")) if path.is_dir() else [path]
        if files := [file for file in candidates if file.is_file() and home.holds(file)]:
            found[path.relative_to(folder.path).as_posix()] = Download(path, what, files, _is_stale(files, run))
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
    """A folder of any size, without a copy on the disk or in memory."""
    outlet = _Outlet()
    with zipfile.ZipFile(outlet, "w") as archive:
        for path in download.files:
            entry = zipfile.ZipInfo.from_file(path, path.relative_to(download.path.parent), strict_timestamps=False)
            with path.open("rb") as file, archive.open(entry, "w") as target:
                while chunk := file.read(_CHUNK):
                    target.write(chunk)
                    yield outlet.take()
    yield outlet.take()
