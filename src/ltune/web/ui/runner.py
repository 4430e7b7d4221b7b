"""The detached process behind a job: it waits for its turn, runs the command, and notes how that ended.

There is no scheduler to keep alive. A runner goes when no earlier job is left and no run is being written.
"""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ltune.run.folder import RunFolder
from ltune.web.ui.home import Home
from ltune.web.ui.jobs import LTUNE, Job, JobRecord
from ltune.web.ui.locks import is_held

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
"""Training saves at the first, and ends at once at the second."""


def _is_ahead(folder: Path, record: JobRecord) -> bool:
    job = Job(folder)
    other = job.is_alive() and job.read()
    return bool(other and other.queued < record.queued) or is_held(RunFolder(folder).lock)


def _run(job: Job, record: JobRecord) -> int:
    home = Home(Path.cwd())
    while not job.stop_requests and any(_is_ahead(folder, record) for folder in home.runs()):
        time.sleep(1)
    if job.stop_requests:
        return 128 + signal.SIGTERM
    record.started, record.log_start = time.time(), job.log.stat().st_size
    job.write(record)
    print(f"\n$ {record.command}", file=sys.stderr, flush=True)
    process, sent = subprocess.Popen([*LTUNE, *record.arguments], stdout=sys.stderr), 0
    while process.poll() is None:
        if sent < min(job.stop_requests, len(_SIGNALS)):
            process.send_signal(_SIGNALS[sent])
            sent += 1
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    return process.returncode


def main(folder: str, *arguments: str) -> None:
    job, record = Job(Path(folder)), JobRecord(list(arguments), time.time())
    with FileLock(job.lock, timeout=1):
        job.write(record)
        print("queued", flush=True)
        record.exit_code = _run(job, record)
        if job.record.exists():  # a folder that has been deleted stays deleted
            job.write(record)


if __name__ == "__main__":
    main(*sys.argv[1:])
