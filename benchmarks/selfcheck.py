"""How often the start-up check errs, in each direction, over many probes.

python benchmarks/selfcheck.py [--seeds N] [--model NAME]
"""

import argparse
import tempfile
from contextvars import ContextVar
from pathlib import Path

import torch
from workloads import DEVICE, MODEL

from ltune.config import Config, DataConfig, ModelConfig
from ltune.data.tokens.encode import Encoder
from ltune.doctor.random_inputs import write_model
from ltune.doctor.shapes import SMALL
from ltune.model.hybrids import functions
from ltune.model.network import Network
from ltune.model.planning.probes import probing
from ltune.model.planning.selfcheck import SpeedUpChecker

SPEED_UPS = frozenset({"flatten", "share_prefixes", "fused_loss", "fused_lora"})
_HEADS = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
LEAKING = {
    "LFM2": SMALL
    | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "Qwen3.5": SMALL | {"model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"]} | _HEADS,
}


def passes(model: str, dtype: torch.dtype, seeds: int) -> int:
    config = Config(ModelConfig(model), DataConfig("unused"))
    network = Network.load(config, Encoder(config).vocabulary(True), DEVICE, dtype)
    with probing(network):  # in half precision, a checker may use the two seeds after its own
        return sum(not SpeedUpChecker(network, config.model, seed=3 * n).failure(SPEED_UPS) for n in range(seeds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--model", default=MODEL, help="One whose fast path is right.")
    options = parser.parse_args()
    functions.current_row = ContextVar("no row", default=None)  # hybrids then know no borders, and leak a little
    with tempfile.TemporaryDirectory() as scratch:
        for name, shape in (LEAKING | {"Llama": SMALL}).items():
            write_model(Path(scratch, name), shape)
            count = passes(str(Path(scratch, name)), torch.bfloat16, options.seeds)
            print(f"{name}, which {'leaks' if name in LEAKING else 'is right'}: {count} of {options.seeds} pass")
    print(f"{options.model}: {passes(options.model, torch.bfloat16, options.seeds)} of {options.seeds} pass")


if __name__ == "__main__":
    main()
