"""What the start of a GGUF file says about it. The gguf package would read its whole vocabulary first."""

import struct
from pathlib import Path

WEIGHTS_KEY = "ltune.weights"
"""The digest of the run's weights. llama-quantize keeps it."""
_STRING, _START = 8, 4096


def header_text(path: Path, key: str) -> str | None:
    """The value of one of the first keys."""
    with path.open("rb") as file:
        start = file.read(_START)
    _, found, rest = start.partition(struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", _STRING))
    if not (start.startswith(b"GGUF") and found):
        return None
    return rest[8 : 8 + int.from_bytes(rest[:8], "little")].decode(errors="replace")
