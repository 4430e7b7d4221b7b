"""Whether a process holds a lock file. The system frees such a lock however its process ends."""

from pathlib import Path


def is_held(lock: Path) -> bool:
    """It asks for a shared lock, so that two who look at once do not take each other for the holder."""
    import fcntl  # Windows has none

    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
