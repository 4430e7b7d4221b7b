"""Fine-tune quantized causal language models with LoRA, on Lightning.

The names in `__all__` are the Python API; every module below this one is private. They are imported on first use,
so that `ltune --help` does not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ltune import hub_kernels
from ltune.config import (
    AdapterConfig,
    CheckpointConfig,
    Config,
    DataConfig,
    ExportConfig,
    LoraConfig,
    ModelConfig,
    OptimizerConfig,
    QuantizationConfig,
    SpeedConfig,
    TokenizerConfig,
)
from ltune.errors import UserError
from ltune.version import __version__ as __version__

if TYPE_CHECKING:
    from ltune.datamodule import DataModule
    from ltune.evaluation.retrieval.embed import embed
    from ltune.model.output import Output
    from ltune.objectives.distill import Distill
    from ltune.objectives.grpo import GRPO
    from ltune.objectives.objective import Objective
    from ltune.objectives.preference import DPO, IPO, KTO, ORPO, Pairwise, SimPO
    from ltune.run.config_file import read_config
    from ltune.run.run import Run
    from ltune.training.job import fit
    from ltune.training.module import Module

__all__ = [
    "DPO",
    "GRPO",
    "IPO",
    "KTO",
    "ORPO",
    "AdapterConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DataModule",
    "Distill",
    "ExportConfig",
    "LoraConfig",
    "ModelConfig",
    "Module",
    "Objective",
    "OptimizerConfig",
    "Output",
    "Pairwise",
    "QuantizationConfig",
    "Run",
    "SimPO",
    "SpeedConfig",
    "TokenizerConfig",
    "UserError",
    "embed",
    "fit",
    "read_config",
]

hub_kernels.switch_off()

_HOMES = {
    "read_config": "run.config_file",
    "DataModule": "datamodule",
    "fit": "training.job",
    "Module": "training.module",
    "embed": "evaluation.retrieval.embed",
    "Run": "run.run",
    "Objective": "objectives.objective",
    "GRPO": "objectives.grpo",
    "Distill": "objectives.distill",
    "Output": "model.output",
    **dict.fromkeys(("Pairwise", "DPO", "IPO", "ORPO", "SimPO", "KTO"), "objectives.preference"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ltune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ltune.{_HOMES[name]}"), name)
