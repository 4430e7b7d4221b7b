"""The tensors in a safetensors file or in a checkpoint, mapped as bytes. Telling weights apart then needs no torch."""

import json
import pickle
import struct
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import ZipFile

import numpy as np
import xxhash
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ltune.errors import UserError

Bytes = NDArray[np.uint8]
_DTYPES = {
    **dict.fromkeys(("F32", "FloatStorage"), "float32"),
    **dict.fromkeys(("F16", "HalfStorage"), "float16"),
    **dict.fromkeys(("BF16", "BFloat16Storage"), "bfloat16"),
    **dict.fromkeys(("I64", "LongStorage"), "int64"),
}


class StoredTensor(NamedTuple):
    dtype: str
    """As torch names it, if trained weights can have it."""
    shape: tuple[int, ...]
    data: Bytes


def digest(tensors: Iterable[Bytes]) -> str:
    """Of their values alone, since a checkpoint and an export name and order them differently."""
    return xxhash.xxh3_64_hexdigest(b"".join(sorted({xxhash.xxh3_64_digest(data.data) for data in tensors})))


def read_safetensors(path: Path) -> dict[str, StoredTensor]:
    try:
        with safe_open(path, "numpy"):  # which checks the header, and the file's size
            file = np.memmap(path, np.uint8, "c")
    except (OSError, SafetensorError):
        raise UserError(
            f"{path} is missing, cut short or damaged. Copy it again, or delete its folder to use the last checkpoint."
        ) from None
    start = 8 + int.from_bytes(file[:8].tobytes(), "little")
    header, data = json.loads(file[8:start].tobytes()), file[start:]
    return {
        name: StoredTensor(_DTYPES.get(entry["dtype"], ""), tuple(entry["shape"]), data[slice(*entry["data_offsets"])])
        for name, entry in header.items()
        if name != "__metadata__"
    }


def export_digest(folder: Path) -> str:
    """Of an adapter or a model."""
    paths = [*folder.glob("adapter_model.safetensors"), *folder.glob("model.safetensors"), *folder.glob("model-*-of-*")]
    files = map(read_safetensors, paths or [folder / "adapter_model.safetensors"])
    return digest(tensor.data for file in files for tensor in file.values())


def _tensor(storage: StoredTensor, offset: int, shape: tuple[int, ...], strides: list[int], *_: Any) -> StoredTensor:
    size = len(storage.data) // storage.shape[0] if storage.shape[0] else 1
    values = np.ndarray(shape, f"V{size}", storage.data, offset * size, [stride * size for stride in strides])
    return StoredTensor(storage.dtype, tuple(shape), np.ascontiguousarray(values).reshape(-1).view(np.uint8))


class _Unread(dict[Any, Any]):
    """Stands for any other object in a pickle, so that none of its code runs."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    """Of what `torch.save` writes: a zip file of a pickle, and of each storage's bytes, uncompressed."""

    def __init__(self, archive: ZipFile, file: Bytes) -> None:
        self._entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        self._file = file
        super().__init__(archive.open(self._entries["data.pkl"]))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.endswith("Storage"):
            return name
        return {"OrderedDict": OrderedDict, "_rebuild_tensor_v2": _tensor}.get(name, _Unread)

    def persistent_load(self, saved: Any) -> StoredTensor:
        _, kind, key, _, count = saved
        entry = self._entries[f"data/{key}"]
        start = entry.header_offset + 30  # the entry's name and its extra field follow, with their lengths before them
        start += sum(struct.unpack_from("<HH", self._file.data, start - 4))
        return StoredTensor(_DTYPES.get(kind, ""), (count,), self._file[start : start + entry.file_size])


def read_torch_file(path: Path) -> Any:
    with path.open("rb") as file, ZipFile(file) as archive:
        return _Unpickler(archive, np.memmap(file, np.uint8, "c")).load()
