"""What can be exported. This loads without torch, for `--help`."""

from typing import Literal

Format = Literal["merged", "gguf", "gguf_adapter", "adapter"]
OWN_GGUF_TYPES = ("f16", "bf16", "q8_0")
GGUF_TYPES = (
    *OWN_GGUF_TYPES,
    "q6_k",
    "q5_k_m",
    "q5_k_s",
    "q4_k_m",
    "q4_k_s",
    "q4_0",
    "iq4_nl",
    "iq4_xs",
    "q3_k_m",
    "q2_k",
)
"""llama-quantize makes those that ltune does not write itself."""
