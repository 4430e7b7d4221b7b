"""TRL's SFTTrainer on one case, in a process of its own. It imports nothing from ltune, and prints one JSON line."""

import argparse
import json
import os
import time
from itertools import pairwise
from pathlib import Path

import datasets
import peft
import psutil
import torch
import transformers
import trl
import yaml


def peak_memory() -> int:
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.losses: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.time())

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:  # reading the loss has waited for the device
            self.times.append(time.time())
            self.losses.append(logs["loss"])


def train(options: argparse.Namespace, setting: str) -> dict[str, object]:
    config = yaml.safe_load((options.case / "config.yaml").read_text())
    name, optimizer, dtype = config["model"]["name_or_path"], config["optimizer"], getattr(torch, options.dtype)
    layout, _, size = setting.partition("-")

    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=quantization)
    model = peft.PeftModel.from_pretrained(base, options.case / "adapter", is_trainable=True)
    initial = {key: p.detach().clone() for key, p in model.named_parameters() if p.requires_grad}
    recorder = Recorder()
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            output_dir=str(options.case / "trl"),
            per_device_train_batch_size=int(size),
            gradient_accumulation_steps=options.batch_size // int(size),
            padding_free=layout == "padding_free",
            gradient_checkpointing=False,
            max_steps=options.steps,
            max_length=None,
            learning_rate=optimizer["lr"],
            lr_scheduler_type=optimizer["schedule"],
            warmup_steps=optimizer["warmup_steps"],
            bf16=dtype == torch.bfloat16,
            fp16=dtype == torch.float16,
            use_cpu=not torch.cuda.is_available(),
            train_sampling_strategy="sequential",
            dataset_kwargs={"skip_prepare_dataset": True},
            logging_steps=1,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=datasets.Dataset.from_list(json.loads((options.case / "rows.json").read_text())),
        processing_class=transformers.AutoTokenizer.from_pretrained(name),
        callbacks=[recorder],
    )
    for key, parameter in model.named_parameters():  # TRL has cast the adapter to bfloat16
        if parameter.requires_grad:
            parameter.data = initial.pop(key)
    trainer.train()
    times = recorder.times
    return {
        "losses": recorder.losses,
        "seconds": [after - before for before, after in pairwise(times)],
        "startup": times[0] - psutil.Process().create_time(),
        "peak": peak_memory(),
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("case", type=Path)
    parser.add_argument("settings", help="padded-N or padding_free-N, for micro-batches of N rows; several with commas")
    parser.add_argument("dtype")
    parser.add_argument("steps", type=int)
    parser.add_argument("batch_size", type=int)
    options = parser.parse_args()
    # Given several GPUs, TRL would use them all, and change the batch.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    results = {}
    for setting in options.settings.split(","):
        try:
            results[setting] = train(options, setting)
        except (RuntimeError, ValueError) as error:
            results[setting] = {"error": str(error).strip().partition("\n")[0]}
    print("\n" + json.dumps(results))


if __name__ == "__main__":
    main()
