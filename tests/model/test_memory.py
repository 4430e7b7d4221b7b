"""The `auto` choices, and the estimate."""

import json

import pytest
import torch

from ltune.config import Config, DataConfig, ModelConfig
from ltune.model.memory import free_memory
from ltune.model.planning.footprint import Footprint, fit_memory
from tests.support.models import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "5000", "memory.current": "3000", "memory.stat": "inactive_file 1000"},
        {
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.usage_in_bytes": "3000",
            "memory/memory.stat": "inactive_file 1000",
        },
    ],
)
def test_a_containers_limit_counts(work, files):
    for name, text in files.items():
        work.write(name, text)
    assert free_memory(CPU, work.path) == 3000


def test_auto_checkpoints_only_when_the_longest_row_needs_it():
    config, needs = (
        Config(ModelConfig("m"), DataConfig("d")),
        Footprint(0, 0, 0, per_token=1000, per_token_checkpointed=100),
    )
    for free, tokens, checkpointing in ((10**7, 8192, False), (2 * 10**6, 1024, False), (10**6, 8192, True)):
        budget, chosen = fit_memory(config, needs, free, 1000, CPU)
        assert (budget.tokens, chosen) == (tokens, checkpointing)


def test_the_estimate_needs_only_a_config(work):
    shape = {
        "model_type": "llama",
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }
    work.write("big/config.json", json.dumps(shape))
    config = work.config({"model.name_or_path": "big", "tokenizer.name_or_path": str(tiny()), "trainer.max_epochs": 4})
    roomy, tight = (
        json.loads(work.ltune("inspect", "--config", config, "--json", "--gpu_memory", size)) for size in (24, 3)
    )
    # 6.48 billion weights at 4.5 bits, 262 million at 16, and 40 million adapter weights at 32.
    assert roomy["memory"]["weights"] == pytest.approx(3.643e9 + 0.524e9 + 0.160e9, rel=0.01)
    assert roomy["memory"]["optimizer"] == pytest.approx(3 * 0.160e9, rel=0.01)
    assert roomy["peak_memory_bytes"] == sum(roomy["memory"].values())
    assert not roomy["warnings"]
    assert "may not fit" in tight["warnings"][0]


@pytest.mark.parametrize("unpacked", [{"model.quantization.experts": False}, {"model.quantization": "int8"}])
def test_experts_that_stay_unquantized_are_announced(work, unpacked):
    mixture = {"model.name_or_path": str(tiny("mixtral"))}
    assert "147,456 weights of this model's experts" in work.inspect(mixture | unpacked)["warnings"][0]
    assert "experts" not in "".join(work.inspect(mixture)["warnings"])
