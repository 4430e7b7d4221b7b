"""Bytes to lines of text: compression, encodings and line ends."""

import codecs
import io
import json
import lzma
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow

from ltune.data.reading.rows import MAX_ROW_CHARACTERS, BadRow, Row, check_unpacked, source_line, too_large
from ltune.errors import UserError, first_line

CHUNK = 2**20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd"}
COMMON_ENCODINGS = {
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "gbk": "Simplified Chinese",
    "big5": "Traditional Chinese",
    "cp932": "Japanese",
    "cp949": "Korean",
    "utf-16-le": "UTF-16",
    "utf-8": "UTF-8 with damaged rows",
}
"""What Excel's CSV is in, by the language of Windows, and then two other reasons for a file not to be UTF-8."""
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_UNDECODED = re.compile("[\udc80-\udcff]")
"""What `surrogateescape` leaves of a byte that has no meaning."""


class WrongEncoding(UserError):
    """The remedy is the source's `encoding`."""

    place: str | None = None
    """The file and line that are not UTF-8, if no encoding was named."""


def open_bytes(path: Path) -> Any:
    """Decompressed as its suffix says. Arrow has every codec but xz."""
    codec = COMPRESSIONS.get(path.suffix.lower())
    return lzma.open(path) if codec == "xz" else pyarrow.input_stream(path.open("rb"), codec)


@lru_cache(maxsize=1024)
def _check_unpacked_size(path: Path, _changed: int) -> None:
    """Only unpacking tells the size, but that is far quicker than reading the rows."""
    size = 0
    with open_bytes(path) as file:
        while chunk := file.read(CHUNK):
            size += len(chunk)
            check_unpacked(path, size, "If that is right, unpack it, and name the unpacked file.")


def _not_utf8(path: Path, line: int, likeliest: str) -> WrongEncoding:
    source = source_line(path, encoding=likeliest)
    others = ", ".join(f"{name} ({label})" for name, label in COMMON_ENCODINGS.items() if name != likeliest)
    error = WrongEncoding(
        f"{path}:{line} is not UTF-8. Save it as UTF-8 (in Excel: CSV UTF-8), or name its encoding in its source. "
        f"For {COMMON_ENCODINGS[likeliest]} text:\n  {source}\nOthers: {others}."
    )
    error.place = f"{path}:{line}"
    return error


class TextFile(NamedTuple):
    path: Path
    encoding: str | None = None

    def _declared_encoding(self) -> str | None:
        """The one that the source names, or else a byte order mark's."""
        with open_bytes(self.path) as file:
            start = file.read(8)
        marked = json.detect_encoding(start) if start.startswith(_BYTE_ORDER_MARKS) else None
        if marked and self.encoding and not codecs.lookup(self.encoding).name.startswith(marked.removesuffix("-sig")):
            raise WrongEncoding(f"{self.path} has the byte order mark of {marked}. Remove `encoding: {self.encoding}`.")
        if b"\0" in start and not (self.encoding or marked):  # valid UTF-8, but never text
            raise _not_utf8(self.path, 1, "utf-16-le")
        return self.encoding or marked

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """If its first line ends in CRLF or CR, all such line ends become LF.

        In a declared encoding, a bad byte is damage to one row, and is left to `undecoded`. Without one, it more
        likely means another encoding, whose other rows may pass for UTF-8, so the whole file is refused.
        """
        path, declared = self.path, None
        try:
            if path.suffix.lower() in COMPRESSIONS:
                _check_unpacked_size(path, path.stat().st_ctime_ns)
            declared = self._declared_encoding()
            encoding, errors = (declared, "surrogateescape") if declared else ("utf-8", "strict")
            with io.TextIOWrapper(open_bytes(path), encoding, errors, newline="") as file:
                first = file.readline(MAX_ROW_CHARACTERS)
            newline = None if first.endswith(("\r\n", "\r")) else "\n"
            with io.TextIOWrapper(open_bytes(path), encoding, errors, newline) as file:
                if first.startswith("\ufeff"):  # the mark of an encoding that was named without it
                    file.read(1)
                yield file
        except UnicodeError as error:
            if declared:
                raise WrongEncoding(f"{path} is not {declared} text: {first_line(error)}. Check `encoding`.") from None
            with self._replace(encoding="utf-8").open() as lenient:
                line = next((number for number, text in read_lines(lenient) if isinstance(text, BadRow)), 1)
            raise _not_utf8(path, line, "cp1252") from None
        except (OSError, EOFError, lzma.LZMAError) as error:
            raise UserError(f"Cannot read {path}: {first_line(error)}.") from None


def undecoded(text: str) -> BadRow | None:
    if text.isascii() or not (found := _UNDECODED.search(text)):
        return None
    return BadRow("invalid text", f"the byte {ord(found[0]) - 0xDC00:#x} has no meaning; fix it, or check `encoding`")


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
