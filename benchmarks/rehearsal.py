"""`ltune fit` on GSM8K as rehearsed GPUs run it, against the CPU's float32.

python benchmarks/rehearsal.py DATA
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ltune.run.metrics import read_metrics

REHEARSE = Path(__file__).parents[1] / "scripts/rehearse"


def fit(command: list[str], data: Path, steps: int, folder: Path) -> list[dict[str, float]]:
    options = {
        "model.name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data.train": data / "gsm8k_train.jsonl",
        "data.val": data / "gsm8k_test.jsonl",
        "data.max_val_examples": 16,
        "data.global_batch_size": 4,
        "optimizer.lr": 1e-3,
        "trainer.max_steps": steps,
        "trainer.enable_progress_bar": False,
        "output_dir": folder,
    }
    flags = [f"--{key}={value}" for key, value in options.items()]
    subprocess.run(
        [*command, "fit", *flags], check=True, stdout=sys.stderr, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    )
    return read_metrics(folder / "metrics.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    commands = {"CPU": [sys.executable, "-m", "ltune"], **{gpu: [str(REHEARSE), gpu] for gpu in ("A100", "T4")}}
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            name: fit(command, options.data, options.steps, Path(scratch, name)) for name, command in commands.items()
        }
    for name, rows in runs.items():
        pairs = [(ours, theirs) for ours, theirs in zip(rows, runs["CPU"], strict=True) if "train/loss" in ours]
        gap = max(abs(ours["train/loss"] / theirs["train/loss"] - 1) for ours, theirs in pairs)
        print(
            f"{name}: first loss {pairs[0][0]['train/loss']:.4f}, last validation loss {rows[-1]['val/loss']:.4f}, "
            f"largest gap to the CPU's loss {gap:.1e}"
        )


if __name__ == "__main__":
    main()
