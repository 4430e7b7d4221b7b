"""TRL's preference trainers on given token ids. It imports nothing from ltune. As a script, it prints one JSON line."""

import json
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import bitsandbytes
import datasets
import peft
import torch
import transformers
import trl
import yaml
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer


class _AsGiven:
    """TRL's own tokenizing scores tokens after the stop token."""

    def _prepare_dataset(self, dataset: datasets.Dataset, *_: object) -> datasets.Dataset:
        return dataset

    def tokenize_row(self, row: dict[str, Any], *_: object) -> dict[str, list[int]]:
        prompt, tokens = row["prompt_ids"], {}
        for side in ("chosen", "rejected"):
            ids = prompt + row[f"{side}_ids"]
            tokens |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids)}
            tokens[f"{side}_labels"] = [-100] * len(prompt) + row[f"{side}_ids"]
        return tokens


class _DPO(_AsGiven, trl.DPOTrainer): ...


class _KTO(_AsGiven, trl.KTOTrainer): ...


class _CPO(_AsGiven, CPOTrainer): ...


class _ORPO(_AsGiven, ORPOTrainer):
    def concatenated_forward(self, model: torch.nn.Module, batch: dict[str, Any]) -> tuple[torch.Tensor, ...]:
        """Its likelihood term without the prompt, as in the paper."""
        chosen, *others, _ = super().concatenated_forward(model, batch)
        lengths = (batch["chosen_labels"] != -100).sum(1)
        return chosen, *others, -(chosen * lengths).sum() / lengths.sum()


_TRAINERS: dict[str, tuple[Any, Any, dict[str, Any]]] = {
    "dpo": (_DPO, trl.DPOConfig, {}),
    "ipo": (_DPO, trl.DPOConfig, {"loss_type": ["ipo"]}),
    "kto": (_KTO, trl.KTOConfig, {}),
    "orpo": (_ORPO, ORPOConfig, {}),
    "simpo": (_CPO, CPOConfig, {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0, "simpo_gamma": 1.0}),
}


def as_rows(steps: Any) -> list[dict[str, Any]]:
    """ltune's steps as TRL's rows. A sequence has `ids`, `trained`, and `imitated` unless it is rejected."""
    rows = []
    for step in steps:
        starts = [int(example[0].trained.argmax()) for example in step.examples]
        answers = [[s.ids[at:].tolist() for s in example] for example, at in zip(step.examples, starts, strict=True)]
        for example, at, own, following in zip(step.examples, starts, answers, answers[1:] + answers[:1], strict=True):
            if len(own) == 2:
                row = {"chosen_ids": own[0], "rejected_ids": own[1], "prompt": "", "chosen": "", "rejected": ""}
            else:
                row = {"completion_ids": own[0], "KL_completion_ids": following[0], "label": example[0].imitated}
            rows.append(row | {"prompt_ids": example[0].ids[:at].tolist()})
    return rows


class Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.losses: list[float] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.times.append(time.perf_counter())
            self.losses.append(logs["loss"])


def train(objective: str, model: Any, tokenizer: Any, rows: list[dict[str, Any]], **options: Any) -> dict[str, Any]:
    """`options` are of TRL's config. Making the trainer is timed too, since that is when it runs a reference ahead."""
    kind, settings, own = _TRAINERS[objective]
    fixed = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    fixed |= {"bf16": False, "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False}
    fixed |= {"train_sampling_strategy": "sequential", "lr_scheduler_type": "constant", "max_length": 10**6}
    dataset, recorder, started = datasets.Dataset.from_list(rows), Recorder(), time.perf_counter()
    arguments = settings(**fixed | own | options)
    trainer = kind(model, args=arguments, train_dataset=dataset, processing_class=tokenizer, callbacks=[recorder])
    ahead = time.perf_counter() - started if options.get("precompute_ref_log_probs") else 0
    trainer.train()
    return {"losses": recorder.losses, "ahead": ahead, "seconds": [b - a for a, b in pairwise(recorder.times)]}


def main() -> None:
    from trl_side import peak_memory

    case, options = Path(sys.argv[1]), json.loads(sys.argv[2])
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    # On some CPUs, bitsandbytes would repack its weights for a pass without gradients, and could then not train.
    bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
    config = yaml.safe_load((case / "config.yaml").read_text())
    name, dtype = config["model"]["name_or_path"], torch.bfloat16 if options.get("bf16") else torch.float32
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=quantization)
    model = peft.PeftModel.from_pretrained(base, case / "adapter", is_trainable=True)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(name), json.loads((case / "rows.json").read_text())
    result = train(config["objective"], model, tokenizer, rows, output_dir=str(case / "trl"), **options)
    print("\n" + json.dumps(result | {"peak": peak_memory()}))


if __name__ == "__main__":
    main()
