"""What can be exported. This loads without torch, for `--help`."""

from pathlib import Path
from typing import Literal, NamedTuple

Format = Literal["merged", "gguf", "gguf_adapter", "sentence_transformers", "adapter"]
OWN_GGUF_TYPES = ("f16", "bf16", "q8_0")
_QUANTIZER_TYPES = ("q6_k", "q5_k_m", "q5_k_s", "q4_k_m", "q4_k_s", "q4_0", "iq4_nl", "iq4_xs", "q3_k_m", "q2_k")
"""llama-quantize makes these."""
GGUF_TYPES = (*OWN_GGUF_TYPES, *_QUANTIZER_TYPES)


class GgufOptions(NamedTuple):
    kind: str = "f16"
    checkout: Path | None = None
    """Of llama.cpp, whose converter then writes the file."""
    allow_mismatch: bool = False
    """The user accepts a file that llama.cpp runs otherwise than the model was trained."""
