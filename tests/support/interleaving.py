"""Two commands on one run: the first is frozen as it touches a file, and goes on or is killed after the second."""

import io
import os
import signal
import sys
import time
import zipfile
from functools import partial
from pathlib import Path

import psutil

from ltune.errors import UserError
from tests.support.processes import Process, ltune

RUN = "sweep/1-lr=0.01"
_FIT = ("fit", f"--config={RUN}/config.yaml")
_TOUCHES = ("open", "os.rename", "os.remove", "os.link", "os.scandir", "os.listdir")


def _serve():
    """All that it does with the folder."""
    from ltune.web.serving.models import load_models, open_runs

    load_models(open_runs([RUN]), 64)


def _chat():
    sys.stdin = io.StringIO("Hello\n")
    ltune("chat", RUN, "--max_new_tokens=2")


def _page():
    """It shows the run, and sends its exports."""
    from ltune.web.ui import outputs
    from ltune.web.ui.run_view import RunView
    from ltune.web.ui.workspace import Workspace

    home = Workspace(Path.cwd())
    status = RunView(home, Path(RUN).resolve())
    assert status.state != "unreadable", status.damage
    for name, download in outputs.downloads(home, status).items():
        if download.path.is_dir():
            zipfile.ZipFile(io.BytesIO(b"".join(outputs.zipped(download)))).extractall(f"sent-{os.getpid()}-{name}")


WRITERS = {
    "resume": partial(ltune, *_FIT, "--ckpt_path=last", "--trainer.max_steps=4", "--export.merge=false"),
    "evaluate": partial(ltune, "evaluate", RUN, "--max_new_tokens=2", "--train_rows=2"),
    "merge": partial(ltune, "export", RUN, "--format=merged", "--overwrite"),
    "export": partial(ltune, "export", RUN, "--format=adapter", "--overwrite"),
    "sweep": partial(ltune, "sweep", "--config=sweep.yaml", "--over=optimizer.lr=0.01"),
    "compare": partial(ltune, "compare", RUN, "other"),
}
READERS = {
    "fit": partial(ltune, *_FIT),  # which is refused
    "validate": partial(ltune, "validate", RUN),
    "generate": partial(ltune, "generate", RUN, "--prompt=Hello", "--max_new_tokens=2"),
    "chat": _chat,
    "serve": _serve,
    "page": _page,
}
COMMANDS = WRITERS | READERS


def _watched(name, moment):
    """It prints each touch of the run's files, and freezes before that of this number, or the first with this text."""
    touches, own = [], os.getpid()

    def note(event, arguments):
        if event in _TOUCHES and RUN in str(arguments[0]) and os.getpid() == own:
            touches.append(touch := f"{event} {str(arguments[0]).partition(RUN)[2]}")
            os.write(1, f"\ntouch: {touch}\n".encode())
            if moment == len(touches) or (moment == touch and touches.count(touch) == 1):
                os.kill(own, signal.SIGSTOP)

    sys.addaudithook(note)
    try:
        COMMANDS[name]()
    except UserError as error:  # of those that do not go through `main`
        print(f"Error: {error}")
        sys.exit(2)


def start(home, name, moment=None, log="log"):
    return Process(home, home / log, _watched, name, moment)


def _until(condition, process):
    while process.is_alive() and not condition():
        time.sleep(0.02)


def interleave(home, first, moment, second, kill):
    """The exit code and the output of each. The second runs to its end, or until it has to wait for the first."""

    def is_frozen():
        try:
            return psutil.Process(one.pid).status() == psutil.STATUS_STOPPED
        except psutil.NoSuchProcess:
            return False

    one = start(home, first, moment, "first.log")
    _until(is_frozen, one)
    assert one.is_alive(), f"{first} has ended before {moment}:\n{one.output}"
    other = start(home, second, log="second.log")
    _until(lambda: "Waiting for another command" in other.output, other)
    os.kill(one.pid, signal.SIGKILL if kill else signal.SIGCONT)
    return [(process.wait(), process.output) for process in (one, other)]
