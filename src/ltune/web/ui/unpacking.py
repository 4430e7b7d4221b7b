"""A zip file or a folder that was uploaded, as a folder of images and data files."""

import json
import re
import stat
import unicodedata
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from ltune.data.reading.folders import SUFFIXES, suffix_of
from ltune.errors import UserError, first_line, require
from ltune.images import pictures
from ltune.web.ui.workspace import check_name

MAX_FILES, MAX_BYTES = 20_000, 2 * 2**30
_MAX_DEPTH = 16
_CHUNK, _LIST_BYTES = 2**20, 2**24
_ENCRYPTED, _IN_UTF8 = 0x1, 0x800
_OF_THE_SYSTEM = re.compile(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini")
_TOO_MUCH = "Copy its files into the served folder, and name them here."


class _Entry(NamedTuple):
    name: str
    size: int
    content: Callable[[], Iterator[bytes]]


def _name_of(member: ZipInfo) -> str:
    """macOS writes UTF-8 without saying so, and a folder's name may be a label."""
    with suppress(UnicodeError):
        if not member.flag_bits & _IN_UTF8:
            return member.filename.encode("cp437").decode()
    return member.filename


def _zipped(file: IO[bytes]) -> list[_Entry]:
    def content(member: ZipInfo) -> Iterator[bytes]:
        """zipfile stops at the size that is declared. Only under these two methods does it hold no more in memory."""
        name, methods = _name_of(member), (ZIP_STORED, ZIP_DEFLATED)
        require(not stat.S_ISLNK(member.external_attr >> 16), f"{name} is a link. Pack the file itself.")
        require(not member.flag_bits & _ENCRYPTED, f"{name} has a password. Pack it without one.")
        require(member.compress_type in methods, f"{name} is packed in an unusual way. Pack it with Deflate.")
        with archive.open(member) as source:
            yield from iter(partial(source.read, _CHUNK), b"")

    archive = ZipFile(file)
    members = (member for member in archive.infolist() if not member.filename.endswith(("/", "\\")))
    return [_Entry(_name_of(member), member.file_size, partial(content, member)) for member in members]


def _listed(file: IO[bytes]) -> list[_Entry]:
    """As the page sends a folder: a line of JSON with each file's name and size, and then their contents."""

    def content(start: int, end: int) -> Iterator[bytes]:
        file.seek(start)
        for place in range(start, end, _CHUNK):
            yield file.read(min(_CHUNK, end - place))

    listing, entries, start = json.loads(file.readline(_LIST_BYTES)), [], file.tell()
    for name, size in listing:
        require(isinstance(name, str) and size >= 0, "The upload failed. Try again.")
        entries.append(_Entry(name, size, partial(content, start, start := start + size)))
    require(file.seek(0, 2) == start, "Its files changed while they were sent. Try again.")
    return entries


def _path_of(name: str) -> PurePosixPath:
    """macOS also takes accents apart, which a table that names the file does not."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    require(path.parts and not (path.is_absolute() or ".." in path.parts), f"{name} leads out of it. Pack it again.")
    is_plain = len(path.parts) <= _MAX_DEPTH and all(len(part.encode()) <= 255 for part in path.parts)
    require(is_plain and not re.search(r"[\x00-\x1f]", name), f"{name[:300]} cannot be a file's name here. Rename it.")
    return path


def _write(entries: list[_Entry], folder: Path) -> list[str]:
    named = [(_path_of(entry.name), entry) for entry in entries]
    named = [(path, entry) for path, entry in named if not any(map(_OF_THE_SYSTEM.fullmatch, path.parts))]
    is_wrapped = len({path.parts[0] for path, _ in named}) == 1 and all(len(path.parts) > 1 for path, _ in named)
    kept, left_out = dict[Path, _Entry](), []
    for path, entry in named:
        place = Path(*path.parts[is_wrapped:])
        if place.suffix.lower() in pictures.SUFFIXES or suffix_of(place) in SUFFIXES:
            check_name(place.name)
            require(kept.setdefault(place, entry) is entry, f"It has {path} twice. Pack it again.")
        else:
            left_out.append(place.as_posix())
    require(kept, f"It holds no images or data files. ltune reads {', '.join((*pictures.SUFFIXES, *SUFFIXES))}.")
    require(len(kept) <= MAX_FILES, f"It has more than {MAX_FILES:,} files. {_TOO_MUCH}")
    size = sum(entry.size for entry in kept.values())
    require(size <= MAX_BYTES, f"It would unpack to more than {MAX_BYTES // 2**30} GiB. {_TOO_MUCH}")
    for place, entry in kept.items():
        try:
            (folder / place).parent.mkdir(parents=True, exist_ok=True)
            with (folder / place).open("xb") as file:
                file.writelines(entry.content())
        except (FileExistsError, NotADirectoryError):
            raise UserError(f"{place} has the name of another file in it. Rename one.") from None
    return sorted(left_out)


def unpack(upload: Path, is_zip: bool, folder: Path) -> list[str]:
    """Returns the files that are left out. A folder that holds all the others is `folder` itself."""
    try:
        with upload.open("rb") as file:
            return _write((_zipped if is_zip else _listed)(file), folder)
    except (BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, TypeError) as error:
        raise UserError(f"It is damaged ({first_line(error)}). Pack it again.") from None
