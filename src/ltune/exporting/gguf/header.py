"""What the start of a GGUF file says about it. The gguf package would parse its whole vocabulary first."""

import struct
from pathlib import Path

WEIGHTS_KEY = "ltune.weights"
"""The digest of the run's weights. llama-quantize keeps it."""
_BOOL, _STRING, _START = 7, 8, 2**25


def _after(path: Path, key: str, kind: int) -> bytes:
    with path.open("rb") as file:
        start = file.read(_START)
    entry = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", kind)
    return start.partition(entry)[2] if start.startswith(b"GGUF") else b""


def header_text(path: Path, key: str) -> str | None:
    rest = _after(path, key, _STRING)
    return rest[8 : 8 + int.from_bytes(rest[:8], "little")].decode(errors="replace") if rest else None


def adds_space(path: Path) -> bool:
    """With a SentencePiece tokenizer, llama.cpp does unless the file says no."""
    return not _after(path, "tokenizer.ggml.add_space_prefix", _BOOL).startswith(b"\0")
