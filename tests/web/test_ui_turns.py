"""Which queued command may start, and on which GPUs. Statuses of this process stand for the commands."""

from dataclasses import replace

import pytest

from ltune.run.folder import RunFolder
from ltune.run.status import Process, Status, read_status, write_status
from ltune.sweep import gpus
from ltune.web.ui import commands, turns
from ltune.web.ui.workspace import Workspace


@pytest.fixture
def queue(tmp_path, monkeypatch):
    """On a machine with four GPUs, of which another user fills the second."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    monkeypatch.setattr(turns, "has_several_gpus", lambda: True)
    monkeypatch.setattr(gpus, "free_fractions", lambda: [1, 0.1, 0.9, 1])
    turns._free_gpus.cache_clear()

    class Queue:
        def add(self, *names, state="queued"):
            for name in names:
                write_status(RunFolder(tmp_path / name), Status("fit", state, Process.of()))

        def turn(self, name, wanted=turns.SHARE):
            status = read_status(folder := RunFolder(tmp_path / name))
            if (given := turns.claim(Workspace(tmp_path), status, wanted)) is not None:
                write_status(folder, replace(status, state="running", gpus=given))
            return given

    return Queue()


def test_queued_runs_share_the_free_gpus_in_their_order(queue):
    queue.add("d", "c", "b", "a")
    assert queue.turn("c") is None
    assert [queue.turn(name) for name in "dcba"] == [["4"], ["6"], ["7"], None]
    queue.add("d", "b", state="finished")
    assert queue.turn("a") == ["4", "7"]


def test_a_run_waits_for_as_many_as_it_names_and_none_overtakes_it(queue):
    queue.add("one", "three", "last")
    assert [queue.turn("one", 1), queue.turn("three", 3), queue.turn("last", 1)] == [["4"], None, None]
    queue.add("one", state="finished")
    assert queue.turn("three", 3) == ["4", "6", "7"]


def test_a_command_without_gpus_of_its_own_has_the_whole_machine(queue):
    queue.add("shell", state="running")
    queue.add("whole", "next")
    assert queue.turn("whole", None) is None
    queue.add("shell", state="finished")
    assert [queue.turn("whole", None), queue.turn("next")] == [[], None]


def test_the_command_sees_only_its_own_gpus(queue, tmp_path, monkeypatch):
    seen, folder = [], RunFolder(tmp_path / "run")
    monkeypatch.setattr(commands, "run_command", lambda _: seen.append(list(gpus.visible_gpus())))
    for name in ("signal.signal", "faulthandler.enable"):
        monkeypatch.setattr(name, lambda *_: None)
    queue.add("run")
    commands._run_in_turn(Workspace(tmp_path), folder, read_status(folder), 2)
    assert seen == [read_status(folder).gpus] == [["4", "6"]]


@pytest.mark.parametrize(
    ("command", "trainer", "wanted"),
    [
        ("fit", {}, turns.SHARE),
        ("fit", {"devices": 2, "strategy": "fsdp"}, 2),
        ("fit", {"strategy": "fsdp"}, None),
        ("fit", {"devices": [2]}, None),
        ("fit", {"devices": -1}, None),
        ("fit", {"accelerator": "cpu"}, None),
        ("evaluate", {"devices": 4}, 1),
        ("sweep", {}, None),
    ],
)
def test_a_config_that_needs_the_whole_machine_gets_it(command, trainer, wanted):
    assert turns.wanted_gpus(command, {f"trainer.{key}": value for key, value in trainer.items()}) == wanted
