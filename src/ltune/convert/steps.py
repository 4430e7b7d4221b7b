"""What all these trainers do alike, since all build on transformers' Trainer and on PEFT."""

from pathlib import PurePath
from typing import Any, get_args

from ltune.config.parts import is_path
from ltune.config.root import OptimizerName
from ltune.convert import lookups
from ltune.convert.draft import Draft
from ltune.convert.table import is_among
from ltune.errors import require

_LOGGERS = {"tensorboard": "TensorBoardLogger", "wandb": "WandbLogger"}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused"), "adamw"),
    "adamw_bnb_8bit": "adamw_8bit",
    "rmsprop": "torch.optim.RMSprop",
    "adagrad": "torch.optim.Adagrad",
}
_NEAREST_OPTIMIZERS = {
    "adamw_*bit ao_adamw_*": "adamw_8bit",
    "adamw_* optimi_adamw flash_adamw": "adamw",
    "lion_* paged_lion_*": "lion_8bit",
    "rmsprop_*": "torch.optim.RMSprop",
}
"""The same rule of update, with its state kept otherwise."""
_NO_SCHEDULES = ("one_cycle", "rex", "log_sweep", "reduce_lr_on_plateau", "greedy")


def bits_of_flags(draft: Draft) -> int | None:
    four, eight = draft.recipe.flag("load_in_4bit"), draft.recipe.flag("load_in_8bit")
    require(not (four and eight), "load_in_4bit and load_in_8bit are both set. Keep one.")
    return 4 if four else 8 if eight else None


def tuning(draft: Draft, has_lora: bool | None, bits: int | None) -> None:
    keys = draft.keys
    if bits == 4:
        keys.setdefault("model.quantization.type", "nf4")
    else:
        draft.drop("model.quantization.", "4-bit loading is off")
        keys["model.quantization"] = {"type": "int8"} if bits else None
    if bits == 8:
        draft.differences["8-bit loading"] = "ltune quantizes the weights alone, where LLM.int8 also does activations"
    if not has_lora:
        for prefix in ("model.lora.", "export.merge", "optimizer.lora_plus_ratio"):
            draft.drop(prefix, "LoRA is off")
        keys["model.lora"] = None


def start_from_adapter(draft: Draft) -> bool:
    """Whether the model is itself an adapter. It is then merged into its base."""
    name, revision = draft.keys["model.name_or_path"], draft.keys.get("model.revision", "main")
    if base := lookups.base_of(name, revision):
        draft.keys["model.adapter"] = {"name_or_path": name, "revision": revision, "merge": True}
        draft.keys |= {"model.name_or_path": base, "model.revision": draft.recipe.text("base_model_revision", "main")}
    return bool(base)


def is_mixture(draft: Draft) -> bool:
    name = draft.keys["model.name_or_path"]
    if (found := lookups.has_experts(name, draft.keys.get("model.revision", "main"))) is None:
        draft.remarks.append(f"The config of {name} could not be read, so it is taken to be no mixture of experts.")
    return bool(found)


def plain_experts(draft: Draft) -> None:
    """transformers leaves a mixture's experts as they are."""
    if "model.quantization.type" in draft.keys:
        draft.keys.setdefault("model.quantization.experts", False)


def spare_experts(draft: Draft) -> None:
    """For trainers that look for linear modules. A mixture's experts are none, yet all-linear takes them too."""
    if draft.keys.get("model.lora.target_modules") == "all-linear" and is_mixture(draft):
        draft.keys["model.lora.target_modules"] = r".*_proj(_\w+)?"
        draft.differences["LoRA's layers"] = "they are those named *_proj, since all-linear would add the experts"


def add_tokens(draft: Draft, plain: list[str], special: list[str]) -> None:
    draft.put("tokenizer.add_tokens", [*plain, *special])
    if plain or special:
        draft.differences["new tokens"] = "ltune adds all as special tokens, and always trains their embeddings"


def batch(draft: Draft, size: int, stated: int = 1, sharing: int = 1) -> None:
    """Each copy of the model sees `size` rows of an update, and takes `sharing` devices of the `stated` number."""
    devices = draft.devices or stated
    total = draft.keys["data.global_batch_size"] = size * max(devices // sharing, 1)
    if devices > 1:
        draft.keys["trainer.devices"] = devices
    if not draft.devices:
        counted = f"{devices} devices" if devices > 1 else "1 device"
        draft.remarks.append(f"The batch size of {total} is that of {counted}. --devices says otherwise.")
    accelerator = draft.recipe.values.get("accelerator_config")
    if isinstance(accelerator, dict) and accelerator.get("split_batches"):
        draft.left_out["accelerator_config"] = "split_batches shares one batch among all devices. Give --devices 1"


def optimizer(draft: Draft, option: str) -> None:
    recipe, keys = draft.recipe, draft.keys
    if theirs := recipe.text(option):
        ours = _OPTIMIZERS.get(theirs, theirs)
        if ours not in get_args(OptimizerName) and not is_path(ours):
            ours = next((near for names, near in _NEAREST_OPTIMIZERS.items() if is_among(theirs, names)), "")
            require(
                ours,
                f"{option}: {theirs} is an optimizer that ltune does not have, and the recipe's learning rate is "
                f"meant for it. Set {option} to its class's dotted path, or choose another and its learning rate.",
            )
            draft.differences[option] = f"{ours} takes the place of {theirs}"
        keys["optimizer.name"] = ours
    name = keys.get("optimizer.name")
    if name in ("sgd", "adafactor", "lion_8bit"):
        draft.drop("optimizer.eps", "the optimizer has none")
    if name in ("sgd", "adafactor", "torch.optim.RMSprop", "torch.optim.Adagrad"):
        draft.leave_out("adam_beta1 adam_beta2", "the optimizer has none")
    elif "adam_beta1" in recipe or "adam_beta2" in recipe:
        keys["optimizer.betas"] = [recipe.number("adam_beta1", 0.9), recipe.number("adam_beta2", 0.999)]


def schedule(draft: Draft) -> None:
    keys = draft.keys
    if (name := keys["optimizer.schedule"]) in _NO_SCHEDULES:
        draft.differences["the schedule"] = f"cosine takes the place of {name}"
        draft.drop("optimizer.schedule_kwargs", f"they are for {name}")
        keys["optimizer.schedule"] = "cosine"
    if warmup := draft.recipe.number("warmup_steps"):
        keys |= {"optimizer.warmup_ratio": warmup} if warmup < 1 else {"optimizer.warmup_steps": int(warmup)}
    if name == "constant":
        draft.drop("optimizer.warmup", reason := "a constant schedule has no warm-up there")
        draft.leave_out("warmup_steps", reason)
        keys["optimizer.warmup_ratio"] = 0.0
    keys["optimizer.warmup_from_zero"] = True


def length(draft: Draft, steps: float, option: str = "num_train_epochs") -> None:
    """A number of steps above 0 wins over the epochs in `option`."""
    if steps > 0:
        draft.keys["trainer.max_steps"] = int(steps)
        return
    epochs = draft.recipe.number(option)
    if 0 < epochs < 1:
        draft.keys["trainer.limit_train_batches"], epochs = epochs, 1
    require(epochs % 1 == 0, f"{option} is {epochs}, and Lightning counts whole epochs. Use max_steps.")
    draft.keys["trainer.max_epochs"] = int(epochs)


def check_stream(draft: Draft) -> None:
    require(
        "trainer.max_steps" in draft.keys or not draft.keys.get("data.streaming"),
        "The data is streamed, so its length is unknown. Add max_steps.",
    )


def precision(draft: Draft, bf16: bool | None, fp16: bool | None) -> None:
    require(not (bf16 and fp16), "bf16 and fp16 are both set. Keep one.")
    if bf16 or fp16:
        name = draft.keys["trainer.precision"] = "bf16-mixed" if bf16 else "16-mixed"
        if draft.keys.get("model.dtype") == ("float16" if bf16 else "bfloat16"):
            draft.drop("model.dtype", f"frozen weights are kept as {name} computes")


def _interval(draft: Draft, name: str, default: int) -> int | None:
    if (steps := draft.recipe.number(name, default)) >= 1:
        return int(steps)
    draft.left_out[name] = "it is a fraction of the run, and ltune counts steps"
    return None


def strategy(draft: Draft, *names: str) -> str | None:
    """The first of these that is set. YAML reads a bare `no` as false."""
    value = next((value for name in names if (value := draft.recipe.take(name)) is not None), None)
    value = "no" if value in (False, "") else value
    require(
        value in (None, "no", "epoch", "steps", "best"), f"{names[0]} must be no, epoch, steps or best, not {value}."
    )
    return value


def intervals(draft: Draft, saving: str | None, validating: str | None) -> None:
    """Each is a `strategy`."""
    keys = draft.keys
    every = _interval(draft, "save_steps", 500) if saving == "steps" else None
    if saving == "best":
        draft.differences["save_strategy"] = "ltune saves each epoch. export.weights: best keeps the best step"
    keys["checkpoint.every"] = "never" if saving == "no" else every or "epoch"
    if "logging_steps" in draft.recipe:
        draft.put("trainer.log_every_n_steps", _interval(draft, "logging_steps", 500))
    usual = keys.get("trainer.log_every_n_steps", draft.recipe.defaults.get("logging_steps", 500))
    if validating == "steps" and (steps := _interval(draft, "eval_steps", usual)):
        keys |= {"trainer.val_check_interval": steps, "trainer.check_val_every_n_epoch": None}


def loggers(draft: Draft, names: list[str], **wandb: str) -> None:
    arguments: dict[str, Any] = {"tensorboard": {"save_dir": ""}, "wandb": wandb}  # empty, it follows output_dir
    draft.keys["trainer.logger"] = [
        {"class_path": _LOGGERS[name], "init_args": arguments[name]} for name in names if name in _LOGGERS
    ] or False
    for name in (name for name in names if name not in (*_LOGGERS, "none")):
        draft.left_out[f"report_to {name}"] = "name its Lightning logger in trainer.logger"


def early_stopping(draft: Draft, option: str) -> None:
    if draft.keys.keys() & {"data.val", "data.val_size"} and (patience := draft.recipe.number(option)):
        stop = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": patience}}
        draft.keys["trainer.callbacks"] = [stop]


def training_arguments(draft: Draft, steps: float | None = None, devices: int = 1) -> None:
    """For the trainers that take transformers' TrainingArguments under their own names."""
    recipe = draft.recipe
    batch(draft, recipe.count("per_device_train_batch_size") * recipe.count("gradient_accumulation_steps"), devices)
    optimizer(draft, "optim")
    schedule(draft)
    length(draft, recipe.number("max_steps", -1) if steps is None else steps)
    intervals(draft, strategy(draft, "save_strategy"), strategy(draft, "eval_strategy", "evaluation_strategy"))
    if recipe.flag("push_to_hub"):
        name = recipe.text("hub_model_id") or recipe.text("repo_id") or PurePath(recipe.text("output_dir")).name
        require(name, "push_to_hub needs hub_model_id, repo_id or output_dir.")
        draft.keys["export.repo_id"] = name
    else:
        draft.leave_out("repo_id hub_model_id", "push_to_hub is off")
    if "report_to" in recipe:
        loggers(draft, recipe.names("report_to"))
