"""What ltune has logged, as a page may show it."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import BufferingHandler
from pathlib import Path

from ltune.display import printable

TOKEN_REFUSAL = "This holds a Hub token, which would be saved with the run. Set HF_TOKEN in the shell instead."
HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHOWN_BYTES = 2**15


def without_tokens(text: str) -> str:
    return HUB_TOKEN.sub("hf_...", text)


def tail(log: Path, start: int = 0) -> str:
    """Its end, as a terminal would have left it."""
    if not log.is_file():
        return ""
    with log.open("rb") as file:
        if file.seek(max(start, log.stat().st_size - _SHOWN_BYTES)) > start:
            file.readline()
        text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", file.read().decode(errors="replace"))
    lines = (line.rstrip("\r").rpartition("\r")[2].rstrip() for line in text.split("\n"))
    return printable(without_tokens(re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()))


@contextmanager
def logged_warnings() -> Iterator[list[str]]:
    """Those of this thread. The list is filled as the block ends."""
    logger, handler, found = logging.getLogger("ltune"), BufferingHandler(1000), list[str]()
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield found
    finally:
        logger.removeHandler(handler)
    found += [record.getMessage() for record in handler.buffer if record.thread == threading.get_ident()]
