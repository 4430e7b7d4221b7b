"""`status.json`: the latest command that has worked on a run, and how it stands, whoever has started it.

The work never depends on it. In a folder that is read-only or full, commands go on without.
"""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from ltune.atomic import claimed, write_text
from ltune.errors import Stopped, UserError, described, require
from ltune.run import migrations
from ltune.run.folder import RunFolder
from ltune.run.log import LOG, RunLog

if sys.platform != "win32":
    import fcntl

_KILLED = "It was killed, or the machine was restarted. The system kills a process when memory runs out."


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    started: float
    """In seconds since the machine did, which setting the clock leaves alone. It tells a pid's owners apart."""

    @classmethod
    def of(cls, pid: int | None = None) -> "Process":
        boot, process = psutil.boot_time(), psutil.Process(pid)
        return cls(socket.gethostname(), process.pid, round(process.create_time() - boot, 2))

    @property
    def is_local(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def runs_here(self) -> bool:
        with suppress(psutil.Error, ValueError, TypeError):
            is_same = self.is_local and abs(Process.of(self.pid).started - self.started) < 1
            return is_same and psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        return False


@dataclass(frozen=True)
class Status:
    command: str
    state: Literal["queued", "running", "stopping", "finished", "stopped", "failed"]
    process: Process
    began: float = field(default_factory=time.time)
    step: int | None = None
    """The update that it has reached, or whose weights it uses. None until it is past its checks."""
    error: str | None = None
    arguments: list[str] = field(default_factory=list)
    """Only of a command that `ltune ui` has queued."""
    is_logged: bool = False
    """Whether any other command copies its messages to the run's log. One from Python does not."""
    log_start: int = 0
    """Where the output of a queued command begins in that log."""
    gpus: list[str] = field(default_factory=list)
    """Those that a queued command was given. Without any, it counts as using the whole machine."""

    @property
    def is_active(self) -> bool:
        return self.state in ("queued", "running", "stopping")

    @property
    def is_own(self) -> bool:
        return self.is_active and self.process.pid == os.getpid() and self.process.runs_here


def is_held(lock: Path) -> bool:
    """It asks for a shared lock, so that two who look at once do not take each other for the holder."""
    if sys.platform == "win32":
        return False
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _read(folder: RunFolder) -> Status | None:
    with suppress(OSError, ValueError, TypeError, LookupError):
        values = json.loads(folder.status.read_bytes()) if folder.status.exists() else migrations.status(folder.path)
        return Status(**values | {"process": Process(**values["process"]), "began": float(values["began"])})
    return None


def read_status(folder: RunFolder) -> Status | None:
    """As it is now: a process that was killed could not say so."""
    status = _read(folder)
    if not (status and status.is_active) or status.process.runs_here:
        return status
    if status.command == "fit" and status.state != "queued" and not status.process.is_local and is_held(folder.lock):
        return status
    if _read(folder) != status:  # it has just ended in good order
        return read_status(folder)
    if status.command != "fit" and not status.process.is_local:  # with no lock to go by, nothing is known
        return None
    if status.state == "stopping":
        return replace(status, state="stopped")
    return replace(status, state="failed", error=_KILLED)


def write_status(folder: RunFolder, status: Status) -> None:
    require(_read(folder) or not folder.status.exists(), f"{folder.status} is damaged, or not ltune's. Move it.")
    write_text(folder.status, json.dumps(asdict(status), indent=1) + "\n")


def _is_logged(folder: RunFolder, status: Status) -> bool:
    """A log is of the command that was typed, and not of a sweep's trials. A queued command prints to its own."""
    if not (log := RunLog.current()) or status.arguments:
        return False
    if log.command == status.command:
        log.begin(folder.path / LOG)
    return log.path == folder.path / LOG


def update_status(folder: RunFolder, **changes: Any) -> None:
    """If it is this process's."""
    if (status := _read(folder)) and status.is_own:
        with suppress(UserError), claimed(folder.status):
            if (status := _read(folder)) and status.is_own:  # it may have been told to stop, or displaced
                status = replace(status, **changes)
                write_status(folder, replace(status, is_logged=status.step is not None and _is_logged(folder, status)))


@contextmanager
def noting_the_end(folder: RunFolder) -> Iterator[None]:
    try:
        yield
        update_status(folder, state="finished")
    except (Stopped, KeyboardInterrupt):
        update_status(folder, state="stopped")
        raise
    except BaseException as error:
        update_status(folder, state="failed", error=described(error))
        raise
    finally:
        if (status := _read(folder)) and status.is_own:  # the disk is full, and this process may live on
            with suppress(OSError):
                folder.status.unlink()


@contextmanager
def tracking(folder: RunFolder, command: str) -> Iterator[None]:
    """Around a command's work. One that ends before it has given its `step` leaves the file as it found it.

    While another command is at work, the file stays that one's. Only `fit`, which holds the run's lock, takes it.
    """
    is_begun, earlier = False, None
    with suppress(UserError), claimed(folder.status):
        other, earlier = read_status(folder), _read(folder) if folder.status.exists() else None
        if not (other and other.is_active) or (command == "fit" and not other.is_own):
            write_status(folder, Status(command, "running", Process.of()))
            is_begun = True
    if not is_begun:
        yield
        return
    with noting_the_end(folder):
        try:
            yield
        except BaseException:
            if (status := _read(folder)) and status.is_own and status.step is None:
                with suppress(UserError, OSError):
                    folder.status.unlink()
                    if earlier:
                        write_status(folder, earlier)
            raise


def request_stop(folder: RunFolder, at_once: bool) -> None:
    """Training saves at SIGTERM, and ends unsaved if SIGINT follows."""
    elsewhere = "This run belongs to another user or another machine. Stop it there, with Ctrl-C or SIGTERM."
    with claimed(folder.status):
        status = read_status(folder)
        if not (status and status.is_active):
            require(not is_held(folder.lock), elsewhere)
        elif at_once or status.state != "stopping":
            require(status.process.is_local, elsewhere)
            try:
                with suppress(ProcessLookupError):
                    os.kill(status.process.pid, signal.SIGINT if at_once else signal.SIGTERM)
            except PermissionError:
                raise UserError(elsewhere) from None
            write_status(folder, replace(status, state="stopping"))
