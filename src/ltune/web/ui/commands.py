"""The commands that the pages start. Each is a detached process that waits for its own turn, with no scheduler."""

import faulthandler
import os
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress

from ltune.atomic import writing
from ltune.errors import require
from ltune.run.folder import RunFolder
from ltune.run.log import LOG, heading
from ltune.run.status import Process, Status, is_held, noting_the_end, read_status, update_status, write_status
from ltune.supervisor import Child, run_command
from ltune.sweep.gpus import visibility_variable
from ltune.web.ui import turns
from ltune.web.ui.logs import HUB_TOKEN, TOKEN_REFUSAL
from ltune.web.ui.workspace import Workspace

SUBMITTING = threading.Lock()
"""Whoever holds it knows that no page starts a command meanwhile."""


def _run_in_turn(workspace: Workspace, folder: RunFolder, queued: Status, wanted: int | None) -> None:
    faulthandler.enable()  # no parent is left to tell of a crash
    with suppress(KeyboardInterrupt), noting_the_end(folder):
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        while (gpus := turns.claim(workspace, queued, wanted)) is None:
            time.sleep(1)
        if gpus:
            os.environ[visibility_variable()] = ",".join(gpus)
        update_status(folder, state="running", gpus=gpus)
        print(heading(shlex.join(queued.arguments)), file=sys.stderr, flush=True)
        run_command(queued.arguments)


def submit(workspace: Workspace, folder: RunFolder, arguments: list[str], wanted: int | None) -> None:
    """Returns once the command has its place in the queue. `wanted` is its count of GPUs."""
    log, name = folder.path / LOG, workspace.name_of(folder.path)
    with SUBMITTING, writing(folder.path):
        status = read_status(folder)
        is_busy = (status and status.is_active) or is_held(folder.lock)
        require(not is_busy, f"{name} is busy. Wait for it, or stop it.")
        require(not any(map(HUB_TOKEN.search, arguments)), TOKEN_REFUSAL)
        require(workspace.holds(log), f"{log} leads outside {workspace.path}. Remove it.")
        child = Child(log, workspace.path)
        try:
            process = child.call(Process.of)
            queued = Status(arguments[0], "queued", process, arguments=arguments, log_start=log.stat().st_size)
            write_status(folder, queued)
            child.detach(_run_in_turn, workspace, folder, queued, wanted)
        finally:
            child.kill()  # unless it is detached
