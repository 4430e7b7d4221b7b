"""The `optimizer`, `checkpoint` and `export` sections, and the whole config."""

from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ltune.config.data import DataConfig, TokenizerConfig
from ltune.config.model import ModelConfig, Switch
from ltune.config.parts import OBJECTIVE_ROWS, PREFERENCES, Named, Part, check_name, is_path
from ltune.errors import UserError, require

OptimizerName = Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "adafactor", "sgd"]
SUPERVISED_LR, PREFERENCE_LR = 2e-4, 5e-6


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer and its learning-rate schedule."""

    name: str = "adamw"
    """adamw, adamw_8bit, paged_adamw_8bit, paged_adamw_32bit, lion_8bit, adafactor, sgd, or a class's dotted path."""
    lr: float | Literal["auto"] | None = None
    """The peak learning rate. auto: by the model's width. null: 2e-4, or 5e-6 for dpo, ipo, orpo, simpo and kto."""
    betas: tuple[float, float] = (0.9, 0.999)
    """The decay rates of Adam's and Lion's moving averages."""
    eps: float = 1e-8
    """Adam's epsilon."""
    weight_decay: float = 0.0
    """Weight decay. Biases and norms get none."""
    schedule: str = "cosine"
    """Any transformers scheduler that needs no metric, or a dotted path. constant honours warm-up."""
    schedule_kwargs: dict[str, Any] = field(default_factory=dict)
    """The scheduler's own arguments, such as min_lr."""
    warmup_ratio: float = 0.03
    """The share of all steps that warm up."""
    warmup_steps: int | None = None
    """The number of warm-up steps. It wins over the ratio."""
    lora_plus_ratio: float | None = None
    """Multiplies the learning rate of the LoRA B matrices (LoRA+)."""
    warmup_from_zero: Switch = "auto"
    """Give the first update a rate of 0, as transformers does. auto: only if you set a warm-up of your own."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The optimizer's own arguments, such as momentum."""

    @property
    def peak(self) -> float:
        """The rate as a number. A Module's config has one in the place of auto."""
        assert isinstance(self.lr, int | float)
        return self.lr

    @property
    def starts_at_zero(self) -> bool:
        is_own = self.warmup_steps is not None or self.warmup_ratio != OptimizerConfig.warmup_ratio
        return is_own if self.warmup_from_zero == "auto" else self.warmup_from_zero

    def __post_init__(self) -> None:
        object.__setattr__(self, "_follows_objective", self.lr is None)
        object.__setattr__(self, "lr", SUPERVISED_LR if self.lr is None else self.lr)
        check_name(self.name, "optimizer.name", get_args(OptimizerName))
        for name in self.kwargs.keys() & {"lr", "weight_decay"}:
            raise UserError(f"optimizer.kwargs.{name} has a key of its own. Move it to optimizer.{name}.")
        for name in ("lr", "eps", "weight_decay", "warmup_steps"):
            if (value := getattr(self, name)) not in (None, "auto"):
                require(0 <= value < float("inf"), f"optimizer.{name} must be a number from 0 up, not {value}.")
        require(all(0 <= beta < 1 for beta in self.betas), "optimizer.betas must be from 0 to below 1.")
        require(
            0 <= self.warmup_ratio <= 1,
            "optimizer.warmup_ratio must be from 0 to 1. For a count, use optimizer.warmup_steps.",
        )
        require(self.lora_plus_ratio is None or self.lora_plus_ratio > 0, "optimizer.lora_plus_ratio must be above 0.")
        require(
            self.name not in ("sgd", "adafactor") or tuple(self.betas) == OptimizerConfig.betas,
            f"{self.name} has no betas. Remove optimizer.betas.",
        )
        require(
            "adam" in self.name or is_path(self.name) or self.eps == OptimizerConfig.eps,
            f"{self.name} takes no eps. Remove optimizer.eps.",
        )

    def for_objective(self, name: str) -> "OptimizerConfig":
        """With that objective's usual rate, unless one was given."""
        if not vars(self)["_follows_objective"]:
            return self
        options = copy(self)
        object.__setattr__(options, "lr", PREFERENCE_LR if OBJECTIVE_ROWS.get(name) in PREFERENCES else SUPERVISED_LR)
        return options


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written."""

    every: Literal["epoch", "never"] | int = "epoch"
    """epoch, never, or a number of steps. The last step is saved too, unless never."""
    keep: int = 2
    """How many of the newest checkpoints stay."""
    monitor: str = "auto"
    """The score that export.weights: best and sweeps follow. auto: that of data.val_score, else val/loss."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Which end of it is best. auto: the low end of a loss or of faults, the high end of other shares and your own."""

    def __post_init__(self) -> None:
        require(
            isinstance(self.every, str) or self.every >= 1,
            f"checkpoint.every must be epoch, never or at least 1, not {self.every}.",
        )
        require(self.keep >= 1, f"checkpoint.keep must be at least 1, not {self.keep}.")
        require(
            self.monitor == "auto" or self.monitor.startswith("val/"),
            f"checkpoint.monitor must be auto or a validation score, such as val/loss, not {self.monitor}.",
        )


@dataclass(frozen=True)
class ExportConfig:
    """What fit writes when it ends."""

    weights: Literal["last", "best"] = "last"
    """best: the weights of the step with the best checkpoint.monitor, by default the lowest val/loss."""
    merge: bool = False
    """Also write merged/, a model that loads without PEFT."""
    repo_id: str | None = None
    """Push the result to this Hub repository."""
    private: bool = True
    """Create that repository as a private one."""
    readme: str | None = None
    """Text, or a file, to place in the model card."""


@dataclass(frozen=True)
class Config:
    """Everything that defines a run, apart from Lightning's `trainer` section."""

    model: ModelConfig
    """The model and how it is tuned."""
    data: DataConfig
    """The data and how it is batched."""
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    """The tokenizer and the chat template."""
    objective: Named = "next_token"
    """The loss: next_token, dpo, ipo, orpo, simpo, kto, llama2vec or a dotted path. With arguments: {name, ...}."""
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    """The optimizer and its learning-rate schedule."""
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    """When checkpoints are written."""
    export: ExportConfig = field(default_factory=ExportConfig)
    """What fit writes when it ends."""
    output_dir: str | None = None
    """The run folder. null: runs/<model name>-<time>."""
    seed_everything: int = 42
    """The seed of initial weights and dropout, and of the data unless data.seed is set."""
    module: Named | None = None
    """A subclass of ltune.Module: its dotted path, or {class_path, init_args}."""
    datamodule: Named | None = None
    """A subclass of ltune.DataModule, in the same form."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "objective", self.objective_part.written)
        object.__setattr__(self, "optimizer", self.optimizer.for_objective(self.objective_part.name))
        for key in ("module", "datamodule"):
            if getattr(self, key) is not None:
                Part.parse(getattr(self, key), key)
        require(0 <= self.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")
        require(
            self.model.lora or self.optimizer.lora_plus_ratio is None,
            "optimizer.lora_plus_ratio needs model.lora. Remove it to train all weights.",
        )
        require(
            self.model.lora or not self.export.merge,
            "export.merge needs model.lora. When all weights train, model/ is already a whole model.",
        )
        require(
            self.objective == "llama2vec" or is_path(self.objective_part.name) or not self.data.remove_stop_words,
            "data.remove_stop_words changes Llama2Vec's targets only. Remove it, or set objective: llama2vec.",
        )
        if self.export.weights == "best":
            require(
                self.data.val or self.data.val_size,
                "export.weights: best needs validation. Set data.val or data.val_size.",
            )
            require(
                self.checkpoint.every != "never",
                "export.weights: best keeps the best step as a checkpoint, but checkpoint.every is never.",
            )

    @property
    def objective_part(self) -> Part:
        return Part.parse(self.objective, "objective", OBJECTIVE_ROWS)

    def without_own_code(self) -> tuple["Config", dict[str, str]]:
        """The config with ltune's parts in place of those that a dotted path names, and those paths by their keys."""
        named = {
            "objective": self.objective_part.name,
            "module": self.module and Part.parse(self.module, "module").name,
            "datamodule": self.datamodule and Part.parse(self.datamodule, "datamodule").name,
            "data.transform": self.data.transform,
            "data.val_score": self.data.val_score,
            "optimizer.name": self.optimizer.name,
            "optimizer.schedule": self.optimizer.schedule,
        }
        paths = {key: str(name) for key, name in named.items() if is_path(name)}
        config = replace(self, module=None, datamodule=None, data=replace(self.data, transform=None))
        if "objective" in paths:
            config = replace(config, objective="next_token", data=replace(config.data, remove_stop_words=False))
        if "data.val_score" in paths:
            data = replace(config.data, val_score=None, val_score_examples=None, val_score_tokens=None)
            config = replace(config, data=data)
        if paths.keys() & {"optimizer.name", "optimizer.schedule"}:
            config = replace(config, optimizer=OptimizerConfig())
        return config, paths

    @property
    def data_seed(self) -> int:
        return self.seed_everything if self.data.seed is None else self.data.seed
