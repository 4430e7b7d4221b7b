"""`job.log`: what the commands that have worked on a run have said."""

import logging
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ltune.display import printable
from ltune.errors import Stopped, UserError

LOG = "job.log"
_PROMPT = "$ ltune "
_WAITING_MESSAGES = 1000


def first_command(log: Path) -> str | None:
    """The arguments that the log opens with. None if it has no line yet, and empty if it is not ltune's."""
    with suppress(OSError), log.open("rb") as file:
        if line := file.read(4096).decode(errors="replace").lstrip().partition("\n")[0]:
            return line.removeprefix(_PROMPT) if line.startswith(_PROMPT) else ""
    return None


def heading(words: str) -> str:
    return f"\n{_PROMPT}{words}"


class RunLog(logging.Handler):
    """A copy of the messages of a command from a shell.

    They wait until it has passed its checks, since one that is refused changes no file. The work never depends on it.
    """

    def __init__(self, command: str) -> None:
        super().__init__()
        self.command, self._waiting = command, deque[str](maxlen=_WAITING_MESSAGES)
        self.path: Path | None = None

    @classmethod
    def current(cls) -> "RunLog | None":
        return next((handler for handler in logging.getLogger("ltune").handlers if isinstance(handler, cls)), None)

    def begin(self, path: Path) -> None:
        """Unless that is a link or a user's own file. The flags are left out, since one may hold a key."""
        if self.path or path.is_symlink() or first_command(path) == "":
            return
        self.path = path
        self.write("\n".join([heading(self.command), *self._waiting]))

    def write(self, text: str) -> None:
        if not self.path:
            self._waiting.append(text)
            return
        with suppress(OSError), self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{text}\n")

    @contextmanager
    def noting_the_end(self) -> Iterator[None]:
        try:
            yield
        except (Stopped, KeyboardInterrupt):
            self.write("Stopped.")
            raise
        except Exception as error:
            self.write(printable(f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc().strip()))
            raise
        self.write("Done.")

    def emit(self, record: logging.LogRecord) -> None:
        self.write(self.format(record))
