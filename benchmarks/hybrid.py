"""Saves a hybrid of about 150M random weights, with SmolLM2's tokenizer, for the other benchmarks.

python benchmarks/hybrid.py FOLDER [--shape qwen3.5 | lfm2]
python benchmarks/speed.py DATA gsm8k --model FOLDER
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from workloads import MODEL

SHAPES = {
    "qwen3.5": {  # three gated delta layers to each that attends, with Qwen3.5's head sizes
        "model_type": "qwen3_5_text",
        "hidden_size": 768,
        "intermediate_size": 2688,
        "num_hidden_layers": 12,
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "lfm2": {  # ten convolutions and six layers that attend
        "model_type": "lfm2",
        "hidden_size": 640,
        "intermediate_size": 2880,
        "block_auto_adjust_ff_dim": False,
        "num_hidden_layers": 16,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "num_attention_heads": 10,
        "num_key_value_heads": 5,
    },
}


def save_hybrid(folder: Path, shape: str = "qwen3.5") -> int:
    """Returns its number of weights."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    ids["pad_token_id"] = None  # its embedding would be zero, and ltune would train that as a new token's
    config = AutoConfig.for_model(**SHAPES[shape], **ids, vocab_size=len(tokenizer), tie_word_embeddings=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3.5")
    options = parser.parse_args()
    print(f"{save_hybrid(options.folder, options.shape):,} weights")
