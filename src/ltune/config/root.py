"""The `optimizer`, `checkpoint` and `export` sections, and the whole config."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from ltune.config.data import DataConfig, TokenizerConfig
from ltune.config.model import ModelConfig
from ltune.config.parts import OBJECTIVES, REWARD_SCORES, Named, Part, check, check_name, is_path
from ltune.errors import UserError, require

OptimizerName = Literal["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "lion_8bit", "adafactor", "sgd"]


@dataclass(frozen=True)
class OptimizerConfig:
    """The optimizer and its learning-rate schedule."""

    name: str = "adamw"
    """adamw, adamw_8bit, paged_adamw_8bit, paged_adamw_32bit, lion_8bit, adafactor, sgd, or a class's dotted path."""
    lr: float | Literal["auto"] = "auto"
    """The peak learning rate. auto: the objective's own, or else by the model's width and the adapter's alpha."""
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
    """The fraction of all steps that warm up."""
    warmup_steps: int | None = None
    """The number of warm-up steps. It wins over the ratio."""
    lora_plus_ratio: float | None = None
    """Multiplies the learning rate of the LoRA B matrices (LoRA+)."""
    warmup_from_zero: bool = False
    """Give the first update a learning rate of 0, as transformers does."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The optimizer's own arguments, such as momentum."""

    @property
    def peak(self) -> float:
        """The learning rate as a number. A Module's config has one in the place of auto."""
        assert isinstance(self.lr, int | float)
        return self.lr

    def __post_init__(self) -> None:
        check_name(self.name, "optimizer.name", get_args(OptimizerName))
        for name in self.kwargs.keys() & {"lr", "weight_decay"}:
            key = f"optimizer.kwargs.{name}"
            raise UserError(f"{key} has a key of its own. Move it to optimizer.{name}.", "optimizer.kwargs")
        for name in ("lr", "eps", "weight_decay", "warmup_steps"):
            if (value := getattr(self, name)) not in (None, "auto"):
                check(f"optimizer.{name}", 0 <= value < float("inf"), f"must be a number from 0 up, not {value}.")
        check("optimizer.eps", self.eps > 0, "must be above 0, or a weight without a gradient would become NaN.")
        check("optimizer.betas", all(0 <= beta < 1 for beta in self.betas), "must be from 0 to below 1.")
        check(
            "optimizer.warmup_ratio",
            0 <= self.warmup_ratio <= 1,
            "must be from 0 to 1. For a count, use optimizer.warmup_steps.",
        )
        check("optimizer.lora_plus_ratio", self.lora_plus_ratio is None or self.lora_plus_ratio > 0, "must be above 0.")
        require(
            self.name not in ("sgd", "adafactor") or tuple(self.betas) == OptimizerConfig.betas,
            f"{self.name} has no betas. Remove optimizer.betas.",
            "optimizer.betas",
        )
        require(
            "adam" in self.name or is_path(self.name) or self.eps == OptimizerConfig.eps,
            f"{self.name} takes no eps. Remove optimizer.eps.",
            "optimizer.eps",
        )


@dataclass(frozen=True)
class CheckpointConfig:
    """When checkpoints are written."""

    every: Literal["epoch", "never"] | int = "epoch"
    """epoch, never, or a number of steps. The last step is saved too, unless never."""
    keep: int = 2
    """How many of the newest checkpoints stay."""
    monitor: str = "auto"
    """The score that export.weights: best and sweeps follow. auto: data.val_score's, else val/loss or val/reward."""
    mode: Literal["auto", "min", "max"] = "auto"
    """Which end of it is best. auto: the low end of a loss or of faults, the high end of other scores and your own."""
    minutes: float = 10.0
    """Also save once this long has passed since the last save, unless every is never. 0 for no such saves."""

    def __post_init__(self) -> None:
        check(
            "checkpoint.every",
            isinstance(self.every, str) or self.every >= 1,
            f"must be epoch, never or at least 1, not {self.every}.",
        )
        check("checkpoint.minutes", self.minutes >= 0, f"must be a number from 0 up, not {self.minutes}.")
        check("checkpoint.keep", self.keep >= 1, f"must be at least 1, not {self.keep}.")
        check(
            "checkpoint.monitor",
            self.monitor == "auto" or self.monitor.startswith("val/"),
            f"must be auto or a validation score, such as val/loss, not {self.monitor}.",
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
    """next_token, dpo, ipo, orpo, simpo, kto, grpo, distill, llama2vec, contrastive, a dotted path, or {name, ...}."""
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
        for key in ("module", "datamodule"):
            if getattr(self, key) is not None:
                Part.parse(getattr(self, key), key)
        check("seed_everything", 0 <= self.seed_everything < 2**32, "must be from 0 to 4294967295.")
        check(
            "optimizer.lora_plus_ratio",
            self.model.lora or self.optimizer.lora_plus_ratio is None,
            "needs model.lora. Remove it to train all weights.",
        )
        check(
            "export.merge",
            self.model.lora or not self.export.merge,
            "needs model.lora. When all weights train, model/ is already a whole model.",
        )
        check(
            "data.val_score_passages",
            self.is_retriever or self.data.val_score_passages is None,
            "is for objective: contrastive. Remove it.",
        )
        if self.export.weights == "best":
            require(
                self.data.val or self.data.val_size,
                "export.weights: best needs validation. Set data.val or data.val_size.",
                "export.weights",
            )
            require(
                self.checkpoint.every != "never",
                "export.weights: best keeps the best step as a checkpoint, but checkpoint.every is never.",
                "export.weights",
            )

    @property
    def objective_part(self) -> Part:
        return Part.parse(self.objective, "objective", OBJECTIVES)

    @property
    def is_retriever(self) -> bool:
        """Whether its rows are queries and their passages."""
        return self.objective_part.name == "contrastive"

    @property
    def own_rewards(self) -> list[str]:
        """With the tools. A judge is among them, since it may be a server that the rows would be sent to."""
        name, arguments = self.objective_part
        given = (arguments.get(key) or [] for key in ("rewards", "tools", "environment") if name == "grpo")
        entries = (entry for value in given for entry in (value if isinstance(value, list) else [value]))
        names = (entry.get("class_path", entry.get("name")) if isinstance(entry, dict) else entry for entry in entries)
        return [str(name) for name in names if name not in REWARD_SCORES]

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
        elif own := self.own_rewards:
            config, paths = replace(config, objective="grpo"), paths | {"objective.rewards": ", ".join(own)}
        if "data.val_score" in paths:
            data = replace(config.data, val_score=None, val_score_examples=None, val_score_tokens=None)
            config = replace(config, data=data)
        if paths.keys() & {"optimizer.name", "optimizer.schedule"}:
            config = replace(config, optimizer=OptimizerConfig())
        return config, paths

    @property
    def data_seed(self) -> int:
        return self.seed_everything if self.data.seed is None else self.data.seed
