"""Models and rows that are made on the spot."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ltune.atomic import replacing
from ltune.errors import require
from ltune.types import IGNORE

TokenRows = list[dict[str, Any]]
_WORDS = 1024


def add_outliers(name: str, weight: Tensor, head_size: int) -> None:
    """Make a weight of a random model, or of its adapter, as hard on half precision as real ones are.

    Qwen2.5 has q and k biases near 100, where positions turn slowest, and most models have a few activations in the
    thousands. Nothing is added to those biases here, so that only wrong arithmetic rounds them, and not their storage.
    """
    if "embed_tokens" in name:
        weight[::16, 3], weight[::16, 40] = 3000, -1000
    elif ("q_proj" in name or "k_proj" in name) and "lora_A" not in name:
        slowest = weight.unflatten(0, (-1, 2, head_size // 2))[:, :, -1]
        slowest[:] = 96 if name.endswith("bias") else 0


def write_model(folder: Path, shape: dict[str, Any], outliers: bool = False) -> None:
    """A file for each weight, so that no more than one is ever in memory. They are bfloat16, as published ones are."""
    config = AutoConfig.for_model(**shape, max_position_embeddings=8192, eos_token_id=0, dtype="bfloat16")
    with torch.device("meta"):
        sizes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    needed = 2 * sum(size.numel() for size in sizes.values())
    require(
        needed < shutil.disk_usage(folder.parent).free,
        f"The random weights need {needed / 2**30:.1f} GiB in {folder.parent}. Point TMPDIR at a larger disk.",
    )
    # Drawing billions of numbers would take minutes, so each weight repeats these from a place of its own.
    pool = torch.randn(2**22 + 1, generator=torch.Generator().manual_seed(0)) * 0.5 * config.hidden_size**-0.5
    pool, files = pool.bfloat16(), {name: f"model-{number}.safetensors" for number, name in enumerate(sizes)}
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(_WORDS)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    with replacing(folder) as partial:
        config.save_pretrained(partial)
        PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0").save_pretrained(partial)
        for number, (name, size) in enumerate(sizes.items()):
            weight = pool.roll(99_991 * number).repeat(size.numel() // len(pool) + 1)[: size.numel()].view(size)
            if outliers:
                add_outliers(name, weight, config.head_dim)
            save_file({name: weight + 1 if "norm" in name else weight}, partial / files[name], {"format": "pt"})
        (partial / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def random_rows(count: int, longest: int, shared: int = 0, words: int = _WORDS) -> TokenRows:
    """From a quarter of `longest` up, with a common prefix of `shared` tokens. The first third of each is masked."""
    random, rows = np.random.default_rng(0), []
    prefix = random.integers(2, words, shared).tolist()
    for length in random.integers(max(longest // 4, shared + 2), longest + 1, count):
        ids = prefix + random.integers(2, words, length - shared).tolist()
        rows.append({"input_ids": ids, "labels": [IGNORE] * (length // 3) + ids[length // 3 :]})
    return rows


def write_rows(path: Path, rows: TokenRows) -> str:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)
