"""The keys of the `trainer` section: the arguments of Lightning's Trainer, listed here since it imports torch."""

from typing import Any

_ARGUMENTS: dict[str, tuple[Any, str]] = {
    "accelerator": ("auto", "auto, cpu, gpu, cuda or mps. auto takes CUDA, which includes ROCm, or else the CPU."),
    "strategy": ("auto", "auto, ddp for a whole model on each device, or fsdp to shard it."),
    "devices": ("auto", "How many devices of each node to use, or a list of their indices."),
    "num_nodes": (1, "How many machines train together."),
    "precision": (None, "32-true, bf16-mixed or 16-mixed. null: as model.dtype says."),
    "logger": (None, "csv, tensorboard, wandb, mlflow, a {class_path, init_args}, a list of these, or false."),
    "callbacks": (None, "Lightning's callbacks or your own, each as {class_path, init_args}."),
    "fast_dev_run": (False, "Run this many batches, or one for true, to find faults."),
    "max_epochs": (None, "Stop after this many epochs. With no limit set, a run takes one."),
    "min_epochs": (None, "Do not stop early before this many epochs."),
    "max_steps": (-1, "Stop after this many updates. -1 is no limit."),
    "min_steps": (None, "Do not stop early before this many updates."),
    "max_time": (None, "Stop training after this amount of time, as DD:HH:MM:SS."),
    "limit_train_batches": (None, "Use this fraction or count of each epoch's batches."),
    "limit_val_batches": (None, "Use this fraction or count of the validation batches."),
    "limit_test_batches": (None, "For Lightning's test loop, which ltune does not run."),
    "limit_predict_batches": (None, "For Lightning's predict loop, which ltune does not run."),
    "overfit_batches": (0.0, "Refused. Use data.max_train_examples."),
    "val_check_interval": (None, "Validate after this many updates, this fraction of an epoch, or DD:HH:MM:SS."),
    "check_val_every_n_epoch": (1, "Validate after this many epochs. null: by val_check_interval alone."),
    "num_sanity_val_steps": (None, "Validation batches before training. null: all of them. 0 skips it."),
    "log_every_n_steps": (None, "Updates between two writes to the loggers. null: 1."),
    "enable_checkpointing": (None, "Lightning's own checkpoints. For ltune's, see checkpoint.every."),
    "enable_progress_bar": (None, "false hides the progress bar."),
    "enable_model_summary": (None, "true prints Lightning's table of modules."),
    "accumulate_grad_batches": (1, "Make one update of this many global batches. It saves no memory."),
    "gradient_clip_val": (1.0, "Clip the gradient to this. null: no clipping."),
    "gradient_clip_algorithm": (None, "norm or value. null: norm."),
    "deterministic": (None, "true: use only torch's deterministic algorithms. warn: warn of the others."),
    "benchmark": (None, "Sets torch.backends.cudnn.benchmark."),
    "inference_mode": (True, "Validate in torch.inference_mode, not in no_grad. It is always off under fsdp."),
    "use_distributed_sampler": (True, "Lightning's sampler. ltune divides each batch among the devices itself."),
    "profiler": (None, "simple, advanced, pytorch or a {class_path, init_args}."),
    "detect_anomaly": (False, "Have autograd name the operation that gave a NaN. It is slow."),
    "barebones": (False, "Turn off all of Lightning's features that cost time, to measure its overhead."),
    "plugins": (None, "Lightning's plugins for clusters and checkpoint files, each as {class_path, init_args}."),
    "sync_batchnorm": (False, "Share the statistics of batch norms among the devices."),
    "reload_dataloaders_every_n_epochs": (0, "Ask the DataModule for new loaders this often. 0: never."),
    "default_root_dir": (None, "Where loggers write. null: the run folder."),
    "enable_autolog_hparams": (True, "Give the loggers the config as hyperparameters."),
    "model_registry": (None, "The name under which Lightning's model registry gets Lightning's own checkpoints."),
}
"""Each with its default and its help. A test holds names and defaults against the installed Lightning."""


def trainer_defaults() -> dict[str, Any]:
    return {f"trainer.{name}": default for name, (default, _) in _ARGUMENTS.items()}


def trainer_keys() -> dict[str, str]:
    """With their help."""
    return {f"trainer.{name}": text for name, (_, text) in _ARGUMENTS.items()}
