"""TRL's GRPO, RLOO and distillation on given answers. It imports nothing from ltune. As a script, it prints JSON."""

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

Answers = list[dict[str, Any]]
"""Of one batch, in its order. Each has its `prompt` and its `answer` as ids, and for GRPO a `reward`."""


class _AsGiven:
    batches: list[Answers]
    samples_too = False
    """For timing: it samples as long as these answers would have taken, and then trains on them."""

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], None, dict[str, Any]]:
        self.batch = self.batches.pop(0)
        return [row["prompt"] for row in self.batch], None, {}

    def _generate_single_turn(self, *arguments: Any, **options: Any) -> Any:
        answers = [row["answer"] for row in self.batch]
        if self.samples_too:  # a padded batch runs until its longest answer ends
            self.generation_config.min_new_tokens = self.generation_config.max_new_tokens = max(map(len, answers))
            super()._generate_single_turn(*arguments, **options)
        return (answers, None, None) if isinstance(self, trl.GRPOTrainer) else answers


class _GRPO(_AsGiven, trl.GRPOTrainer): ...


class _RLOO(_AsGiven, trl.RLOOTrainer): ...


class _Distillation(_AsGiven, trl.DistillationTrainer): ...


_TRAINERS: dict[str, tuple[Any, Any]] = {
    "grpo": (_GRPO, trl.GRPOConfig),
    "rloo": (_RLOO, trl.RLOOConfig),
    "distill": (_Distillation, trl.DistillationConfig),
}


def as_trl(objective: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The trainer and its options for ltune's `objective`, written from the papers."""
    options = {"temperature": objective.get("temperature", 1.0), "beta": objective.get("beta", 0.0)}
    if "teacher" in objective:
        return "distill", options
    loss = objective.get("loss", "dapo")
    options |= {"num_generations": objective.get("samples", 8), "max_completion_length": objective["max_new_tokens"]}
    options |= {"num_iterations": objective.get("updates", 1)}
    options |= {"mask_truncated_completions": not objective.get("train_cut", True)}
    options |= {
        "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
        "grpo": {"loss_type": "grpo"},
        "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
        "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        "rloo": {},
    }[loss]
    options |= {"scale_rewards": objective["scale_rewards"]} if "scale_rewards" in objective else {}
    return "rloo" if loss == "rloo" else "grpo", options


class _Recorder(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []
        self.logs: list[dict[str, float]] = []

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.times.append(time.perf_counter())

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            self.times.append(time.perf_counter())
            self.logs.append(dict(logs))


def train(
    objective: dict[str, Any],
    model: Any,
    tokenizer: Any,
    batches: list[Answers],
    rows: int | None = None,
    samples_too: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`rows` is how many are in one pass, and `options` are of TRL's config."""
    (name, own), size, recorder = as_trl(objective), len(batches[0]), _Recorder()
    kind, settings = _TRAINERS[name]
    fixed = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "bf16": False}
    fixed |= {"use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": False, "shuffle_dataset": False}
    fixed |= {"per_device_train_batch_size": rows or size, "gradient_accumulation_steps": size // (rows or size)}
    fixed |= {"lr_scheduler_type": "constant", "max_steps": len(batches) * objective.get("updates", 1)}
    if name == "distill":
        dtype = torch.bfloat16 if options.get("bf16") else torch.float32
        parts = {"teacher_model": transformers.AutoModelForCausalLM.from_pretrained(objective["teacher"], dtype=dtype)}
    else:
        parts = {"reward_funcs": lambda **_: [row["reward"] for row in trainer.batch]}
    prompts = datasets.Dataset.from_dict({"prompt": [""] * size * len(batches)})
    initial = {key: p.detach().clone() for key, p in model.named_parameters() if p.requires_grad}
    arguments = settings(**fixed | own | options)
    trainer = kind(
        model, args=arguments, train_dataset=prompts, processing_class=tokenizer, callbacks=[recorder], **parts
    )
    for key, parameter in model.named_parameters():  # TRL casts a quantized model's adapter to bfloat16
        parameter.data = initial.pop(key, parameter.data)
    trainer.batches, trainer.samples_too = list(batches), samples_too
    trainer.train()
    return {"logs": recorder.logs, "seconds": [after - before for before, after in pairwise(recorder.times)]}


def main() -> None:
    from trl_side import peak_memory

    case, options = Path(sys.argv[1]), json.loads(sys.argv[2])
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    # On some CPUs, bitsandbytes would repack its weights for a pass without gradients, and could then not train.
    bitsandbytes.nn.modules.has_avx512bf16 = lambda: False
    name, dtype = options.pop("model"), torch.bfloat16 if options.get("bf16") else torch.float32
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    quantization = quantization if options.pop("base", "nf4") == "nf4" else None
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=quantization)
    model = peft.PeftModel.from_pretrained(base, case / "adapter", is_trainable=True)
    batches = [json.loads(line) for line in (case / "answers.jsonl").read_text().splitlines()]
    tokenizer, batches = transformers.AutoTokenizer.from_pretrained(name), batches[: options.pop("steps", None)]
    result = train(options.pop("objective"), model, tokenizer, batches, output_dir=str(case / "trl"), **options)
    model.save_pretrained(case / "trl", selected_adapters=["default"])
    print("\n" + json.dumps(result | {"peak": peak_memory()}))


if __name__ == "__main__":
    main()
