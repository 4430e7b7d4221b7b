"""Measured peak memory against `ltune inspect`'s estimate, and how the peak grows.

python benchmarks/memory.py DATA_FOLDER [estimate] [growth] [7b]
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig
from workloads import MODEL, python, run_ltune

from ltune.config.files import dump_yaml

FULL = "--model.lora null --model.quantization null"
ESTIMATES = {
    "nf4, GSM8K": "--data.global_batch_size 4",
    "nf4, checkpointing, dropout": "--model.gradient_checkpointing true --model.lora.dropout 0.1",
    "unquantized, r 64": "--model.quantization null --model.lora.r 64",
    "all weights": FULL,
    "int8, plain path": "--model.quantization int8 --model.speed {flatten:false,fused_loss:false,fused_lora:false}",
    "distilgpt2, nf4": "--model.name_or_path distilbert/distilgpt2 --data.cutoff_len 1024 --data.global_batch_size 8",
}


def write(folder: Path, train: Path, model: str = MODEL, steps: int = 2, **sections: object) -> None:
    config = {
        "model": {"name_or_path": model},
        "data": {"train": str(train), "global_batch_size": 2, "shuffle": False},
        "checkpoint": {"every": "never"},
        "trainer": {"max_steps": steps, "logger": False},
    }
    (folder / "config.yaml").write_text(dump_yaml(config | sections))


def tokens_file(folder: Path, rows: int, length: int) -> Path:
    ids = torch.randint(100, 30_000, (rows, length), generator=torch.Generator().manual_seed(0))
    (folder / "tokens.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    return folder / "tokens.jsonl"


def estimate(data: Path, folder: Path) -> None:
    write(folder, data / "gsm8k_test.jsonl")
    for name, line in ESTIMATES.items():
        flags = [flag.replace(":", ": ") for flag in line.split()]
        report = json.loads(python("-m", "ltune", "inspect", "--config", folder / "config.yaml", "--json", *flags))
        guess, peak = report["peak_memory_bytes"], run_ltune(folder, *flags)["peak"]
        print(
            f"{name:<32}estimate {guess / 2**30:.2f} GiB, measured {peak / 2**30:.2f}, {guess / peak - 1:+.0%}",
            flush=True,
        )


def growth(data: Path, folder: Path) -> None:
    """On a small Llama with SmolLM2's vocabulary, so that 500 steps take minutes."""
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=49152, max_position_embeddings=8192, tie_word_embeddings=True, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "small")
    small = {"model": str(folder / "small"), "tokenizer": {"name_or_path": MODEL}}
    write(folder, data / "prompt_completion_mlx.jsonl", steps=500, **small)
    peaks = run_ltune(folder, "--data.global_batch_size", "1")["peaks"]
    print(f"after 150 and 500 steps: {peaks[149] / 2**30:.2f} and {peaks[-1] / 2**30:.2f} GiB", flush=True)
    for key, rows, length in (("rows", 8, 96), ("rows", 128, 96), ("tokens", 1, 512), ("tokens", 1, 5120)):
        write(folder, tokens_file(folder, rows, length), **small)
        peak = run_ltune(folder, "--data.global_batch_size", str(rows), "--data.cutoff_len", str(length))["peak"]
        print(f"{rows if key == 'rows' else length} {key} an update: {peak / 2**30:.2f} GiB", flush=True)


def seven_billion(data: Path, folder: Path) -> None:
    """The peak here leaves out mapped files, which the system can drop at will."""
    config, random = LlamaConfig(vocab_size=49152), torch.randn(2**28, dtype=torch.bfloat16) * 0.02
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    config.save_pretrained(folder / "model")
    for number, (name, shape) in enumerate(shapes.items()):
        weight = random[number : number + shape.numel()].view(shape).clone() + ("norm" in name)
        save_file({name: weight}, folder / f"model/{number}.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{number}.safetensors" for number, name in enumerate(shapes)}}
    (folder / "model/model.safetensors.index.json").write_text(json.dumps(index))
    write(folder, tokens_file(folder, 1, 128), str(folder / "model"), steps=1, tokenizer={"name_or_path": MODEL})
    command = ["ltune", "fit", "--config", str(folder / "config.yaml"), "--output_dir", str(folder / "run")]
    process, peak = psutil.Popen(command), 0
    while process.poll() is None:
        memory = process.memory_info()
        peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.02)
    print(f"7B in nf4, one step of 128 tokens: exit code {process.returncode}, {peak / 2**30:.2f} GiB")


def main() -> None:
    parts = {"estimate": estimate, "growth": growth, "7b": seven_billion}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](options.data.resolve(), Path(folder))


if __name__ == "__main__":
    main()
