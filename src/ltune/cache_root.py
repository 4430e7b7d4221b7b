"""Where ltune keeps what it has computed and can compute again. It imports no torch."""

from pathlib import Path

from huggingface_hub import constants


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir or Path(constants.HF_HOME, "ltune"))
