"""A command that works on a run folder, detached from the server. All that is known of it is in that folder."""

import json
import re
import shlex
import subprocess
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path

from ltune.atomic import write_text, writing
from ltune.display import printable
from ltune.errors import require
from ltune.web.ui.home import Home
from ltune.web.ui.locks import is_held

LTUNE = [sys.executable, "-P", "-m", "ltune"]
"""With -P, a file in the served folder cannot take the place of a library."""
STOPPED = (130, 143, -2, -15)
TOKEN_REFUSAL = "This holds a Hub token, which would be saved with the run. Set HF_TOKEN in the shell instead."
_SHOWN_BYTES = 2**15
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SUBMITTING = threading.Lock()


def has_token(text: str) -> bool:
    return bool(_HUB_TOKEN.search(text))


def without_tokens(text: str) -> str:
    return _HUB_TOKEN.sub("hf_...", text)


@dataclass
class JobRecord:
    """The contents of `job.json`."""

    arguments: list[str]
    queued: float
    started: float | None = None
    exit_code: int | None = None
    log_start: int = 0
    """Where its output begins in the log, which all of a run's jobs share."""

    @property
    def verb(self) -> str:
        return self.arguments[0]

    @property
    def command(self) -> str:
        return shlex.join(["ltune", *self.arguments])


class Job:
    """The latest of a run folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.record = folder / "job.json"
        self.log = folder / "job.log"
        self.lock = folder / ".job.lock"
        self._stop = folder / ".job.stop"

    def read(self) -> JobRecord | None:
        try:
            record = JobRecord(**json.loads(self.record.read_bytes()))
            _ = record.verb, record.command, float(record.queued)
        except (OSError, ValueError, TypeError, IndexError):
            return None
        return record

    def write(self, record: JobRecord) -> None:
        write_text(self.record, json.dumps(asdict(record)) + "\n")

    def is_alive(self) -> bool:
        """Its runner holds the lock."""
        return is_held(self.lock)

    @property
    def stop_requests(self) -> int:
        return self._stop.stat().st_size if self._stop.exists() else 0

    def ask_to_stop(self, at_once: bool) -> None:
        write_text(self._stop, "!" * max(1 + at_once, self.stop_requests))

    def submit(self, home: Home, arguments: list[str]) -> None:
        """Returns once the job has its place in the queue."""
        with _SUBMITTING, writing(self.folder):
            require(not any(map(has_token, arguments)), TOKEN_REFUSAL)
            require(not self.is_alive(), f"{home.name_of(self.folder)} is busy. Wait for it, or stop it.")
            require(home.holds(self.log), f"{self.log} leads outside {home.path}. Remove it.")
            self._stop.unlink(missing_ok=True)
            command = [sys.executable, "-P", "-m", "ltune.web.ui.runner", str(self.folder), *arguments]
            with self.log.open("ab") as log:
                runner = subprocess.Popen(
                    command,
                    cwd=home.path,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
            assert runner.stdout
            with runner.stdout as answer:
                is_queued = answer.readline()
            threading.Thread(target=runner.wait, daemon=True).start()  # or it would stay behind as a zombie
            require(is_queued, f"The job could not be queued. See {self.log}.")

    def output(self, start: int = 0) -> str:
        """The log's end, as a terminal would have left it."""
        if not self.log.is_file():
            return ""
        with self.log.open("rb") as file:
            if file.seek(max(start, self.log.stat().st_size - _SHOWN_BYTES)) > start:
                file.readline()
            text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", file.read().decode(errors="replace"))
        lines = (line.rstrip("\r").rpartition("\r")[2].rstrip() for line in text.split("\n"))
        return printable(without_tokens(re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()))

    def cause(self, record: JobRecord) -> str:
        """Of its failure."""
        if record.exit_code is None:
            return "It was killed, or the machine was restarted."
        if record.exit_code < 0:
            hint = " The system does that when memory runs out." * (record.exit_code == -9)
            return f"It was killed by signal {-record.exit_code}.{hint}"
        output = self.output(record.log_start)
        if record.exit_code == 2 and (errors := re.split(r"(?m)^Error: ", output)[1:]):
            return errors[-1]
        after = output.rpartition("Traceback (most recent call last):\n")[2].splitlines()
        exception = [line for line in after if line and not line.startswith(" ")]
        return "\n".join(exception[-5:]) or f"It ended with code {record.exit_code}."
