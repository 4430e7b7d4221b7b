"""Bytes to lines of text: compression, encodings and line ends."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, TextIO, cast

from ltune.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from ltune.errors import UserError, first_line

log = logging.getLogger(__name__)

CHUNK = 2**20
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if compressed else path.open("rb")


@lru_cache(maxsize=1024)
def _encoding(path: Path, _changed: int) -> str:
    """A file is opened several times; the cache makes that one scan and one warning."""
    with _open_bytes(path) as file:
        chunk = file.read(CHUNK)
        for mark, encoding in _MARKS.items():
            if chunk.startswith(mark):
                return encoding
        if b"\0" in chunk[:8]:
            raise UserError(f"{path} is binary, or UTF-16 without a byte order mark. Save it as UTF-8 text.")
        decoder, line = codecs.getincrementaldecoder("utf-8")(), 1
        try:
            while chunk:
                line += decoder.decode(chunk).count("\n")
                chunk = file.read(CHUNK)
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            log.warning(f"{path}:{line} is not UTF-8, so the file is read as Windows-1252. Check its accents.")
            return "cp1252"
    return "utf-8"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file of text. If its first line ends in CRLF or CR, all such line ends become LF."""
    try:
        encoding = _encoding(path, path.stat().st_ctime_ns)
        with io.TextIOWrapper(_open_bytes(path), encoding, newline="") as file:
            translate = file.readline(MAX_ROW_CHARACTERS).endswith(("\r\n", "\r"))
        with io.TextIOWrapper(_open_bytes(path), encoding, newline=None if translate else "\n") as file:
            yield file
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({first_line(error)}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}.") from None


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
            yield number, line.removesuffix("\n").removesuffix("\r")


def read_text(path: Path) -> Iterator[Row]:
    """A plain text file: one row for each line."""
    with open_text(path) as file:
        for number, line in read_lines(file):
            yield Row(number, line if isinstance(line, BadRow) else {"text": line})
