"""Whether a server can add an adapter to its base as it runs. vLLM and llama.cpp take plain LoRA matrices only."""

import json
from pathlib import Path

from ltune.run.loader import Run


def obstacle_to_serving(run: Run, folder: Path) -> str | None:
    """Why the adapter in `folder` must be merged first, if it must."""
    if not (path := folder / "adapter_config.json").is_file():
        return None
    options, parent = json.loads(path.read_bytes()), run.written.model.adapter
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
