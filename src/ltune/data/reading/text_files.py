"""Bytes to lines of text: compression, encodings and line ends."""

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ltune.data.reading.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from ltune.errors import UserError, first_line, require

log = logging.getLogger(__name__)

CHUNK = 2**20
_NAME_IT = "name the file's encoding in its source, as in {path: FILE, encoding: gbk}"
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What `surrogateescape` leaves of a byte that has no meaning."""


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), "zstd")


COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def _open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"  # browsers unpack such a file, or pack it, and keep its name
    suffix = ".gz" if is_gzip else path.suffix.lower().removesuffix(".gz")
    return COMPRESSIONS[suffix](path) if suffix in COMPRESSIONS else path.open("rb")


@lru_cache(maxsize=1024)
def _encoding(path: Path, rules: int, _changed: int) -> str:
    """A byte order mark's, else UTF-8, unless most of what is not ASCII is not UTF-8 either: Excel's Windows-1252."""
    with _open_bytes(path) as file:
        start = file.read(8)
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)):
        return json.detect_encoding(start)
    require(b"\0" not in start, f"{path} is binary, or UTF-16 without a byte order mark. If it is text, {_NAME_IT}.")
    bad = good = first = 0
    with io.TextIOWrapper(_open_bytes(path), "utf-8", "surrogateescape") as text:
        while chunk := text.read(CHUNK):
            first += 0 if bad else _UNDECODED.split(chunk, maxsplit=1)[0].count("\n")
            count = len(_UNDECODED.findall(chunk))
            bad, good = bad + count, good + len(chunk) - len(chunk.encode("ascii", "ignore")) - count
    if bad <= (good if rules > 1 else 0):
        return "utf-8"
    log.warning(f"{path}:{first + 1} is not UTF-8, so the file is read as Windows-1252. If it is not that, {_NAME_IT}.")
    return "cp1252"


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None
    rules: int = 2

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """If its first line ends in CRLF or CR, all such line ends become LF. Bad bytes are left to `undecoded`."""
        path = self.path
        try:
            encoding = self.encoding or _encoding(path, self.rules, path.stat().st_ctime_ns)
            with io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape", newline="") as file:
                first = file.readline(MAX_ROW_CHARACTERS)
            newline = None if first.endswith(("\r\n", "\r")) else "\n"
            with io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape", newline) as file:
                file.read(first.startswith("\ufeff"))  # the mark of an encoding that was named without it
                yield file
        except UnicodeError as error:
            raise UserError(
                f"{path} is not valid text ({first_line(error)}). Save it as UTF-8, or {_NAME_IT}."
            ) from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}.") from None


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return BadRow("invalid text", f"the byte {ord(found[0]) - 0xDC00:#x} has no meaning; fix it, or {_NAME_IT}")


def read_lines(file: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    """The numbered lines that are not blank. One that is too long is passed over, never held whole."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            yield number, too_large()
            while line and not line.endswith("\n"):
                line = file.readline(CHUNK)
        elif not line.isspace():
            yield number, undecoded(line) or line.removesuffix("\n").removesuffix("\r")


def read_text(source: TextFile) -> Iterator[Row]:
    """A plain text file: one row for each line."""
    with source.open() as file:
        for number, line in read_lines(file):
            yield Row(number, line if isinstance(line, BadRow) else {"text": line})
