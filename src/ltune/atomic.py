"""Writing so that a crash, or a second writer, at any moment leaves the old version or the new one, never a part."""

import errno
import json
import logging
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from ltune.errors import UserError, first_line, lack_of_space

if sys.platform != "win32":
    import fcntl

log = logging.getLogger(__name__)

_HELD: set[tuple[int, Path]] = set()
"""Lock files, each with the thread that holds it."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a full disk or a folder that cannot be written."""
    try:
        yield
    except Exception as error:
        # tokenizers passes the system's error on as a plain Exception, in Rust's words.
        if not (
            isinstance(error, OSError | SafetensorError) or (type(error) is Exception and "(os error" in str(error))
        ):
            raise
        reason = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, shutil.Error) and isinstance(error.args[0], list):  # copytree lists each file's failure
            reason = error.args[0][0][2]
        is_misplaced = isinstance(error, FileExistsError | NotADirectoryError | PermissionError)
        remedy = "Choose another folder." if is_misplaced else "Free some space, or choose another folder."
        raise UserError(f"Cannot write {path}: {reason}. {remedy}") from error


@contextmanager
def short_of_space(place: str | Path) -> Iterator[None]:
    """Report a full disk under whatever writes without `writing`, such as a logger. `place` is the likely one."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if not (cause := lack_of_space(error)):
            raise
        raise UserError(f"Cannot write {cause.filename or place}: {cause.strerror}. Free some space.") from error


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


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


@contextmanager
def _holding(lock: Path, subject: Path) -> Iterator[None]:
    """The file is there only while it is held. filelock cannot remove its own safely, but on Windows."""
    if sys.platform == "win32":
        with FileLock(lock):
            yield
        return
    while True:
        with writing(subject):
            lock.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            with writing(subject):
                _lock(descriptor, subject)
            if not _is_named(descriptor, lock):
                continue  # its last holder has removed it
            try:
                yield
            finally:
                _remove(lock)
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked worker may have the file open too
            return
        finally:
            os.close(descriptor)


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


def _lock(descriptor: int, subject: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        log.info(f"Waiting for another command that is writing to {subject}.")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno != errno.ENOSYS:  # Lustre has no locks unless it is mounted with them
            raise


@contextmanager
def claimed(path: Path, subject: Path | None = None) -> Iterator[None]:
    """Wait to be the only writer of `path`, which messages call `subject`. Claims nest, and end with their process."""
    lock = _beside(path.parent.resolve() / path.name, "claim")
    if (key := (threading.get_ident(), lock)) in _HELD:
        yield
        return
    with writing(subject or path):
        folder_is_new = not lock.parent.exists()
    try:
        with _holding(lock, subject or path):
            _HELD.add(key)
            previous = _beside(path, "previous")
            if previous.is_dir() and not path.exists():  # its last writer was killed between two renames
                previous.rename(path)
            yield
    finally:
        _HELD.discard(key)
        if folder_is_new:
            with suppress(OSError):  # unless it is empty
                lock.parent.rmdir()


def recover(path: Path) -> None:
    """Put back a folder whose writer was killed while replacing it."""
    if _beside(path, "previous").is_dir():
        with claimed(path):
            pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a name beside `path`. The file or folder written there takes the place of `path` if all goes well."""
    partial, previous = _beside(path, "partial"), _beside(path, "previous")
    with writing(path), claimed(path):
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
