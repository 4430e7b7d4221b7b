"""The `auto` choices, and the estimate."""

import json

import pytest

from ltune.config import Config, DataConfig, ModelConfig
from ltune.model import host_memory
from ltune.model.batches import Budget
from ltune.model.gradient_checkpointing import Checkpointing, choices
from ltune.model.hardware import HOST, SOME_GPU, hardware_of
from ltune.model.planning.footprint import Footprint, fit_memory
from ltune.model.planning.plan import Plan
from ltune.run import migrations
from tests.support.models import tiny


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
    assert host_memory.free(work.path) == 3000


NEEDS = Footprint(
    0, 0, 0, layers=10, layer=100, mlp=60, layer_input=10, logits=0, choices=choices("auto", 10, True, can_offload=True)
)


@pytest.mark.parametrize(
    ("room", "expected"),
    [
        (1101, Checkpointing()),  # for each token: ten layers, and one more at work
        (1099, Checkpointing(1)),
        (700, Checkpointing(5)),
        (391, Checkpointing(8)),
        (300, Checkpointing(10, tiled=True)),
        (200, Checkpointing(10, tiled=True, offloaded=True)),
        (1, Checkpointing(10, tiled=True, offloaded=True)),
    ],
)
def test_auto_recomputes_no_more_than_the_longest_row_needs(room, expected):
    config, longest = Config(ModelConfig("m"), DataConfig("d")), 100_000
    assert fit_memory(config, NEEDS, int(room * longest / 0.85), longest, SOME_GPU)[1] == expected


@pytest.mark.parametrize(("longest", "preferred"), [(100, 2048), (2500, 2500)])
def test_a_micro_batch_may_be_as_large_as_the_longest_row(longest, preferred):
    assert (
        fit_memory(Config(ModelConfig("m"), DataConfig("d")), NEEDS, 10**9, longest, hardware_of(HOST))[0].preferred
        == preferred
    )


def test_a_switch_that_is_set_leaves_no_choice_of_layers():
    assert choices(False, 3, True, can_offload=True) == [Checkpointing()]
    assert choices(True, 3, True, can_offload=False) == [Checkpointing(3), Checkpointing(3, tiled=True)]


def test_a_row_that_runs_out_of_memory_gets_each_leaner_plan_in_turn():
    plan, tried = Plan(frozenset(), Budget(8, 8, None), Checkpointing(4)), []
    while plan := plan.smaller(8, True, NEEDS.choices):
        tried.append(plan.checkpointing)
        assert Plan.from_dict(plan.to_dict(), 10) == plan
    assert tried == [Checkpointing(10), Checkpointing(10, True), Checkpointing(10, True, True)]


@pytest.mark.parametrize(("stored", "layers"), [(False, 0), (True, 10)])
def test_a_released_plan_recomputes_all_layers_or_none(work, stored, layers):
    plan = {"levers": [], "budget": [8, 8, None, 0.0], "checkpointing": stored}
    saved = {"ltune": {"format_version": 1, "plan": plan, "circumstances": [*[None] * 5, {}]}}
    migrations.checkpoint(saved, work.path / "run.json")
    assert Plan.from_dict(saved["ltune"]["plan"], 10).checkpointing == Checkpointing(layers)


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
    assert tight["longest_row_that_fits"] == 0
    unchecked = ("inspect", "--config", config, "--json", "--gpu_memory", 24, "--model.gradient_checkpointing", False)
    assert 2048 < json.loads(work.ltune(*unchecked))["longest_row_that_fits"] < roomy["longest_row_that_fits"] / 8


@pytest.mark.parametrize("unpacked", [{"model.quantization.experts": False}, {"model.quantization": "int8"}])
def test_experts_that_stay_unquantized_are_announced(work, unpacked):
    mixture = {"model.name_or_path": str(tiny("mixtral"))}
    assert "147,456 weights of this model's experts" in work.inspect(mixture | unpacked)["warnings"][0]
    assert "experts" not in "".join(work.inspect(mixture)["warnings"])
