"""Embeddings as a file: a NumPy array, or JSON lines that say which row each is of."""

import sys
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from numpy.lib.format import write_array_header_1_0
from torch import Tensor

from ltune.atomic import json_line, replacing
from ltune.data.retrieval.passages import Passage
from ltune.errors import require
from ltune.run.ownership import check_rows_file

_KEYS = ("source", "line", "id", "embedding")


def check_output(path: Path, passages: list[Passage], overwrite: bool) -> None:
    require(path.suffix in (".npy", ".jsonl"), "--output must end in .npy or .jsonl.")
    if path.suffix == ".jsonl":
        check_rows_file("--output", path, _KEYS, {passage.source for passage in passages})
    require(not path.is_dir(), f"--output needs a file name, and {path} is a folder.")
    require(overwrite or not path.exists(), f"{path} exists. Add --overwrite to replace it, or choose another name.")


def write_vectors(path: Path | None, passages: list[Passage], chunks: Iterable[Tensor], width: int) -> None:
    """Without a path, JSON lines go to standard output."""
    with ExitStack() as stack:
        partial = path and stack.enter_context(replacing(path))
        if path and partial and path.suffix == ".npy":
            array = stack.enter_context(partial.open("wb"))
            write_array_header_1_0(array, {"descr": "<f4", "fortran_order": False, "shape": (len(passages), width)})
            array.writelines(chunk.numpy().astype("<f4").tobytes() for chunk in chunks)
            return
        file = stack.enter_context(partial.open("w", encoding="utf-8")) if partial else sys.stdout
        for passage, vector in zip(passages, (row for chunk in chunks for row in chunk.tolist()), strict=True):
            print(json_line(dict(zip(_KEYS, (*passage[:3], vector), strict=True))), file=file)
