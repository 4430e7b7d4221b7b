"""A GGUF file's settings, read and corrected in place. The gguf package would parse its whole vocabulary first."""

import struct
from collections.abc import Mapping
from pathlib import Path

WEIGHTS_KEY = "ltune.weights"
"""The digest of the run's weights. llama-quantize keeps it."""
_UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = range(4, 10)
_HEADER_BYTES = 2**25


def _split(path: Path, key: str, kind: int) -> tuple[int, bytes]:
    """Where the key's value is, and the bytes from there on. There are none if the file lacks it."""
    with path.open("rb") as file:
        start = file.read(_HEADER_BYTES)
    entry = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", kind)
    rest = start.partition(entry)[2] if start.startswith(b"GGUF") else b""
    return len(start) - len(rest), rest


def header_text(path: Path, key: str) -> str | None:
    _, rest = _split(path, key, _STRING)
    return rest[8 : 8 + int.from_bytes(rest[:8], "little")].decode(errors="replace") if rest else None


def adds_space(path: Path) -> bool:
    """With a SentencePiece tokenizer, llama.cpp does unless the file says no."""
    return not _split(path, "tokenizer.ggml.add_space_prefix", _BOOL)[1].startswith(b"\0")


def overwrite_number(path: Path, key: str, value: int) -> None:
    place, rest = _split(path, key, _UINT32)
    if rest:
        with path.open("r+b") as file:
            file.seek(place)
            file.write(struct.pack("<I", value))


def overwrite_items(path: Path, key: str, items: Mapping[int, float]) -> None:
    """Some of an array's numbers, by their positions, if the file has that array."""
    place, rest = _split(path, key, _ARRAY)
    if not rest:
        return
    kind, count = struct.unpack_from("<IQ", rest)
    layout = f"<{count}{ {_UINT32: 'I', _INT32: 'i', _FLOAT32: 'f'}[kind] }"
    values = [items.get(position, value) for position, value in enumerate(struct.unpack_from(layout, rest, 12))]
    with path.open("r+b") as file:
        file.seek(place + 12)
        file.write(struct.pack(layout, *values))
