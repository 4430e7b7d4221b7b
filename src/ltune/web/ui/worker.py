"""A process that has torch and the tokenizers loaded, so that the server need not, and a preview takes a moment."""

import asyncio
import importlib
import time
from pathlib import Path
from typing import Any

from starlette.requests import Request

from ltune.errors import Crashed, UserError, require
from ltune.supervisor import Child

_IDLE_SECONDS = 300
_PATIENCE_SECONDS = 20
"""A question that nobody waits for is left to finish for this long, since a new process takes seconds too."""


def answer(question: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module("ltune.web.ui.questions"), question)(*arguments)


class Worker:
    def __init__(self, folder: Path) -> None:
        self.child = Child(folder=folder, idle_seconds=_IDLE_SECONDS)
        self._turn = asyncio.Lock()

    def warm_up(self) -> None:
        self.child.submit(answer, "is_gated", ".")

    async def ask(self, request: Request, question: str, *arguments: Any) -> Any:
        """Calls that function of `questions`."""
        try:
            async with self._turn:
                require(not await request.is_disconnected(), "Nobody waits for the answer.")
                pending, began = asyncio.wrap_future(self.child.submit(answer, question, *arguments)), time.monotonic()
                while not pending.done():
                    await asyncio.wait([pending], timeout=1)
                    if time.monotonic() - began > _PATIENCE_SECONDS and await request.is_disconnected():
                        self.child.kill()
                return pending.result()
        except Crashed as error:
            killed = "The process that reads the data was killed, perhaps for lack of memory."
            raise UserError(str(error) if error.code is None else killed) from None
        except asyncio.CancelledError:  # which would leave a traceback at Ctrl-C
            raise UserError("The server is stopping.") from None
