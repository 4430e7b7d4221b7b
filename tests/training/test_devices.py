"""Two real ranks on gloo against one process."""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ltune.model.loading.sharding import loading_turns
from tests.model.test_llama2vec import ROWS
from tests.support.callbacks import named
from tests.support.families import shrunk
from tests.support.models import tiny
from tests.support.retrieval import contrastive, queries
from tests.support.rollouts import answers, distilling, grpo
from tests.support.runs import (
    FULL,
    SGD,
    Workspace,
    assert_same_run,
    column,
    free_port,
    labelled,
    pairs,
    relative_error,
    slow,
    sums,
    weights,
)

pytestmark = pytest.mark.xdist_group("ranks")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
STRATEGIES = ("ddp", "fsdp")
# Nine rows in batches of four leave one rank without examples in the last step.
COMMON = {"data.val": "val.jsonl", "data.micro_batch_tokens": 40, "checkpoint.every": 1, "checkpoint.keep": 9}
ADAM = {"trainer.max_epochs": 2}
CASES = {
    "lora": SGD | {"trainer.gradient_clip_val": 0},
    "lora-clipped": SGD | {"trainer.gradient_clip_val": 0.05, "model.gradient_checkpointing": True},
    "full": SGD | FULL | {"trainer.gradient_clip_val": 0},
    "full-clipped": SGD | FULL | {"trainer.gradient_clip_val": 0.05, "model.name_or_path": str(tiny("gpt2"))},
    "stream": SGD
    | {"data.streaming": True, "data.shuffle_buffer": 4, "trainer.max_steps": 99, "trainer.max_epochs": 1},
    "llama2vec": SGD
    | {
        "objective": "llama2vec",
        "data.train": "passages.jsonl",
        "data.val": "passages.jsonl",
        "model.name_or_path": str(tiny("gemma")),
    },
    "contrastive": contrastive(temperature=0.2) | {"data.val": "queries.jsonl"},
    # It has a tower, and its experts are packed.
    "llama4": SGD | {"model.name_or_path": str(shrunk("llama4"))},
    "hybrid": SGD | {"model.name_or_path": str(tiny("qwen3_5_text")), "model.gradient_checkpointing": True},
    "sinks": SGD | FULL | {"model.name_or_path": str(tiny("gpt_oss"))},
    # Its attention declines in mid-pass.
    "declining": SGD | {"model.name_or_path": str(shrunk("inkling_text")), "model.lora.target_modules": ["q_proj"]},
    "kto": SGD | {"objective": "kto", "data.train": "labelled.jsonl", "data.val": "labelled.jsonl", "optimizer.lr": 1},
    "dpo": SGD | FULL | {"objective": "dpo", "data.train": "pairs.jsonl", "data.val": "pairs.jsonl"},
    "distill": distilling(nll_weight=0.5, beta=0.3),
    "on-policy": distilling(on_policy=0.5, max_new_tokens=8),
    "grpo": grpo(beta=0.1, updates=2, resample=1),
    "grpo-sparse": grpo(rewards=["stopped"], samples=2, max_new_tokens=2, loss="rloo"),
    "plugins": {
        "objective": {"name": "examples.losses.Focal", "gamma": 200},
        "datamodule": "examples.rows.ShortFirst",
        "optimizer.name": "torch.optim.RMSprop",
        "optimizer.kwargs": {"eps": 0.1},
    },
    "adam": ADAM,
    "bfloat16": SGD | FULL | {"model.dtype": "bfloat16"},
}
SAMPLING = ("on-policy", "grpo", "grpo-sparse")
"""FSDP refuses these."""


@pytest.fixture(scope="module")
def ranks(request, tmp_path_factory):
    """The cases of the selected tests on one process, and on two torchrun nodes under each strategy."""
    items = [item for item in request.session.items if "ranks" in item.fixturenames]
    selected = [item.callspec.params.get("case") for item in items]
    cases = {name: options for name, options in CASES.items() if name in ("adam", *selected)}
    work = Workspace(tmp_path_factory.mktemp("ranks"))
    for name, rows in {
        "train": sums(9),
        "val": sums(5),
        "passages": ROWS,
        "queries": queries(9),
        "pairs": pairs(9),
        "labelled": labelled(9),
    }.items():
        work.write(f"{name}.jsonl", rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(work.path)
        commands = []
        for name, options in cases.items():
            work.fit(COMMON | options | named("Spy", path=f"{name}.spy"), name=name)
        for strategy in STRATEGIES:
            two = COMMON | {"trainer.strategy": strategy, "trainer.num_nodes": 2, "trainer.devices": 1}
            two["data.cache_dir"] = f"cache-{strategy}"  # so that the ranks compute the reference
            commands += [
                work.arguments(two | options | named("Spy", path=f"{name}-{strategy}.spy"), name=f"{name}-{strategy}")
                for name, options in cases.items()
                if strategy == "ddp" or name not in SAMPLING
            ]
            commands.append(
                work.arguments(
                    two | ADAM, "--ckpt_path", "adam/checkpoints/step-000002.ckpt", name=f"widened-{strategy}"
                )
            )
            dropout = two | ADAM | {"model.lora": {"dropout": 0.2}}
            commands.append(work.arguments(dropout, name=f"unbroken-{strategy}"))
            commands.append(work.arguments(dropout | named("Signal", step=2, rank=1), name=f"stopped-{strategy}"))
            commands.append([*commands[-1], "--ckpt_path", "last"])
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    script = ["-m", "tests.support.ranks", work.write("commands.json", json.dumps(commands))]
    with (work.path / "log").open("w") as log:
        nodes = [
            subprocess.Popen(
                [*launch, f"--node_rank={n}", *script], cwd=work.path, env=ENVIRONMENT, stdout=log, stderr=log
            )
            for n in (0, 1)
        ]
    try:
        assert [node.wait(timeout=400) for node in nodes] == [0, 0], (work.path / "log").read_text()[-5000:]
    finally:
        for node in nodes:
            node.terminate()
    return work


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "case",
    [
        *("lora-clipped", "full", "llama4", "hybrid", "declining", "kto", "plugins", "contrastive"),
        *slow("dpo", "lora", "full-clipped", "stream", "llama2vec", "distill", "sinks"),
    ],
)
def test_two_ranks_give_one_process_update(ranks, case, strategy):
    one, two = ranks.path / case, ranks.path / f"{case}-{strategy}"
    for name in ("tokens", "train/loss", "grad_norm", "val/loss", "val/ndcg_at_10"):
        ours, theirs = ([value or 0 for value in column(run, name)] for run in (two, one))
        cancels = case == "grpo-sparse" and name == "train/loss"  # its advantages add up to 0
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6 if cancels else 1e-12), name
    assert ("clipped" not in case) or min(column(one, "grad_norm")) > 0.05
    first, second = (weights(run, "step-000001.ckpt") for run in (one, two))
    assert relative_error(second, first) < 1e-6
    moved = ({name: tensor - first[name] for name, tensor in weights(run).items()} for run in (two, one))
    assert relative_error(*moved) < 1e-4
    exported = (load_file(next(run.glob("*/*model.safetensors"))) for run in (two, one))
    assert relative_error(*exported) < 1e-5
    speed_ups = json.loads((ranks.path / f"{case}-{strategy}.spy.1").read_text())["speed_ups"]
    assert ("flatten" in speed_ups) == (case != "declining")


@pytest.mark.parametrize("case", [SAMPLING[1], *slow(*SAMPLING[::2])])
def test_two_ranks_sample_the_same_answers_and_give_one_process_update(ranks, case):
    test_two_ranks_give_one_process_update(ranks, case, "ddp")
    if "grpo" in case:
        assert answers(ranks.path / f"{case}-ddp") == answers(ranks.path / case)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("case", slow("bfloat16"))
def test_in_half_precision_ranks_agree_up_to_rounding(ranks, case, strategy):
    one, two = ranks.path / case, ranks.path / f"{case}-{strategy}"
    assert column(two, "grad_norm") == pytest.approx(column(one, "grad_norm"), rel=0.03)
    assert {tensor.dtype for tensor in weights(two).values()} == {torch.float32}


def test_ranks_whose_copies_would_not_fit_together_load_in_turns():
    llama_70b = 70.6e9 * 4.5 / 8 + 2 * 2.1e9
    turns = loading_turns(int(llama_70b), ranks_on_node=8, free_host_bytes=250 * 2**30)
    assert math.ceil(8 / turns) * llama_70b < 0.7 * 250 * 2**30
    assert turns == 2
    assert loading_turns(2**30, 8, 250 * 2**30) == 1
    assert loading_turns(2**40, 8, 250 * 2**30) == 8


@pytest.mark.parametrize("case", ["lora-clipped", "full"])
def test_fsdp_shards_are_half_size(ranks, case):
    whole, *halves = (
        json.loads((ranks.path / name).read_text())["elements"]
        for name in (f"{case}.spy.0", f"{case}-fsdp.spy.0", f"{case}-fsdp.spy.1")
    )
    assert halves == pytest.approx([whole / 2] * 2, rel=0.01)
    assert sum(halves) == whole


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(ranks, strategy):
    assert_same_run(ranks.path / f"stopped-{strategy}", ranks.path / f"unbroken-{strategy}")
    assert (ranks.path / "log").read_text().count("Stopped after step 2") == len(STRATEGIES)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_run_moves_between_one_rank_and_two(ranks, monkeypatch, strategy):
    monkeypatch.chdir(ranks.path)
    narrowed = ranks.fit(
        COMMON | ADAM, "--ckpt_path", f"adam-{strategy}/checkpoints/step-000002.ckpt", name=f"narrowed-{strategy}"
    )
    for moved in (narrowed, ranks.path / f"widened-{strategy}"):
        assert column(moved, "tokens") == column(ranks.path / "adam", "tokens")[2:]
        assert column(moved, "train/loss") == pytest.approx(column(ranks.path / "adam", "train/loss")[2:], rel=1e-4)


def started(work, options=None):
    """A run on two ranks that Lightning launched, once it is training."""
    options = {"trainer.devices": 2, "trainer.strategy": "ddp", "trainer.max_steps": 10**6} | (options or {})
    leader = work.start(*work.arguments(options), env=ENVIRONMENT)
    while len(column(work.path / "run", "step")) < 2:
        assert leader.poll() is None, leader.communicate()
        time.sleep(0.1)
    return leader, psutil.Process(leader.pid).children()[0]


def test_sharded_ranks_load_in_turns_and_sigterm_saves_and_exits_143(work):
    leader, _ = started(work, {"trainer.strategy": "fsdp"} | named("LittleHostMemory", path="loads"))
    assert (work.path / "loads").read_text().splitlines() == ["load 0", "shard 0", "load 1", "shard 1"]
    leader.terminate()
    _, errors = leader.communicate(timeout=60)
    assert leader.returncode == 143
    assert "Traceback" not in errors
    assert (work.path / f"run/checkpoints/step-{len(column(work.path / 'run', 'step')):06d}.ckpt").exists()


@pytest.mark.parametrize("victim", [0, *slow(1)])
def test_when_one_rank_dies_the_other_exits(work, victim):
    processes = started(work)
    processes[victim].kill()
    processes[0].communicate(timeout=60)  # both ranks hold the pipes, so this waits for both
    assert processes[0].returncode != 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model.dtype": "float16"}, "cannot run float16"),
        ({"model.quantization": "int8"}, "cannot run int8"),
        ({"optimizer.name": "adamw_8bit"}, "cannot run the optimizer adamw_8bit"),
        ({"trainer.strategy": "deepspeed_stage_2"}, "Use fsdp"),
        ({"trainer.strategy": "ddp_spawn"}, "Use auto, ddp or fsdp"),
    ],
)
def test_what_cannot_work_is_refused(work, options, message):
    assert message in work.fit_error({"trainer.strategy": "fsdp", "trainer.devices": 2} | options)
