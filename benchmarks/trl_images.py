"""TRL's SFTTrainer on rows with images. It imports nothing from ltune, and prints one JSON line.

python benchmarks/trl_images.py CASE_FOLDER '[{"per_device_train_batch_size": 4, ...}, ...]'
"""

import json
import sys
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
import yaml
from trl_preference import Recorder


def through_the_stop_token(collate: Any, stop: int) -> Any:
    """TRL also trains what the template writes after it, which is never generated."""

    def collated(rows: list[dict[str, Any]]) -> dict[str, Any]:
        batch = collate(rows)
        is_stop = (batch["labels"] == stop).long()
        batch["labels"][is_stop.cumsum(1) > is_stop] = -100
        return batch

    return collated


def train(case: Path, options: dict[str, Any]) -> dict[str, Any]:
    config = yaml.safe_load((case / "config.yaml").read_text())
    name, dtype = config["model"]["name_or_path"], getattr(torch, config["model"]["dtype"])
    base = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    model = peft.PeftModel.from_pretrained(base, case / "adapter", is_trainable=True)
    processor = transformers.AutoProcessor.from_pretrained(name, **config["data"]["image_options"])
    rows = [json.loads(line) for line in (case / "rows.jsonl").read_text().splitlines()]
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    fixed = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "max_length": None}
    fixed |= {
        "bf16": dtype == torch.bfloat16,
        "use_cpu": not torch.cuda.is_available(),
        "gradient_checkpointing": False,
    }
    fixed |= {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant"}
    arguments, recorder = trl.SFTConfig(str(case / "trl"), **fixed | options), Recorder()
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=processor, callbacks=[recorder])
    trainer.data_collator = through_the_stop_token(trainer.data_collator, base.generation_config.eos_token_id)
    trainer.train()
    return {"losses": recorder.losses, "times": [moment - recorder.times[0] for moment in recorder.times[1:]]}


if __name__ == "__main__":
    print("\n" + json.dumps([train(Path(sys.argv[1]), options) for options in json.loads(sys.argv[2])]))
