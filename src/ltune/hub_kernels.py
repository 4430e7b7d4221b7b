"""Keeping the libraries from downloading kernels, which is code that nobody has asked to run.

Some of them also lack a backward pass. bitsandbytes fetches one as it is imported, so this comes before any library.
"""

import logging
import os

_BITSANDBYTES_KERNELS = ("kernels-community/quantization-bitsandbytes", "kernels-community/bitsandbytes-mps")


def switch_off() -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    # bitsandbytes has no switch, but does without a kernel that is not in the folder given for it.
    folders = dict.fromkeys(_BITSANDBYTES_KERNELS, "/nonexistent")
    folders |= (entry.partition("=")[::2] for entry in os.environ.get("LOCAL_KERNELS", "").split(":") if entry)
    os.environ["LOCAL_KERNELS"] = ":".join(map("=".join, folders.items()))
    logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda line: "gemm_4bit_forward" not in str(line.msg))
