"""The images of a run's scored rows: files in the served folder, and those that the rows hold themselves."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from ltune.cache_root import cache_root
from ltune.web.ui.run_view import RunView
from ltune.web.ui.site import url
from ltune.web.ui.workspace import Workspace


class RowPictures:
    def __init__(self, workspace: Workspace, run: RunView) -> None:
        self._workspace, self._run = workspace, run

    @cached_property
    def _stores(self) -> list[Path]:
        return list(cache_root(self._run.settings.get("data.cache_dir")).glob("*/images"))

    def held(self, digest: str) -> Path | None:
        """An image that a row holds lies in the token cache, under its digest, until that is cleared."""
        paths = (store / digest for store in self._stores) if re.fullmatch(r"[0-9a-f]{32}", digest) else ()
        return next((path for path in paths if path.is_file()), None)

    def addresses(self, row: dict[str, Any]) -> list[str]:
        """Of those that can be shown."""
        files, digests, workspace = row.get("image_files", []), row.get("images", []), self._workspace
        inside = (name for name in files if workspace.has_file(name) and workspace.holds(workspace.from_here(name)))
        held = filter(self.held, digests) if len(digests) > len(files) else ()
        return [
            *(url("/files/picture", name=name) for name in inside),
            *(url("/run/picture", self._run, digest=digest) for digest in held),
        ]
