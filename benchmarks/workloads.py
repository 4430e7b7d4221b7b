"""The workloads, as ltune configs, and how ltune and TRL are each run on the very same updates."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from ltune.config import CheckpointConfig, Config, DataConfig, LoraConfig, ModelConfig, OptimizerConfig
from ltune.config.files import dump_yaml
from ltune.datamodule import DataModule
from ltune.model.hardware import default_device, hardware_of
from ltune.model.network import Network
from ltune.run.metrics import read_metrics
from ltune.types import IGNORE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = default_device()
NAMES = ("gsm8k", "banking77", "c4")


def data_config(name: str, folder: Path) -> DataConfig:
    if name == "gsm8k":
        return DataConfig(str(folder / "gsm8k_train.jsonl"), global_batch_size=8)
    if name == "quickstart":
        return DataConfig(str(Path(__file__).parents[1] / "configs/data/quickstart_train.jsonl"), global_batch_size=8)
    if name == "c4":
        return DataConfig(str(folder / "text_c4.jsonl"), global_batch_size=2, packing=True, cutoff_len=1024)
    labels = ", ".join(json.loads((folder / "banking77_categories.json").read_text()))
    return DataConfig(
        str(folder / "banking77_train.csv"),
        columns={"prompt": "text", "response": "category"},
        system_prompt=f"Classify the customer's message. Answer with one of these labels: {labels}",
        global_batch_size=32,
    )


def make_config(name: str, folder: Path, model: str, dropout: float = 0.0) -> Config:
    return Config(
        ModelConfig(model, lora=LoraConfig(dropout=dropout)),
        data_config(name, folder.resolve()),
        optimizer=OptimizerConfig(lr=2e-4, schedule="constant", warmup_steps=0),  # TRL is given this number too
        checkpoint=CheckpointConfig("never"),
    )


def write_case(config: Config, steps: int, folder: Path, warm_rows: int | None = None) -> Config:
    """config.yaml for ltune, and for TRL rows.json, the same rows in the same order, and ltune's initial adapter.

    The first update is not timed. To save time, its rows after the first `warm_rows` are cut to their last 16 tokens.
    """
    folder.mkdir(parents=True)
    data, rows = DataModule(config), []
    for step in islice(data.epochs(), steps):
        whole = len(step.examples) if warm_rows is None or config.data.packing or step.start.step else warm_rows
        for number, example in enumerate(step.examples):
            kept = slice(0 if number < whole else -16, None)
            labels = [label for sequence in example for label in sequence.labels.tolist()][kept]
            ids = [token for sequence in example for token in sequence.ids.tolist()][kept]
            lengths = {"seq_lengths": [len(sequence.ids) for sequence in example]} if config.data.packing else {}
            rows.append({"input_ids": ids, "labels": [IGNORE, *labels[1:]], **lengths})
    assert len(rows) == steps * config.data.global_batch_size, "the workload has too few rows for that many steps"
    (folder / "rows.json").write_text(json.dumps(rows))
    if not config.data.packing:
        source = DataConfig(str(folder / "rows.json"), global_batch_size=config.data.global_batch_size, shuffle=False)
        config = replace(config, data=source)
    trainer = {"max_steps": steps, "devices": 1, "logger": False}
    (folder / "config.yaml").write_text(dump_yaml(asdict(config) | {"trainer": trainer}))
    Network.load(config, data.vocabulary, DEVICE, torch.float32).model.save_pretrained(folder / "adapter")
    return config


def try_trl(case: Path, settings: list[str], steps: int, batch_size: int) -> dict[str, dict[str, Any]]:
    """In one process, so only the first setting's start-up and peak are its own."""
    dtype = str(hardware_of(DEVICE).dtype).removeprefix("torch.")
    script = Path(__file__).with_name("trl_side.py")
    return json.loads(python(script, case, ",".join(settings), dtype, steps, batch_size).splitlines()[-1])


def run_trl(case: Path, setting: str, steps: int, batch_size: int) -> dict[str, Any]:
    result = try_trl(case, [setting], steps, batch_size)[setting]
    if "error" in result:
        raise RuntimeError(f"TRL failed: {result['error']}")
    return result


def run_ltune(case: Path, *overrides: str) -> dict[str, Any]:
    """The real command. Its start-up is all the time outside updates, so it includes the export at the end."""
    with tempfile.TemporaryDirectory() as output:
        started = time.perf_counter()
        python("-m", "ltune", "fit", "--config", case / "config.yaml", "--output_dir", output, *overrides)
        wall, rows = time.perf_counter() - started, read_metrics(Path(output, "metrics.csv"))
    seconds = [row["step_seconds"] for row in rows]
    return {
        "losses": [row["train/loss"] for row in rows],
        "seconds": seconds,
        "tokens": [row["tokens"] for row in rows],
        "startup": wall - sum(seconds),
        "peak": rows[-1]["peak_memory_bytes"],
        "peaks": [row["peak_memory_bytes"] for row in rows],
    }


def python(*arguments: object) -> str:
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return done.stdout
