"""Calling the user's functions: plain ones within a time limit, and async ones all at once."""

import asyncio
import inspect
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn


class TimeIsUp(BaseException):
    """No `Exception`, so that the function does not catch it by accident."""


def can_interrupt() -> bool:
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


@contextmanager
def within(seconds: float | None) -> Iterator[None]:
    """By a signal. A thread could be left behind, but not stopped, and 9**9**9 would hold up all others."""
    if seconds is None:
        yield
        return

    def interrupt(*_: Any) -> NoReturn:
        raise TimeIsUp

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since an async client stays bound to its first. A notebook's own is busy."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited(values: list[Any], seconds: float | None = None) -> list[Any]:
    """Each awaitable among them gives way to its result, or to what it raises."""

    async def settle(value: Any) -> Any:
        return await asyncio.wait_for(value, seconds) if inspect.isawaitable(value) else value

    async def settle_all() -> list[Any]:
        return await asyncio.gather(*map(settle, values), return_exceptions=True)

    if not any(map(inspect.isawaitable, values)):
        return values
    return asyncio.run_coroutine_threadsafe(settle_all(), _loop()).result()


def results_of(values: list[Any]) -> list[Any]:
    """As `awaited`, but the first fault is raised."""
    results = awaited(values)
    for error in (result for result in results if isinstance(result, BaseException)):
        raise error
    return results
