"""The options as typed dataclasses that check themselves. Their docstrings are the `--help` text."""

from ltune.config.data import DataConfig, Source, TokenizerConfig
from ltune.config.model import AdapterConfig, LoraConfig, ModelConfig, QuantizationConfig, SpeedConfig
from ltune.config.root import CheckpointConfig, Config, ExportConfig, OptimizerConfig

__all__ = [
    "AdapterConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "ExportConfig",
    "LoraConfig",
    "ModelConfig",
    "OptimizerConfig",
    "QuantizationConfig",
    "Source",
    "SpeedConfig",
    "TokenizerConfig",
]
