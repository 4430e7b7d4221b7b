"""The ways in which ltune's work ends early, and how it reads other libraries' errors."""

import difflib
import errno
import re
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|can't allocate memory|not enough memory|_ALLOC(ATION)?_FAILED", re.I)
"""Only torch's own GPU allocator has a class for it. The driver, cuBLAS, cuDNN, ROCm, MPS and the CPU's have words."""
_SOURCE_KEY = re.compile(r"^data\.(train|val):")


class UserError(Exception):
    """A fault that the user can fix. The message names the cause, the place and the fix."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key
        """The dotted config key to change, such as `data.cutoff_len`, if the fault is one key's."""


class Stopped(SystemExit):
    """A signal ended the run. The exit code is the shell's for Ctrl-C, or else for SIGTERM."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + (signal.SIGINT if signal_number == signal.SIGINT else signal.SIGTERM))


class Crashed(Exception):
    """A child process has ended with `code`, or has raised what is no `UserError`."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


def require(condition: object, message: str, key: str | None = None) -> None:
    if not condition:
        raise UserError(message, key)


@contextmanager
def about(key: str) -> Iterator[None]:
    """A fault in here that has no key of its own is this one's."""
    try:
        yield
    except UserError as error:
        error.key = error.key or key
        raise


@contextmanager
def given_as(argument: str) -> Iterator[None]:
    """A command reads its argument as it would `data.train` or `data.val`. A fault in here names the argument."""
    try:
        yield
    except UserError as error:
        raise UserError(_SOURCE_KEY.sub(f"{argument}:", str(error)), error.key) from None


def did_you_mean(word: str, candidates: Iterable[str]) -> str:
    """A sentence that offers the closest candidate, with a leading space, or nothing."""
    matches = difflib.get_close_matches(word, list(candidates), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's exception."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def described(error: BaseException) -> str:
    """Any exception, for a person. ltune's own say all that there is to say."""
    return str(error) if isinstance(error, UserError | Crashed) else f"{type(error).__name__}: {first_line(error)}"


def causes(error: BaseException) -> list[BaseException]:
    """An exception and all that led to it."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    """On the host or on a GPU. torch's exception goes by its name, so that asking needs no torch."""
    named = type(error).__name__ == "OutOfMemoryError"
    return named or isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def lack_of_space(error: BaseException) -> OSError | None:
    """The full disk, or the quota, that is behind a library's exception."""
    codes = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
    return next((cause for cause in causes(error) if isinstance(cause, OSError) and cause.errno in codes), None)
