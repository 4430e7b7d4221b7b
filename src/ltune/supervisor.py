"""A second Python process that runs functions for this one. Results and errors come back as values.

It may crash, hang or fill the memory without harm to its parent, and it ends when its parent does, however that ends.
"""

import os
import pickle
import runpy
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO, Any, TypeVar

import psutil

from ltune.errors import Crashed, UserError, described

T = TypeVar("T")


def _send(process: subprocess.Popen[bytes], *messages: bytes | None) -> None:
    """Each is a pickled call. None says that no more will come."""
    assert process.stdin
    for message in messages:
        pickle.dump(message, process.stdin)
    process.stdin.flush()


class Child:
    """The first call starts its process, and so does the first after that has ended.

    All that it prints goes to `log`, or else to standard error. After `idle_seconds` without a call, it ends.
    """

    def __init__(
        self,
        log: Path | None = None,
        folder: Path | None = None,
        variables: Mapping[str, str] | None = None,
        idle_seconds: int = 0,
    ) -> None:
        self._log, self._folder, self._variables, self._idle_seconds = log, folder, variables, idle_seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._turn = threading.Lock()

    @property
    def is_running(self) -> bool:
        return bool(self._process and self._process.poll() is None)

    def _started(self) -> subprocess.Popen[bytes]:
        if not (self._process and self.is_running):
            self.kill()
            with self._log.open("ab") if self._log else nullcontext() as log:
                self._process = subprocess.Popen(
                    # With -P, a file in the folder cannot take the place of a library.
                    [sys.executable, "-P", "-m", __name__, str(self._idle_seconds)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    cwd=self._folder,
                    env=self._variables,
                    start_new_session=True,  # a terminal's Ctrl-C is for the parent to pass on
                )
        return self._process

    def submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """A `UserError` comes back as it is. Any other failure, and the end of the process, is `Crashed`."""
        process, call, future = self._started(), pickle.dumps((function, arguments)), Future[T]()

        def exchange() -> None:
            assert process.stdout
            try:
                with self._turn:
                    _send(process, call)
                    result, error = pickle.load(process.stdout)
            except (OSError, ValueError, EOFError, pickle.UnpicklingError):
                code = process.wait()
                ending = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
                error = Crashed(f"Its process {ending}.", code)
            if error:
                future.set_exception(error)
            else:
                future.set_result(result)

        threading.Thread(target=exchange, daemon=True).start()
        return future

    def call(self, function: Callable[..., T], *arguments: Any, timeout: float | None = None) -> T:
        return self.submit(function, *arguments).result(timeout)

    def detach(self, function: Callable[..., Any], *arguments: Any) -> None:
        """A last call, which nobody waits for, and which outlives this process."""
        process, self._process = self._started(), None
        _send(process, pickle.dumps((function, arguments)), None)
        threading.Thread(target=process.communicate, daemon=True).start()  # or it would stay behind as a zombie

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()

    def close(self) -> None:
        """Wait for the call that it is in, and let it exit in good order."""
        with self._turn:
            process, self._process = self._process, None
        if process:
            process.communicate(pickle.dumps(None))

    def kill(self) -> None:
        """With all the processes that it has started."""
        process, self._process = self._process, None
        if not process:
            return
        with suppress(psutil.NoSuchProcess):
            if process.poll() is None:
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
        with suppress(BrokenPipeError), process:
            process.kill()


def run_command(arguments: list[str]) -> None:
    """For a child: be `python -m ltune`, which is what Lightning runs again to start further ranks."""
    sys.argv[1:] = arguments
    try:
        runpy.run_module("ltune", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        raise end.__cause__ or end from None


def _listen(requests: IO[bytes], calls: SimpleQueue[bytes | None]) -> None:
    try:
        while call := pickle.load(requests):
            calls.put(call)
    except (EOFError, pickle.UnpicklingError):  # the parent has gone
        os._exit(1)
    calls.put(None)


def _answer(call: bytes) -> tuple[Any, Exception | None]:
    try:
        function, arguments = pickle.loads(call)
        return function(*arguments), None
    except UserError as error:
        return None, error
    except Exception as error:
        traceback.print_exc()
        crash = Crashed(described(error))
        crash.add_note(traceback.format_exc())
        return None, crash


def main() -> None:
    """The standard streams that it was given are the line to its parent, so the calls get others."""
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if sys.platform != "win32":  # a forked worker that kept the line open would hide this process's end
        os.register_at_fork(after_in_child=answers.close)
    calls, idle_seconds = SimpleQueue[bytes | None](), int(sys.argv[1]) or None
    threading.Thread(target=_listen, args=(requests, calls), daemon=True).start()
    try:
        with suppress(BrokenPipeError), answers:
            while call := calls.get(timeout=idle_seconds):
                pickle.dump(_answer(call), answers)
                answers.flush()
    except Empty:
        os._exit(0)


if __name__ == "__main__":
    main()
