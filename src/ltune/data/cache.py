"""Tokenized sources on disk: written once, keyed on content, and read through memory maps.

A cache entry is a folder of flat arrays, so neither writing nor reading holds a source in memory:
`ids` and `trained` have an entry for each token, `extras` has each sequence's as a safetensors file's bytes, and
`sequences` and `examples` say where each one lies. Images that the rows hold themselves are files in `images`.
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
import safetensors.numpy
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from ltune.data.reading.reader import Reader, Selected
from ltune.data.reading.rows import SHOWN_ROWS, BadRow, Row, Tally
from ltune.data.shapes.shape import Shape
from ltune.data.tokens.encode import Encoded, Encoder
from ltune.errors import UserError
from ltune.hub import cache_folder
from ltune.images.pictures import BadImage, Picture
from ltune.types import Example, Image, Sequence, count_tokens
from ltune.version import __version__

FORMAT_VERSION = 4
_CHUNK_ROWS = 256
_IMAGES = "ltune.images"
"""Among a sequence's stored extras."""
_DTYPES: dict[str, Any] = {
    "ids": np.int32,
    "trained": np.bool_,
    "extras": np.uint8,
    "sequences": [("start", "i8"), ("length", "i4"), ("imitated", "?"), ("extras_start", "i8"), ("extras_size", "i4")],
    "examples": [
        *[("row", "i8"), ("origin", "i8"), ("line", "i8"), ("first", "i8"), ("count", "i4"), ("table", "i4")],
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


def _encode_in_order(
    encoder: Encoder, rows: Iterable[tuple[Reader, Selected]]
) -> Iterator[tuple[Reader, Selected, Encoded | BadRow]]:
    """In `data.preprocessing_workers` processes, reading only a little ahead."""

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


def encode_rows(
    encoder: Encoder, rows: Iterable[tuple[Reader, Selected]], tally: Tally, pictures: set[str | None] | None = None
) -> Iterator[tuple[Selected, Encoded]]:
    """The usable rows. `tally` and `pictures` account for all, and bad ones raise unless `data.on_error` skips them."""
    fails = encoder.config.data.on_error == "fail"
    for reader, selected, encoded in _encode_in_order(encoder, rows):
        place = reader.tables[selected.table].name, selected.row.line
        tally.read += 1
        if pictures is not None:
            pictures.update(encoded.pictures)
        if isinstance(encoded, BadRow):
            tally.drop(*place, encoded)
        else:
            tally.pass_over(*place, encoded.passed_over)
            yield selected, encoded
        if fails and len(tally.errors) == SHOWN_ROWS:
            break
    if fails:
        tally.raise_errors()


def _content(sequence: Sequence) -> bytes:
    """Checkpoints hold a digest of these bytes, to tell whether the data has changed."""
    arrays = sequence.ids, sequence.trained, *sequence.extras.values()
    return b"".join(array.tobytes() for array in arrays) + (b"" if sequence.imitated else b"-")


def _describe(selected: Selected, encoded: Encoded, first: int) -> tuple[int, ...]:
    """One entry of `examples`."""
    example = encoded.example
    content = b"".join(map(_content, example))
    return (
        *(selected.index, selected.origin, selected.row.line, first, len(example), selected.table),
        *(count_tokens(example), max(len(s.ids) for s in example), sum(int(s.trained.sum()) for s in example)),
        *(encoded.cut, encoded.cut_trained),
        *(xxhash.xxh3_64_intdigest(content), encoded.prompt_hash),
    )


def _stored_extras(sequence: Sequence, folder: Path) -> bytes:
    def entry(image: Image) -> list[Any]:
        if isinstance(image.source, bytes) and not (path := folder / "images" / image.digest).exists():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(image.source)
        return [
            image.key,
            image.tokens,
            image.grid,
            None if isinstance(image.source, bytes) else image.source,
            image.digest,
        ]

    extras = dict(sequence.extras)
    if sequence.images:
        extras[_IMAGES] = np.frombuffer(json.dumps(list(map(entry, sequence.images))).encode(), np.uint8)
    return safetensors.numpy.save(extras) if extras else b""


def _state_of(files: list[str], reader: Reader, encoder: Encoder) -> str:
    """A digest of what an entry with images depends on besides its tables."""

    def digest(file: str) -> str:
        try:
            return Picture(file).digest
        except BadImage as fault:
            return fault.reason

    folders = [str(Path(table.folder).absolute()) for table in reader.tables]
    return xxhash.xxh3_128_hexdigest(json.dumps([encoder.images.identity, folders, *map(digest, files)]).encode())


def _write(folder: Path, reader: Reader, encoder: Encoder, limit: int | None) -> None:
    tally, sequences, tokens, extras_start = Tally(), 0, 0, 0
    pictures: set[str | None] = set()
    rows = ((reader, selected) for selected in islice(reader.select(reader.source.fraction), limit))
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        title = f"Tokenizing {Path(reader.source.path).name}"
        progress = stack.enter_context(tqdm(rows, title, unit=" rows", delay=1, mininterval=1, leave=False))
        for selected, encoded in encode_rows(encoder, progress, tally, pictures):
            files["examples"].write(np.array(_describe(selected, encoded, sequences), _DTYPES["examples"]).tobytes())
            for sequence in encoded.example:
                extras = _stored_extras(sequence, folder)
                entry = tokens, len(sequence.ids), sequence.imitated, extras_start, len(extras)
                files["sequences"].write(np.array(entry, _DTYPES["sequences"]).tobytes())
                files["ids"].write(sequence.ids.tobytes())
                files["trained"].write(sequence.trained.tobytes())
                files["extras"].write(extras)
                sequences, tokens, extras_start = sequences + 1, tokens + len(sequence.ids), extras_start + len(extras)
    selects = reader.source.fraction != 1 or reader.source.max_examples
    facts = vars(tally) | {"available": (reader.size if selects else None) or tally.read}
    if pictures:
        paths = sorted(filter(None, pictures))
        facts["pictures"] = paths, _state_of(paths, reader, encoder)
    (folder / "facts.json").write_text(json.dumps(facts), encoding="utf-8")


class Store:
    """The examples of one source. They are tokenized only if the cache lacks them."""

    def __init__(self, reader: Reader, encoder: Encoder, limit: int | None = None) -> None:
        self.reader = reader
        seed = encoder.config.data_seed if reader.source.max_examples else None
        shapes = (
            {k: v for k, v in asdict(reader.shape(n)).items() if k != "folder"} for n in range(len(reader.tables))
        )
        tables = [(table.name, table.fingerprint, shape) for table, shape in zip(reader.tables, shapes, strict=True)]
        options = asdict(replace(reader.source, weight=None)), seed, limit, encoder.config.data.on_error
        key = [FORMAT_VERSION, __version__, encoder.fingerprint, tables, options]
        folder, facts = self._open(key, encoder, limit)
        self._folder, self.has_images = folder, facts.pop("pictures", None) is not None and not encoder.images.blindness
        self.available: int = facts.pop("available")
        """The rows in the source, selected or not."""
        self.tally = Tally(dropped=Counter(facts.pop("dropped")), **facts)
        self._ids, self._trained, self._extras, self._sequences, self.examples = (
            np.asarray(np.memmap(folder / name, dtype, "r")) if (folder / name).stat().st_size else np.empty(0, dtype)
            for name, dtype in _DTYPES.items()
        )

    def _open(self, key: list[Any], encoder: Encoder, limit: int | None) -> tuple[Path, dict[str, Any]]:
        """Only an entry knows its images. If they have changed since, their present state leads on to another."""
        folder = cache_folder(encoder.config) / xxhash.xxh3_128_hexdigest(json.dumps(key).encode())
        if is_new := not folder.exists():
            self._build(folder, encoder, limit)
        facts = json.loads((folder / "facts.json").read_text(encoding="utf-8"))
        if "pictures" in facts and not is_new:
            files, stored = facts["pictures"]
            if (state := _state_of(files, self.reader, encoder)) != stored:
                return self._open([*key, state], encoder, limit)
        return folder, facts

    def _images(self, stored: NDArray[np.uint8]) -> tuple[Image, ...]:
        return tuple(
            Image(key, tokens, grid and tuple(grid), path or str(self._folder / "images" / digest), digest, True)
            for key, tokens, grid, path, digest in json.loads(stored.tobytes())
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
        example: list[Sequence] = []
        for start, length, imitated, at, size in self._sequences[entry["first"] :][: entry["count"]].tolist():
            extras = safetensors.numpy.load(self._extras[at : at + size].tobytes()) if size else {}
            ids, trained = self._ids[start : start + length], self._trained[start : start + length]
            images = self._images(extras.pop(_IMAGES)) if _IMAGES in extras else ()
            example.append(Sequence(ids, trained, source, line, imitated, bool(example), extras, images))
        return tuple(example)
