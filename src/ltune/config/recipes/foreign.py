"""The option names of four other trainers.

This one table serves `ltune convert`, the hint after an unknown key, and the docs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

SYSTEMS = {
    "handbook": "the Alignment Handbook",
    "llara": "FlagEmbedding's LLARA pretraining",
    "flame": "flame, the flash-linear-attention trainer",
    "form": "a form that builds runs from presets",
}
_H, _L, _F, _U = SYSTEMS


def _same(value: Any) -> Any:
    return value


def _dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)


def _flash(value: Any) -> str:
    return "flash_attention_2" if value else "auto"


def _names(value: Any) -> Any:
    is_list = isinstance(value, str) and "," in value
    return [name.strip() for name in value.split(",")] if is_list else value


def _optimizer(value: str) -> str:
    if value in ("adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused"):
        return "adamw"
    return {"adamw_bnb_8bit": "adamw_8bit"}.get(value, value)


class Option(NamedTuple):
    key: str
    """Where it goes in ltune."""
    convert: Callable[[Any], Any] | None = _same
    """None if its meaning depends on other options, so that `ltune.config.recipes.conversion` must work it out."""
    system: str | None = None
    """Set if only one system has this name, which then tells a recipe's vocabulary."""


OPTIONS = {
    "model_name_or_path": Option("model.name_or_path"),
    "model_selection": Option("model.name_or_path", None, _U),
    "model_version_selection": Option("model.name_or_path", None, _U),
    "model_revision": Option("model.revision", str, _H),
    "base_model_revision": Option("model.revision", None, _H),
    "model_code_revision": Option("model.code_revision", str, _H),
    "trust_remote_code": Option("model.trust_remote_code"),
    "torch_dtype": Option("model.dtype", _dtype, _H),
    "config_name": Option("model.config_name_or_path", _same, _L),
    "from_config": Option("model.from_scratch", _same, _F),
    "attn_implementation": Option("model.attention"),
    "use_flash_attention_2": Option("model.attention", _flash, _H),
    "use_flash_attn": Option("model.attention", _flash, _L),
    "flash_attention": Option("model.attention", _flash, _U),
    "gradient_checkpointing": Option("model.gradient_checkpointing"),
    "cache_dir": Option("model.cache_dir", None),
    "use_peft": Option("model.lora", None, _H),
    "use_lora": Option("model.lora", None, _L),
    "lora_r": Option("model.lora.r"),
    "lora_rank": Option("model.lora.r", _same, _L),
    "lora_alpha": Option("model.lora.alpha"),
    "lora_dropout": Option("model.lora.dropout"),
    "lora_bias": Option("model.lora.bias", _same, _U),
    "lora_target_modules": Option("model.lora.target_modules", _names, _H),
    "target_modules": Option("model.lora.target_modules", _names),
    "lora_modules_to_save": Option("model.lora.modules_to_save", _names, _H),
    "load_in_4bit": Option("model.quantization.type", None),
    "load_in_8bit": Option("model.quantization.type", None),
    "bnb_4bit_quant_type": Option("model.quantization.type"),
    "use_bnb_nested_quant": Option("model.quantization.double_quant", _same, _H),
    "bnb_4bit_use_double_quant": Option("model.quantization.double_quant"),
    "bnb_4bit_compute_dtype": Option("model.quantization.compute_dtype", _dtype),
    "token": Option("HF_TOKEN", None, _L),
    "hf_hub_token": Option("HF_TOKEN", None, _F),
    "tokenizer_name": Option("tokenizer.name_or_path", _same, _L),
    "tokenizer_name_or_path": Option("tokenizer.name_or_path", _same, _H),
    "tokenizer": Option("tokenizer.name_or_path", _same, _F),
    "use_slow_tokenizer": Option("tokenizer.use_fast", lambda slow: not slow, _L),
    "use_fast_tokenizer": Option("tokenizer.use_fast", _same, _F),
    "chat_template": Option("tokenizer.chat_template", _same, _H),
    "pad_value": Option(
        "tokenizer.pad_token", lambda name: {"eos_token": "eos", "unk_token": "unk"}.get(name, name), _U
    ),
    "pad_side": Option("tokenizer.padding_side", _same, _U),
    "train_data": Option("data.train", None, _L),
    "dataset": Option("data.train", None, _F),
    "dataset_selection": Option("data.train", None, _U),
    "dataset_mixer": Option("data.train", None, _H),
    "dataset_mixture": Option("data.train", None, _H),
    "dataset_name": Option("data.train", None, _F),
    "split": Option("data.train", None, _F),
    "dataset_splits": Option("data.train", None, _H),
    "max_example_num_per_dataset": Option("data.train", None, _L),
    "cache_path": Option("data.cache_dir", _same, _L),
    "max_train_samples": Option("data.max_train_examples", _same, _H),
    "max_eval_samples": Option("data.max_val_examples", _same, _H),
    "cutoff_len": Option("data.cutoff_len", _same, _L),
    "max_seq_length": Option("data.cutoff_len"),
    "max_length": Option("data.cutoff_len"),
    "context_length": Option("data.cutoff_len", _same, _F),
    "truncation_side": Option("data.truncation", _same, _H),
    "packing": Option("data.packing"),
    "mask": Option("data.train_on", lambda mask: "responses" if mask else "all", _L),
    "remove_stop_words": Option("data.remove_stop_words", _same, _L),
    "streaming": Option("data.streaming", _same, _F),
    "buffer_size": Option("data.shuffle_buffer", _same, _F),
    "dataset_seed": Option("data.seed", _same, _U),
    "preprocessing_num_workers": Option("data.preprocessing_workers"),
    "dataset_num_proc": Option("data.preprocessing_workers"),
    "per_device_train_batch_size": Option("data.global_batch_size", None),
    "gradient_accumulation_steps": Option("data.global_batch_size", None),
    "beta": Option("objective", None, _H),
    "loss_type": Option("objective", None, _H),
    "label_smoothing": Option("objective", None, _H),
    "rpo_alpha": Option("objective", None, _H),
    "max_prompt_length": Option("data.truncation", None, _H),
    "optim": Option("optimizer.name", _optimizer),
    "learning_rate": Option("optimizer.lr"),
    "adam_beta1": Option("optimizer.betas", None),
    "adam_beta2": Option("optimizer.betas", None),
    "adam_epsilon": Option("optimizer.eps"),
    "weight_decay": Option("optimizer.weight_decay"),
    "lr_scheduler_type": Option("optimizer.schedule"),
    "lr_scheduler_kwargs": Option("optimizer.schedule_kwargs"),
    "warmup_ratio": Option("optimizer.warmup_ratio"),
    "warmup_steps": Option("optimizer.warmup_steps", None),
    "max_grad_norm": Option("trainer.gradient_clip_val"),
    "num_train_epochs": Option("trainer.max_epochs", None),
    "max_steps": Option("trainer.max_steps", None),
    "max_steps_id": Option("trainer.max_steps", None, _U),
    "logging_steps": Option("trainer.log_every_n_steps"),
    "evaluation_strategy": Option("trainer.val_check_interval", None),
    "eval_strategy": Option("trainer.val_check_interval", None),
    "eval_steps": Option("trainer.val_check_interval", None),
    "report_to": Option("trainer.logger", None),
    "bf16": Option("trainer.precision", None),
    "fp16": Option("trainer.precision", None),
    "save_strategy": Option("checkpoint.every", None),
    "save_steps": Option("checkpoint.every", None),
    "save_total_limit": Option("checkpoint.keep"),
    "output_dir": Option("output_dir"),
    "seed": Option("seed_everything"),
    "load_best_model_at_end": Option("export.weights", lambda best: "best" if best else "last"),
    "save_merged_lora_model": Option("export.merge", _same, _L),
    "push_to_hub": Option("export.repo_id", None),
    "repo_id": Option("export.repo_id", None, _U),
    "hub_model_id": Option("export.repo_id", None),
    "hub_private_repo": Option("export.private"),
    "readme": Option("export.readme", _same, _U),
}


def hint_for(name: str) -> str:
    """A sentence, with a leading space, that points from another trainer's name to ltune's."""
    if name not in OPTIONS:
        return ""
    if OPTIONS[name].key == "HF_TOKEN":
        return " Configs get saved and shared, so the Hub token goes in the environment variable HF_TOKEN."
    return f" Did you mean {OPTIONS[name].key}? `ltune convert` translates a whole recipe."
