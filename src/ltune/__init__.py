"""Fine-tune quantized causal language models with LoRA, on Lightning.

The names in `__all__` are the Python API; every module below this one is private. They are imported on first use,
so that `ltune --help` does not wait for torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from ltune.config.files import read_config
    from ltune.data.datamodule import DataModule
    from ltune.inference.embed import embed
    from ltune.model.module import Module
    from ltune.model.objectives.objective import Objective
    from ltune.model.objectives.output import Output
    from ltune.model.objectives.preference import DPO, IPO, KTO, ORPO, Pairwise, SimPO
    from ltune.run.loader import Run
    from ltune.training.job import fit

__version__ = "0.1.0"
__all__ = [
    "DPO",
    "IPO",
    "KTO",
    "ORPO",
    "AdapterConfig",
    "CheckpointConfig",
    "Config",
    "DataConfig",
    "DataModule",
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

# On some CPUs, importing bitsandbytes warns of an inference kernel that ltune never uses.
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "gemm_4bit_forward" not in str(record.msg))
logging.getLogger("kernels._internals.hf_hub").addFilter(lambda record: "-bitsandbytes" not in str(record.msg))

_HOMES = {
    "read_config": "config.files",
    "DataModule": "data.datamodule",
    "fit": "training.job",
    "Module": "model.module",
    "embed": "inference.embed",
    "Run": "run.loader",
    "Objective": "model.objectives.objective",
    "Output": "model.objectives.output",
    **dict.fromkeys(("Pairwise", "DPO", "IPO", "ORPO", "SimPO", "KTO"), "model.objectives.preference"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ltune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"ltune.{_HOMES[name]}"), name)
