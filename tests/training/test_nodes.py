"""Two nodes on loopback, each with a working directory of its own, as if they shared no disk."""

import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from ltune.run.folder import RunFolder
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.processes import Process, ltune
from tests.support.runs import SGD, Workspace, assert_same_updates, column, free_port, slow, sums

pytestmark = pytest.mark.xdist_group("ranks")
OWN_FILES = SGD | {"model.name_or_path": "base", "data.train": "train.jsonl", "output_dir": "run"}
TWO = OWN_FILES | {"trainer.num_nodes": 2, "trainer.devices": 1, "trainer.strategy": "ddp"}


@pytest.fixture
def nodes(work):
    homes = [Workspace(work.path / f"node{number}") for number in (0, 1)]
    for home in homes:
        shutil.copytree(tiny(), home.path / "base")
    return homes


def variables(launcher, rank):
    if launcher == "torchrun":
        return {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": 2, "RANK": rank, "GROUP_RANK": rank, "LOCAL_RANK": 0}
    values = {"JOB_ID": 77, "STEP_ID": 0, "NTASKS": 2, "NNODES": 2, "PROCID": rank, "NODEID": rank, "LOCALID": 0}
    return {f"SLURM_{name}": value for name, value in values.items()}


def fit(nodes, options=None, *flags, other=None, launcher="torchrun"):
    """Each node's exit code and output. `other` are options of the second node alone."""
    address, processes = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}, []
    for rank, node in enumerate(nodes):
        config = node.config(TWO | (options or {}) | (other if rank and other else {}))
        command = ["fit", "--config", config, *flags]
        processes.append(Process(node.path, node.path / "log", ltune, *command, **address, **variables(launcher, rank)))
    return [(process.wait(), process.output) for process in processes]


def assert_all_say(ends, words):
    for code, output in ends:
        assert (code, "Traceback" in output) == (2, False), output
        assert words in output.partition("Error: ")[2]


def nudge(path):
    """One value of the last tensor."""
    tensors = load_file(path)
    tensors[max(tensors)].view(-1)[-1] += 1
    save_file(tensors, path, {"format": "pt"})


def test_another_copy_of_the_base_is_refused_before_anything_is_written(nodes):
    nudge(nodes[1].path / "base/model.safetensors")
    assert_all_say(fit(nodes), "Rank 1, on node 1, differs from rank 0 in the base model")
    assert not (nodes[0].path / "run").exists()


def test_another_parent_adapter_is_refused(work, nodes):
    adapter = work.fit() / "adapter"
    for node in nodes:
        shutil.copytree(adapter, node.path / "parent")
    nudge(nodes[1].path / "parent/adapter_model.safetensors")
    assert_all_say(fit(nodes, {"model.adapter": "parent"}), "differs from rank 0 in model.adapter")


@pytest.mark.parametrize("what", ["optimizer.lr", *slow("the training data", "the validation data", "your own code")])
def test_whatever_else_decides_the_update_must_agree(nodes, what):
    for rank, node in enumerate(nodes):
        node.write("train.jsonl", sums(10 + (rank and what == "the training data")))
        node.write("val.jsonl", sums(3 + (rank and what == "the validation data")))
        beta = 0.1 + (rank and what == "your own code")
        node.write("mine.py", f"import ltune\nclass Mine(ltune.Module):\n    beta = {beta}\n")
    other = {"optimizer.lr": 0.2} if what == "optimizer.lr" else None
    assert_all_say(fit(nodes, {"data.val": "val.jsonl", "module": "mine.Mine"}, other=other), f"rank 0 in {what}")


@pytest.mark.slow
def test_a_folder_that_only_the_first_node_has_trains_and_then_resumes_once_it_is_copied(work, nodes):
    """The second node has the base under another name, and a clock by which it is always time to save."""
    (nodes[1].path / "base").rename(nodes[1].path / "copy")
    other = {"model.name_or_path": "copy"}
    ends = fit(nodes, named("FastClock", minutes=0, crash=3), other=other | named("FastClock"), launcher="slurm")
    assert_all_say(ends, "crashed in step 3")
    run = nodes[0].path / "run"
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["clock-000002.ckpt", "last.ckpt"]
    assert_all_say(fit(nodes, None, "--ckpt_path", "last", other=other), "the checkpoint, which only one of them has")
    shutil.copytree(run, nodes[1].path / "run")
    assert [code for code, _ in fit(nodes, None, "--ckpt_path", "last", other=other)] == [0, 0]
    assert_same_updates(run, work.fit(SGD))


@pytest.mark.parametrize("launcher", ["torchrun", *slow("slurm")])
def test_a_fault_that_one_node_finds_before_they_meet_ends_both(work, nodes, launcher):
    shutil.copytree(work.fit(SGD), nodes[0].path / "run")
    ends = fit(nodes, None, "--ckpt_path", "run/checkpoints/last.ckpt", launcher=launcher)
    assert_all_say(ends, "There is no checkpoint file")
    assert "On rank 1" in ends[0][1]


@pytest.mark.parametrize("strategy", ["ddp", *slow("fsdp")])
def test_a_breakdown_ends_both(nodes, strategy):
    options = {"optimizer.name": "adamw", "optimizer.lr": 1e9, "trainer.max_steps": 50, "trainer.strategy": strategy}
    options |= {"model.speed.onednn": False}  # whose attention overflows at such a rate, which stops the run sooner
    assert_all_say(fit(nodes, options), "broken down by step 6")
    assert RunFolder(nodes[0].path / "run").read_record().breakdown
    assert len(column(nodes[0].path / "run", "step")) == 6


@pytest.mark.slow
def test_under_torchrun_a_config_that_only_the_first_node_has_ends_both(work, nodes):
    shutil.copytree(work.fit(SGD), nodes[0].path / "run")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=127.0.0.1"]
    command = ["-m", "ltune", "fit", "--config=run/config.yaml", "--ckpt_path=last", "--trainer.num_nodes=2"]
    launch.append(f"--master_port={free_port()}")
    options = {"stderr": subprocess.PIPE, "text": True}
    agents = [
        subprocess.Popen([*launch, f"--node_rank={rank}", *command], cwd=node.path, **options)
        for rank, node in enumerate(nodes)
    ]
    try:
        for agent in agents:
            errors = agent.communicate(timeout=400)[1]
            assert "run/config.yaml" in errors.partition("Error: ")[2].partition("\n")[0]
            assert "closed by peer" not in errors
    finally:
        for agent in agents:
            agent.terminate()
