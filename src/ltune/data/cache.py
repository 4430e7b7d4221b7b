"""Tokenized sources on disk: written once, keyed on content, and read through memory maps.

A cache entry is a folder of flat arrays, so neither writing nor reading holds a source in memory:
`ids` and `trained` have an entry for each token, `sequences` and `examples` say where each one lies.
"""

import json
import shutil
import signal
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from tqdm import tqdm

from ltune import __version__
from ltune.data.reading.reader import Reader, Selected
from ltune.data.reading.rows import SHOWN_ROWS, BadRow, Row, Tally
from ltune.data.shapes.shape import Shape
from ltune.data.tokens.encode import Encoded, Encoder
from ltune.errors import UserError
from ltune.hub import cache_folder
from ltune.types import REJECTED, Example, Sequence, count_tokens

FORMAT_VERSION = 2
_CHUNK_ROWS = 256
_DTYPES: dict[str, Any] = {
    "ids": np.int32,
    "trained": np.bool_,
    "sequences": [("start", "i8"), ("length", "i4"), ("role", "i4"), ("bag", "i4")],
    "examples": [
        *[("row", "i8"), ("line", "i8"), ("first", "i8"), ("count", "i4"), ("table", "i4")],
        *[("tokens", "i4"), ("longest", "i4"), ("trained", "i4"), ("cut", "i4"), ("cut_trained", "i4")],
        *[("hash", "u8"), ("prompt_hash", "u8")],
    ],
}

_Job = tuple[str, Shape, Row]
_worker_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _worker_encoder  # a pool hands state to its workers in no other way
    _worker_encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _encode_in_worker(jobs: list[_Job]) -> list[Encoded | BadRow]:
    return [_worker_encoder(*job) for job in jobs]


def encode_rows(
    encoder: Encoder, rows: Iterable[tuple[Reader, Selected]]
) -> Iterator[tuple[Reader, Selected, Encoded | BadRow]]:
    """Encode rows in order, in `data.preprocessing_workers` processes, reading only a little ahead."""

    def job(reader: Reader, selected: Selected) -> _Job:
        return reader.tables[selected.table].name, reader.shape(selected.table), selected.row

    workers = encoder.config.data.preprocessing_workers or 1
    if workers == 1:
        yield from ((*row, encoder(*job(*row))) for row in rows)
        return
    rows = iter(rows)
    pending: deque[tuple[list[tuple[Reader, Selected]], Future[list[Encoded | BadRow]]]] = deque()
    with ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(encoder,)) as pool:
        while True:
            while len(pending) < 2 * workers and (chunk := list(islice(rows, _CHUNK_ROWS))):
                pending.append((chunk, pool.submit(_encode_in_worker, [job(*row) for row in chunk])))
            if not pending:
                return
            chunk, future = pending.popleft()
            yield from ((*row, result) for row, result in zip(chunk, future.result(), strict=True))


def _describe(selected: Selected, encoded: Encoded, first: int) -> tuple[int, ...]:
    """One entry of `examples`."""
    example = encoded.example
    content = b"".join(
        s.ids.tobytes() + s.trained.tobytes() + s.bag.tobytes() + b"-" * (s.role == REJECTED) for s in example
    )
    return (
        *(selected.index, selected.row.line, first, len(example), selected.table),
        *(count_tokens(example), max(len(s.ids) for s in example), sum(int(s.trained.sum()) for s in example)),
        *(encoded.cut, encoded.cut_trained),
        *(xxhash.xxh3_64_intdigest(content), encoded.question),
    )


def _write(folder: Path, reader: Reader, encoder: Encoder, limit: int | None) -> None:
    tally, sequences, tokens = Tally(), 0, 0
    stop_at_errors = encoder.config.data.on_error == "fail"
    rows = ((reader, selected) for selected in islice(reader.select(reader.source.fraction), limit))
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        progress = stack.enter_context(
            tqdm(desc=f"Tokenizing {Path(reader.source.path).name}", unit=" rows", delay=1, mininterval=1, leave=False)
        )
        for _, selected, encoded in encode_rows(encoder, rows):
            tally.read += 1
            progress.update()
            if isinstance(encoded, BadRow):
                tally.drop(reader.tables[selected.table].name, selected.row.line, encoded)
                if stop_at_errors and len(tally.errors) == SHOWN_ROWS:
                    break
                continue
            tally.pass_over(reader.tables[selected.table].name, selected.row.line, encoded.passed_over)
            files["examples"].write(np.array(_describe(selected, encoded, sequences), _DTYPES["examples"]).tobytes())
            for sequence in encoded.example:
                ids, trained, role, bag = sequence.ids, sequence.trained, sequence.role, sequence.bag
                files["sequences"].write(np.array((tokens, len(ids), role, len(bag)), _DTYPES["sequences"]).tobytes())
                files["ids"].write(ids.tobytes() + bag.tobytes())
                files["trained"].write(trained.tobytes() + bytes(len(bag)))
                sequences, tokens = sequences + 1, tokens + len(ids) + len(bag)
    if stop_at_errors:
        tally.raise_errors()
    selects = reader.source.fraction != 1 or reader.source.max_examples
    facts = vars(tally) | {"available": (reader.size if selects else None) or tally.read}
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")


class Store:
    """The examples of one source. They are tokenized only if the cache lacks them."""

    def __init__(self, reader: Reader, encoder: Encoder, limit: int | None = None) -> None:
        self.reader = reader
        data = encoder.config.data
        seed = encoder.config.data_seed if reader.source.max_examples else None
        tables = [(table.name, table.fingerprint, asdict(reader.shape(n))) for n, table in enumerate(reader.tables)]
        versions = FORMAT_VERSION, __version__
        key = [
            versions,
            encoder.fingerprint,
            tables,
            asdict(replace(reader.source, weight=None)),
            seed,
            limit,
            data.on_error,
        ]
        folder = cache_folder(encoder.config) / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
        if not folder.exists():
            self._build(folder, encoder, limit)
        facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
        self.available: int = facts.pop("available")
        """The rows in the source, selected or not."""
        self.tally = Tally(**facts | {"dropped": Counter(facts["dropped"])})
        self._ids, self._trained, self._sequences, self.examples = (
            np.asarray(np.memmap(folder / name, dtype, "r")) if (folder / name).stat().st_size else np.empty(0, dtype)
            for name, dtype in _DTYPES.items()
        )

    def _build(self, folder: Path, encoder: Encoder, limit: int | None) -> None:
        """Of all the processes that share the cache, the first builds the entry and the others wait."""
        partial = folder.with_suffix(".partial")
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if folder.exists():
                    return
                partial.mkdir(exist_ok=True)
                try:
                    _write(partial, self.reader, encoder, limit)
                    partial.rename(folder)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
        except OSError as error:
            raise UserError(
                f"Cannot write tokenized data to {folder.parent}: {error.strerror or error}. "
                "Set data.cache_dir to another folder."
            ) from None

    def __getitem__(self, index: int) -> Example:
        entry = self.examples[index]
        source, line = self.reader.tables[entry["table"]].name, int(entry["line"])
        parts = self._sequences[entry["first"] : entry["first"] + entry["count"]].tolist()
        ids, trained = self._ids, self._trained
        return tuple(
            Sequence(ids[at : at + n], trained[at : at + n], source, line, role, ids[at + n : at + n + bag], number > 0)
            for number, (at, n, role, bag) in enumerate(parts)
        )
