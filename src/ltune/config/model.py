"""The `model` section."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from ltune.config.parts import check
from ltune.errors import require

Switch = Literal["auto"] | bool
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True)
class QuantizationConfig:
    """How the frozen weights are stored."""

    type: Literal["nf4", "fp4", "int8"] = "nf4"
    """The storage format. int8 is weight-only."""
    double_quant: bool = False
    """Quantize the 4-bit scales too, which saves 0.4 bits a weight."""
    compute_dtype: Dtype = "auto"
    """The dtype of the quantized linear layers' matmuls. auto: model.dtype."""
    experts: Switch = "auto"
    """Quantize a mixture's experts too. auto: in nf4 and fp4."""

    @property
    def packs_experts(self) -> bool:
        return bool(self.experts) and self.type != "int8"

    def __post_init__(self) -> None:
        if self.type == "int8":
            complaint = "is for nf4 and fp4. {}, or choose one of them."
            check("model.quantization.experts", self.experts is not True, complaint.format("Set it to auto"))
            check("model.quantization.double_quant", not self.double_quant, complaint.format("Turn it off"))


@dataclass(frozen=True)
class LoraConfig:
    """The adapter to train."""

    r: int = 16
    """The rank."""
    alpha: int | float = 32
    """The adapter's output is scaled by alpha / r."""
    dropout: float = 0.0
    """Dropout on the adapter's input."""
    target_modules: list[str] | str | None = "all-linear"
    """Layer names, a regular expression, all-linear, or null for PEFT's choice for the architecture."""
    modules_to_save: list[str] = field(default_factory=list)
    """Modules that are trained whole and saved with the adapter."""
    bias: Literal["none", "all", "lora_only"] = "none"
    """Which biases are trained."""
    use_rslora: bool = False
    """Scale by alpha / sqrt(r)."""
    use_dora: bool = False
    """Also learn a magnitude for each output (DoRA)."""

    def __post_init__(self) -> None:
        if self.target_modules == ["all-linear"]:
            object.__setattr__(self, "target_modules", "all-linear")
        check("model.lora.r", self.r >= 1, f"must be at least 1, not {self.r}.")
        check("model.lora.alpha", self.alpha > 0, f"must be above 0, not {self.alpha}.")
        check("model.lora.dropout", 0 <= self.dropout < 1, f"must be from 0 to below 1, not {self.dropout}.")
        check(
            "model.lora.target_modules",
            self.target_modules not in ([], ""),
            "is empty. Name some layers, or use all-linear.",
        )


@dataclass(frozen=True)
class AdapterConfig:
    """An existing adapter to start from."""

    name_or_path: str
    """Its Hub id, its folder, or the folder of the run that made it."""
    revision: str = "main"
    """Its branch, tag or commit."""
    merge: bool = False
    """true: fold it into the base and train a new adapter. false: go on training it, in its own shape."""

    def __post_init__(self) -> None:
        folder = os.path.expanduser(self.name_or_path)  # noqa: PTH111
        if Path(folder, "run.json").is_file() and not Path(folder, "adapter_config.json").exists():
            require(
                Path(folder, "adapter").is_dir(),
                f"model.adapter: the run in {folder} has no adapter. If it is unfinished, `ltune export {folder} "
                "--format adapter` writes one. If it trained all weights, put its model/ in model.name_or_path.",
                "model.adapter",
            )
            object.__setattr__(self, "name_or_path", str(Path(self.name_or_path, "adapter")))


SPEED_NEEDS = {"share_prefixes": ("flatten",), "fused_layer": ("flatten", "fused_lora"), "onednn": ("fused_lora",)}


@dataclass(frozen=True)
class SpeedConfig:
    """Speed-ups. auto uses each one that passes the start-up check; with true, a failure is an error."""

    flatten: Switch = "auto"
    """Run a micro-batch as one flat row, without padding."""
    share_prefixes: Switch = "auto"
    """Compute a prefix that examples share once per micro-batch. Needs flatten."""
    fused_loss: Switch = "auto"
    """Compute logits for trained positions only, a chunk at a time."""
    fused_lora: Switch = "auto"
    """Run each LoRA layer as one autograd function."""
    compile: Switch = "auto"
    """Compile the fused layers, or else the element-wise ones. auto: when the run is long enough to repay it."""
    fused_layer: Switch = "auto"
    """Run a decoder layer of a known family as a few autograd functions. Needs flatten and fused_lora."""
    onednn: Switch = "auto"
    """On a CPU, use oneDNN for matmuls and attention. auto: on AMD's with AVX-512. Needs fused_lora."""

    def __post_init__(self) -> None:
        require(
            not (self.onednn is True and self.compile is True),
            "model.speed.onednn: torch cannot compile oneDNN's matmuls. Set it or model.speed.compile to auto.",
            "model.speed.onednn",
        )
        for name, needs in SPEED_NEEDS.items():
            for need in needs:
                require(
                    not (getattr(self, name) is True and getattr(self, need) is False),
                    f"model.speed.{name}: true needs model.speed.{need}. Set one of them to auto.",
                    f"model.speed.{name}",
                )


@dataclass(frozen=True)
class ModelConfig:
    """The model and how it is tuned."""

    name_or_path: str
    """The base model's Hub id or folder."""
    revision: str = "main"
    """Its branch, tag or commit."""
    code_revision: str | None = None
    """The revision of its remote code, if that differs."""
    config_name_or_path: str | None = None
    """Take the architecture's config from this Hub id, folder or file."""
    load_as: Literal["auto", "published", "causal_lm"] = "auto"
    """For a model with a vision tower. published: whole. causal_lm: as AutoModelForCausalLM loads it."""
    from_scratch: bool = False
    """Start from random weights. Needs lora and quantization null."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository."""
    cache_dir: str | None = None
    """Where downloads go. null: the Hugging Face cache."""
    dtype: Dtype = "auto"
    """The dtype of frozen weights and of computation. auto: trainer.precision's, else what is fast here."""
    attention: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """The attention implementation."""
    gradient_checkpointing: Switch = "auto"
    """Recompute activations in the backward pass. auto: in only as many layers as memory needs."""
    quantization: QuantizationConfig | None = field(default_factory=QuantizationConfig)
    """null or none: off. A bare type, such as int8, works too."""
    lora: LoraConfig | None = field(default_factory=LoraConfig)
    """null: train all weights."""
    adapter: AdapterConfig | None = None
    """Start from an existing adapter. Its name or folder alone works too."""
    train_projector: bool = False
    """Train all weights of the layers between the vision tower and the language model."""
    tower_adapter: bool = False
    """Give the vision tower an adapter too. It then sees each image again in every epoch."""
    speed: SpeedConfig = field(default_factory=SpeedConfig)
    """Speed-ups."""

    def __post_init__(self) -> None:
        if isinstance(self.adapter, str | Path):
            object.__setattr__(self, "adapter", AdapterConfig(str(self.adapter)))
        check(
            "model.from_scratch",
            not (self.from_scratch and (self.lora or self.quantization or self.adapter)),
            "trains all weights. Set model.lora, model.quantization and model.adapter to null.",
        )
        require(
            self.lora or not self.quantization,
            "Quantized weights cannot be trained, and model.lora is null. Keep model.lora, "
            "or set model.quantization to null to train all weights.",
            "model.lora",
        )
        check(
            "model.lora",
            self.lora or not self.adapter or self.adapter.merge,
            "is null, so model.adapter cannot go on training. Set model.adapter.merge to true.",
        )
        check("model.tower_adapter", self.lora or not self.tower_adapter, "needs model.lora. Remove either.")
        check(
            "model.code_revision",
            self.code_revision is None or self.trust_remote_code,
            "selects remote code. Set model.trust_remote_code to true, or remove it.",
        )
