"""A folder of class folders, as rows of an `image` and its `label`."""

import json
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import xxhash

from ltune.data.reading.rows import BadRow, Row


class ImageFolder:
    def __init__(self, folder: Path, files: dict[Path, str]) -> None:
        """`files` are relative to `folder`, each with its label, if it has one."""
        self.name, self.folder, self._files = str(folder), str(folder), files

    def rows(self) -> Iterator[Row]:
        for number, (file, label) in enumerate(self._files.items(), 1):
            if label:
                yield Row(number, {"image": file.as_posix(), "label": label})
            else:
                yield Row(number, BadRow("an image without a label", f"{file} is in no class's folder"))

    @property
    def size(self) -> int:
        return len(self._files)

    @cached_property
    def fingerprint(self) -> str:
        """The token cache looks at the images' contents itself."""
        rows = [(file.as_posix(), label) for file, label in self._files.items()]
        return xxhash.xxh3_128_hexdigest(json.dumps(rows).encode())
