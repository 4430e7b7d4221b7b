"""A folder of class folders, as rows of an `image` and its `label`."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import xxhash

from ltune.data.reading.rows import BadRow, Row


class ImageFolder:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        """`files` are relative to `folder`."""
        self.name, self.folder, self._files = str(folder), str(folder), files

    def rows(self) -> Iterator[Row]:
        for number, file in enumerate(self._files, 1):
            if file.parent.name:
                yield Row(number, {"image": file.as_posix(), "label": file.parent.name})
            else:
                yield Row(number, BadRow("an image without a label", f"{file} is in no class's folder"))

    @property
    def size(self) -> int:
        return len(self._files)

    @cached_property
    def fingerprint(self) -> str:
        """The token cache looks at the images' contents itself."""
        return xxhash.xxh3_128_hexdigest(json.dumps([file.as_posix() for file in self._files]).encode())
