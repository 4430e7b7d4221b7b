"""Training on the grocery photos: losses and speed against TRL, each in its own process, and the preset's accuracy.

python benchmarks/images.py DATA_FOLDER losses|speed|accuracy
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from workloads import DEVICE, python, run_ltune

from ltune.config import CheckpointConfig, Config, DataConfig, ModelConfig, OptimizerConfig
from ltune.config.files import dump_yaml
from ltune.config.presets import FOLDER
from ltune.datamodule import DataModule
from ltune.model.hardware import hardware_of
from ltune.model.network import Network
from ltune.run.metrics import read_metrics

_MODEL, _QUESTION, _LR = "HuggingFaceTB/SmolVLM-256M-Instruct", "Which product is this?", 1e-4


def write_case(photos: Path, count: int, batch: int, dtype: torch.dtype, case: Path) -> None:
    case.mkdir()
    with (case / "rows.jsonl").open("w") as file:
        for row in map(json.loads, (photos / "train.jsonl").read_text().splitlines()[:count]):
            prompt, completion = (
                {"role": r, "content": c} for r, c in (("user", _QUESTION), ("assistant", row["label"]))
            )
            print(
                json.dumps({"image": str(photos / row["image"]), "prompt": [prompt], "completion": [completion]}),
                file=file,
            )
    config = Config(
        ModelConfig(_MODEL, quantization=None, dtype="bfloat16" if dtype == torch.bfloat16 else "float32"),
        DataConfig(
            str(case / "rows.jsonl"),
            global_batch_size=batch,
            shuffle=False,
            image_options={"do_image_splitting": False},
        ),
        optimizer=OptimizerConfig(lr=_LR, schedule="constant", warmup_steps=0),
        checkpoint=CheckpointConfig("never"),
    )
    (case / "config.yaml").write_text(dump_yaml(asdict(config) | {"trainer": {"devices": 1, "logger": False}}))
    Network.load(config, DataModule(config).vocabulary, DEVICE, torch.float32).model.save_pretrained(case / "adapter")


def ours(case: Path, epochs: int) -> dict[str, Any]:
    """With an empty cache, so that the first epoch's updates include the processor and the tower."""
    with tempfile.TemporaryDirectory() as cache:
        return run_ltune(case, "--data.cache_dir", cache, "--trainer.max_epochs", str(epochs))


def theirs(case: Path, epochs: int, batch: int, settings: list[tuple[int, int]], **more: Any) -> list[dict[str, Any]]:
    """Each setting is the rows of a pass, and the loader's workers."""
    options = [
        {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch // size, "dataloader_num_workers": n}
        | {"learning_rate": _LR, "num_train_epochs": epochs, **more}
        for size, n in settings
    ]
    return json.loads(python(Path(__file__).with_name("trl_images.py"), case, json.dumps(options)).splitlines()[-1])


def losses(options: argparse.Namespace, scratch: Path) -> None:
    write_case(options.data, 6, 2, torch.float32, case := scratch / "case")
    run, (reference,) = ours(case, 1), theirs(case, 1, 2, [(2, 0)])
    widest = max(abs(a - b) for a, b in zip(run["losses"], reference["losses"], strict=True))
    print(f"Loss {run['losses'][0]:.4f} to {run['losses'][-1]:.4f}; largest gap {widest:.1e}")


def speed(options: argparse.Namespace, scratch: Path) -> None:
    batch, settings = 8, [(8, 0), (1, 0), (4, 0), (8, 0), (4, 1)]  # the first only warms up
    write_case(options.data, options.photos, batch, hardware_of(DEVICE).dtype, case := scratch / "case")
    trials = [trial["times"][-1] for trial in theirs(case, 1, batch, settings, max_steps=1)[1:]]
    for (size, workers), seconds in zip(settings[1:], trials, strict=True):
        print(f"TRL, {size} rows a pass, {workers} workers: {seconds:.1f} s for an update", flush=True)
    fastest, run = settings[1:][trials.index(min(trials))], ours(case, 5)
    (reference,) = theirs(case, 5, batch, [fastest])
    for epochs in (1, 5):
        steps = len(run["seconds"]) * epochs // 5
        own, other = sum(run["seconds"][:steps]), reference["times"][steps - 1]
        print(f"{epochs} epochs: ltune {own:.1f} s, TRL {other:.1f} s, {other / own:.2f} times")


def accuracy(options: argparse.Namespace, scratch: Path) -> None:
    """The test photos are seen by `evaluate` alone."""
    run, cache = scratch / "run", options.cache_dir or scratch
    given = "--data.train", options.data / "train.jsonl", "--data.cache_dir", cache, "--output_dir", run
    python("-m", "ltune", "fit", "--config", FOLDER / "grocery.yaml", *given)
    seconds = sum(row["step_seconds"] for row in read_metrics(run / "metrics.csv"))
    print(f"{seconds / 60:.1f} min in updates", flush=True)
    print(python("-m", "ltune", "evaluate", run, "--data", options.data / "test.jsonl", "--shots", 0, "--rank_base"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda name: Path(name, "grocery").resolve())
    parser.add_argument("what", choices=("losses", "speed", "accuracy"))
    parser.add_argument("--photos", type=int, default=32, help="For speed. A multiple of 8.")
    parser.add_argument("--cache_dir", help="For accuracy: it keeps the photos' features. Default: none are kept.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"losses": losses, "speed": speed, "accuracy": accuracy}[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
