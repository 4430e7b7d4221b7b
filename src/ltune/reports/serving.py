"""Whether a server can add an adapter to its base as it runs. vLLM and llama.cpp take plain LoRA matrices only."""

import json
from pathlib import Path
from typing import Any

from ltune.errors import UserError
from ltune.run.run import Run

_OPTIONS = "adapter_config.json"


def adapter_options(folder: Path) -> dict[str, Any]:
    try:
        return {**json.loads((folder / _OPTIONS).read_bytes())}
    except (ValueError, TypeError):
        raise UserError(
            f"{folder / _OPTIONS} is damaged. Write it again with `ltune export RUN --format adapter --overwrite`."
        ) from None


def obstacle_to_serving(run: Run, folder: Path) -> str | None:
    """Why the adapter in `folder` must be merged first, if it must."""
    if not (folder / _OPTIONS).is_file():
        return None
    options, parent = adapter_options(folder), run.written.model.adapter
    faults = {
        "it trains the embeddings of new tokens": options.get("trainable_token_indices"),
        "it trains whole modules (modules_to_save)": options.get("modules_to_save"),
        "it uses DoRA": options.get("use_dora"),
        "it trains biases": options.get("bias", "none") != "none" or options.get("lora_bias"),
        "its layers differ in rank or alpha": options.get("rank_pattern") or options.get("alpha_pattern"),
        "it was trained on a changed base": (parent and parent.merge)
        or options.get("init_lora_weights", True) not in (True, False, "gaussian", "eva", "orthogonal"),
    }
    return " and ".join(fault for fault, is_found in faults.items() if is_found) or None
