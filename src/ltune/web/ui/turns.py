"""When a queued command may start, and on which GPUs. Each works that out for itself, from the others' statuses."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from ltune.run.folder import RunFolder
from ltune.run.status import Status, is_held, read_status
from ltune.sweep import gpus
from ltune.sweep.state import FILE as SWEEP_FILE
from ltune.web.ui.workspace import Workspace

SHARE = 0
"""In place of a count: as many of the free GPUs as leaves each waiting command the same number."""


def wanted_gpus(command: str, settings: dict[str, Any]) -> int | None:
    """None for the whole machine: that of a sweep, which picks its own, and of a config that names its devices."""
    if command != "fit":
        return None if command == "sweep" else 1
    devices, is_plain = settings.get("trainer.devices", "auto"), settings.get("trainer.strategy", "auto") == "auto"
    if settings.get("trainer.accelerator") == "cpu" or settings.get("trainer.num_nodes", 1) != 1:
        return None
    if devices == "auto":
        return SHARE if is_plain else None
    return int(devices) if str(devices).isdecimal() and int(devices) else None


def _busy(workspace: Workspace) -> dict[Path, Status | None]:
    """Those that work first, and then the queue in its order. A sweep stands for its trials."""
    found: dict[Path, Status | None] = {}
    for folder in map(RunFolder, workspace.runs()):
        status, parent = read_status(folder), folder.path.parent
        is_active = bool(status and status.is_active)
        if (is_active or is_held(folder.lock)) and not (parent in found and (parent / SWEEP_FILE).exists()):
            found[folder.path] = status if is_active else None
    return dict(sorted(found.items(), key=lambda item: item[1].began if item[1] and item[1].state == "queued" else 0))


def _is_ahead(other: Status | None, queued: Status) -> bool:
    return not other or other.state != "queued" or other.began < queued.began


def ahead_of(workspace: Workspace, queued: Status) -> list[Path]:
    """The runs that are being worked on, and those that were queued earlier."""
    return [path for path, other in _busy(workspace).items() if _is_ahead(other, queued)]


def has_several_gpus() -> bool:
    """By NVIDIA's device files. Asking torch would hold up every command on every machine by seconds."""
    return len(list(Path("/dev").glob("nvidia[0-9]*"))) > 1


@lru_cache(maxsize=1)
def _free_gpus(taken: frozenset[str]) -> list[str]:
    """Measured again whenever a command gives its own back."""
    return [name for name, free in gpus.visible_gpus().items() if free >= gpus.FREE_FRACTION and name not in taken]


def claim(workspace: Workspace, queued: Status, wanted: int | None) -> list[str] | None:
    """None while it must wait. Then its GPUs, or none in particular if it has the machine to itself."""
    busy = _busy(workspace).values()
    ahead = [other for other in busy if _is_ahead(other, queued)]
    if wanted is not None and has_several_gpus() and all(other and other.gpus for other in ahead):
        free = _free_gpus(frozenset(name for other in ahead if other for name in other.gpus))
        if len(free) >= (count := wanted or max(len(free) // max(len(busy) - len(ahead), 1), 1)):
            return free[:count]
    return None if ahead else []
