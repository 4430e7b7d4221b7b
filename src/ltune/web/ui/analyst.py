"""A process that has torch and the tokenizers loaded, so that the server need not, and a preview takes a moment."""

import asyncio
import importlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from ltune.errors import UserError, first_line

Command = Callable[[list[str]], None]
"""Runs ltune's command line in the calling process."""
_IDLE_SECONDS = 300
_PATIENCE_SECONDS = 20
"""A question that nobody waits for is left to finish for this long, since a new process takes seconds too."""


def _answer_questions(pipe: Connection, folder: Path, command: Command) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the server hears the same Ctrl-C, and ends this process
    os.chdir(folder)
    questions = importlib.import_module("ltune.web.ui.questions").Questions(command)
    while True:
        try:
            name, arguments = pipe.recv()
        except EOFError:
            return
        try:
            answer = getattr(questions, name)(*arguments)
        except UserError as error:
            answer = UserError(str(error))
        except Exception as error:
            traceback.print_exc()
            answer = UserError(f"{type(error).__name__}: {first_line(error)}")
        pipe.send(answer)


class Analyst:
    """It starts at the first question, and ends when idle, which frees its memory."""

    def __init__(self, folder: Path, command: Command) -> None:
        self._setting = folder, command
        self._turn = asyncio.Lock()
        self._running: tuple[Any, Connection] | None = None
        self._idle: asyncio.TimerHandle | None = None

    def start(self) -> Connection:
        if not self._running:
            context = multiprocessing.get_context("spawn")
            ours, theirs = context.Pipe()
            process = context.Process(target=_answer_questions, args=(theirs, *self._setting))
            process.start()
            theirs.close()
            self._running = process, ours
        self._end_after(_IDLE_SECONDS)
        return self._running[1]

    def close(self) -> None:
        if self._running:
            (process, pipe), self._running = self._running, None
            process.kill()
            process.join()
            pipe.close()

    def _end_after(self, seconds: float) -> None:
        if self._idle:
            self._idle.cancel()
        self._idle = asyncio.get_running_loop().call_later(seconds, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if not self._turn.locked():
            self.close()

    async def ask(self, is_unwanted: Callable[[], Awaitable[bool]], question: str, *arguments: Any) -> Any:
        """Calls that method of `Questions`."""
        try:
            return await self._ask(is_unwanted, question, arguments)
        except asyncio.CancelledError:  # which would leave a traceback at Ctrl-C
            self.close()
            raise UserError("The server is stopping.") from None

    async def _ask(self, is_unwanted: Callable[[], Awaitable[bool]], question: str, arguments: tuple[Any, ...]) -> Any:
        async with self._turn:
            if await is_unwanted():
                raise UserError("Nobody waits for the answer.")
            pipe, began = self.start(), time.monotonic()
            try:
                await asyncio.to_thread(pipe.send, (question, arguments))
                while not await asyncio.to_thread(pipe.poll, 0.2):
                    if time.monotonic() - began > _PATIENCE_SECONDS and await is_unwanted():
                        raise EOFError
                answer = pipe.recv()
            except (EOFError, OSError):
                self.close()
                raise UserError("The process that reads the data was killed, perhaps for lack of memory.") from None
            self._end_after(_IDLE_SECONDS)
        if isinstance(answer, UserError):
            raise answer
        return answer
