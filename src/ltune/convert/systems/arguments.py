"""transformers' TrainingArguments, on which all these trainers build."""

from typing import Any

from ltune.convert.given import as_flag, as_number, as_text
from ltune.convert.table import NO_COUNTERPART, Option, derived

EVERYWHERE = {
    "trust_remote_code": Option("model.trust_remote_code", as_flag),
    "lora_alpha": Option("model.lora.alpha", as_number),
    "lora_dropout": Option("model.lora.dropout", as_number),
    "gradient_accumulation_steps": Option("data.global_batch_size", None),
    "learning_rate": Option("optimizer.lr", as_number),
    **derived("optimizer.betas", "adam_beta1 adam_beta2"),
    "adam_epsilon": Option("optimizer.eps", as_number),
    "weight_decay": Option("optimizer.weight_decay", as_number),
    "lr_scheduler_kwargs": Option("optimizer.schedule_kwargs"),
    "warmup_ratio": Option("optimizer.warmup_ratio", as_number),
    "warmup_steps": Option("optimizer.warmup_steps", None),
    "max_grad_norm": Option("trainer.gradient_clip_val", as_number),
    "max_steps": Option("trainer.max_steps", None),
    "logging_steps": Option("trainer.log_every_n_steps", None),
    **derived("trainer.val_check_interval", "evaluation_strategy eval_strategy eval_steps"),
    **derived("trainer.precision", "bf16 fp16"),
    **derived("checkpoint.every", "save_strategy save_steps"),
    "save_total_limit": Option("checkpoint.keep", as_number),
    "output_dir": Option("output_dir", as_text),
    "seed": Option("seed_everything", as_number),
    "load_best_model_at_end": Option("export.weights", lambda best: "best" if as_flag(best) else "last"),
    "hub_model_id": Option("export.repo_id", None),
}
"""The names that Axolotl has kept too."""
OPTIONS = EVERYWHERE | {
    "model_name_or_path": Option("model.name_or_path", as_text),
    "per_device_train_batch_size": Option("data.global_batch_size", None),
    "data_seed": Option("data.seed", as_number),
    "optim": Option("optimizer.name", None),
    "lr_scheduler_type": Option("optimizer.schedule", as_text),
    "num_train_epochs": Option("trainer.max_epochs", None),
    "report_to": Option("trainer.logger", None),
    "push_to_hub": Option("export.repo_id", None),
    "hub_private_repo": Option("export.private", as_flag),
}
DEFAULTS = {
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0.0,
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "save_strategy": "steps",
}
EXPERT_TARGETS = "gate_proj, up_proj and down_proj in model.lora.target_modules reach a mixture's experts"
UNMATCHED = {
    "hub_token hf_hub_token token": "set HF_TOKEN in the environment instead",
    "resume_from_checkpoint": "ltune resumes its own checkpoints only. Start from an adapter with model.adapter",
    "dataloader_drop_last": "ltune keeps an epoch's short last update",
    "group_by_length train_sampling_strategy length_column_name": "ltune draws its batches at random",
    "metric_for_best_model greater_is_better": "ltune's best step is the one with the lowest validation loss",
    "optim_args": "give the optimizer's own arguments in optimizer.kwargs",
    "auto_find_batch_size": "ltune splits an update to fit memory, and never shrinks it",
    "average_tokens_across_devices": "ltune averages over the tokens of all devices",
    "parallelism_config": "devices that share a model see the same rows. Give --devices the number of its copies",
    "neftune_noise_alpha optim_target_modules": NO_COUNTERPART,
}
METHODS = {"label_smoothing_factor": "a cross-entropy with label smoothing"}
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "train_sampling_strategy": ("random",),
    "metric_for_best_model": ("loss", "eval_loss"),
    "average_tokens_across_devices": (True,),
    "do_train": (True,),
}
SPEED = (
    "gradient_checkpointing* activation_checkpointing* torch_compile* use_liger* liger_kernel_config tf32 use_cache "
    "torch_empty_cache_steps dataloader_* ddp_* fsdp* deepspeed accelerator_config local_rank "
    "per_device_eval_batch_size eval_accumulation_steps *_full_eval full_determinism use_cpu remove_unused_columns"
)
RECORDS = (
    "logging_* log_* run_name project trackio_* disable_tqdm skip_memory_metrics debug include_* hub_strategy "
    "hub_always_push hub_revision save_only_model save_on_each_node save_safetensors overwrite_output_dir do_eval "
    "do_predict eval_on_start eval_delay prediction_loss_only batch_eval_metrics eval_do_concat_batches "
    "eval_use_gather_object enable_jit_checkpoint"
)
