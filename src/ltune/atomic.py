"""Writing so that a crash at any moment leaves the old version or the new one, never a part."""

import json
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from ltune.errors import UserError, first_line


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a folder that cannot be written."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or first_line(error)
        raise UserError(f"Cannot write {path}: {reason}. Free some space, or choose another folder.") from error


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _sync(path: Path) -> None:
    on_windows = sys.platform == "win32"  # it cannot open a folder, and syncs only what is open for writing
    if on_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if on_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name beside `path`. The file or folder written there takes the place of `path` if all goes well."""
    partial, previous = (path.with_name(f".{path.name}.{suffix}") for suffix in ("partial", "previous"))
    with writing(path):
        folder_is_new = not path.parent.exists()
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        try:
            yield partial
            for written in (*partial.rglob("*"), partial) if partial.is_dir() else (partial,):
                _sync(written)
            if path.is_dir() and partial.is_dir():
                _remove(previous)
                path.rename(previous)
            partial.replace(path)
            _sync(path.parent)
            _remove(previous)
        finally:
            _remove(partial)
            if folder_is_new and not any(path.parent.iterdir()):
                path.parent.rmdir()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def link(source: Path, path: Path) -> None:
    """A second name for a file, or a copy where the file system has no hard links."""
    with replacing(path) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)


def json_line(row: object) -> str:
    """Readable, and writable as UTF-8 even with half a surrogate pair, which an unused column may hold."""
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode()
