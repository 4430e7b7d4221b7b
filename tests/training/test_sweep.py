"""`ltune sweep`: its trials are the runs that `fit` would make, whatever happens on the way."""

import importlib
import json
import os
import signal
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from ltune.cli import trials
from ltune.errors import Stopped
from ltune.run.folder import RunFolder
from ltune.run.status import read_status
from ltune.sweep import gpus, runners
from ltune.sweep.grid import combinations, read_axes
from ltune.sweep.halving import Halving, plan_rounds
from ltune.sweep.runners import run_apart
from ltune.sweep.trial import Fault, Segment, Trial
from ltune.training.callbacks import pause
from ltune.training.monitor import Monitor
from tests.support.callbacks import named
from tests.support.models import TEMPLATE
from tests.support.runs import PLAIN, column, pairs, saved_config, slow, weights

# Three updates an epoch, so the pause after half of them falls between two validations.
BASE = PLAIN | {
    "output_dir": "sweep",
    "model.quantization": None,
    "model.lora": {"dropout": 0.2},
    "data.val": "train.jsonl",
    "data.max_val_examples": 3,
    "trainer.max_steps": 4,
    "trainer.num_sanity_val_steps": 0,
}
RATES = "optimizer.lr=1e-4,1e-2,auto"


def command(work, options=None, *over):
    flags = [part for axis in over or [RATES] for part in ("--over", axis)]
    return ["sweep", "--config", work.config(BASE | (options or {})), *flags]


def sweep(work, options=None, *over):
    return json.loads(work.ltune(*command(work, options, *over), "--json"))


def statuses(result):
    return [trial["status"] for trial in result["trials"]]


def assert_as_unpaused(work, folder, options=None):
    folder = Path(folder)
    settings = {"optimizer.lr": saved_config(folder)["optimizer.lr"], "output_dir": "unpaused"}
    unpaused = work.fit(BASE | (options or {}) | settings, name="unpaused")
    exported = (load_file(run / "adapter/adapter_model.safetensors") for run in (folder, unpaused))
    torch.testing.assert_close(*exported, rtol=0, atol=0)
    torch.testing.assert_close(weights(folder), weights(unpaused), rtol=0, atol=0)
    for name in ("step", "epoch", "train/loss", "lr", "grad_norm"):
        assert column(folder, name) == column(unpaused, name), name
    return unpaused


def test_the_winner_is_the_run_that_fit_makes_and_the_loser_can_become_one(work):
    options = {"export.merge": True}
    result = sweep(work, options)
    dropped, best, second = result["trials"]
    assert statuses(result) == ["dropped", "finished", "finished"]
    assert (result["best"], best["settings"]) == (str(work.path / "sweep/2-lr=1e-2"), {"optimizer.lr": 0.01})
    assert [mark["step"] for mark in best["rounds"]] == [2, 4]
    assert read_status(RunFolder("sweep")).state == "finished"
    assert [Path(trial["folder"], "merged").exists() for trial in result["trials"]] == [False, True, False]
    unpaused = assert_as_unpaused(work, result["best"])
    assert best["score"] == column(unpaused, "val/loss")[-1] < second["score"]
    assert saved_config(Path(result["best"])) == saved_config(unpaused) | options | {"output_dir": result["best"]}

    scores = dict(map(str.split, work.ltune("validate", dropped["folder"]).splitlines()))
    assert dropped["score"] == pytest.approx(float(scores["val/loss"]), abs=1e-5)
    text = work.ltune(*command(work, options))
    assert "Training" not in work.stderr
    assert f"Folder   {result['best']}" in text
    assert "1e-2 is the highest optimizer.lr" in text
    assert "auto (0.00733)" in text
    work.ltune("fit", "--config", f"{dropped['folder']}/config.yaml", "--ckpt_path", "last")
    assert column(Path(dropped["folder"]), "step") == [1, 2, 3, 4]

    assert "differs in --over" in work.refused(*command(work, options, RATES + ",1"))
    assert "differs in trainer.max_steps" in work.refused(*command(work, options), "--trainer.max_steps", 5)
    work.write("train.jsonl", (work.path / "train.jsonl").read_text().replace("Hello", "there"))
    assert "differs in the contents of its data" in work.refused(*command(work, options))


@pytest.mark.slow
def test_early_stopping_and_the_best_step_never_see_the_validation_of_a_pause(work):
    """No validation can improve by that much, so the second one ends the run."""
    stopper = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "min_delta": 99, "patience": 1}}
    options = {"trainer.max_steps": 8, "trainer.callbacks": [stopper], "export.weights": "best"}
    result = sweep(work, options)
    assert [bool(loss) for loss in column(Path(result["best"]), "val/loss")] == [0, 0, 1, 1, 0, 1]
    assert_as_unpaused(work, result["best"], options)


@pytest.mark.parametrize(
    "options",
    slow(
        {"trainer.max_steps": 6},
        {"checkpoint.every": "never", "trainer.check_val_every_n_epoch": 5},
        {"data.streaming": True, "data.shuffle_buffer": 4, "trainer.max_steps": 7},
        {"objective": "dpo", "data.train": "pairs.jsonl", "data.val": "pairs.jsonl"},
        {"data.val_score": "rouge_l", "model.quantization": "nf4", **dict.fromkeys(PLAIN, "auto")},
    ),
)
def test_other_kinds_of_run_pause_exactly_too(work, options):
    work.write("pairs.jsonl", pairs(10))
    result = sweep(work, options)
    assert sorted(statuses(result)) == ["dropped", "finished", "finished"]
    best = Path(result["best"])
    if options.get("checkpoint.every") == "never":
        work.ltune("fit", "--config", best / "config.yaml", "--checkpoint.every", "epoch", "--ckpt_path", "last")
    assert_as_unpaused(work, best, options | {"checkpoint.every": "epoch"})


def test_a_trial_that_diverges_stays_out_and_one_that_fails_gets_another_try(work):
    work.plug("""
        import os
        class Fragile(ltune.Module):
            def on_train_start(self):
                assert self.config.optimizer.lr != 1 or os.path.exists("mended"), "out of luck"
    """)
    options = {
        "optimizer.name": "sgd",
        "trainer.gradient_clip_val": 0,
        "module": "mine.Fragile",
        "trainer.max_steps": 2,
    }
    arguments = [*command(work, options, "optimizer.lr=1e30,1"), "--json"]
    assert "No trial reached its end" in work.refused(*arguments)
    result = json.loads(work.stdout)
    assert (statuses(result), result["best"]) == (["diverged", "failed"], None)
    assert "out of luck (mine.py:" in result["trials"][1]["error"]
    work.write("mended", "")
    result = json.loads(work.ltune(*arguments))
    assert (statuses(result), Path(result["best"]).name) == (["diverged", "finished"], "2-lr=1")
    assert "1-lr=1e30:" not in work.stderr


def test_it_goes_on_without_a_trial_that_breaks_down(work):
    result = sweep(work, {"trainer.max_steps": 7}, "optimizer.lr=1e9,1e-2")
    assert (statuses(result), Path(result["best"]).name) == (["diverged", "finished"], "2-lr=1e-2")
    assert "broken down" in result["trials"][0]["error"]


@pytest.mark.slow
def test_it_goes_on_after_a_signal_and_after_dying_between_a_pause_and_its_score(work, monkeypatch):
    options = named("Signal", step=3)
    with monkeypatch.context() as patch:
        patch.setattr(pause, "validate_now", sys.exit)
        with pytest.raises(SystemExit):
            sweep(work, options)
    for _ in range(2):  # each of the two that get so far
        with pytest.raises(Stopped):
            sweep(work, options)
        assert "The same command goes on" in work.stderr
    result = sweep(work, options)
    assert statuses(result) == ["dropped", "finished", "finished"]
    assert [bool(loss) for loss in column(Path(result["trials"][0]["folder"]), "val/loss")] == [0, 1]
    assert_as_unpaused(work, result["best"])


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.02)


HANGS = """
    import os, time, lightning
    class Hang(lightning.Callback):
        def on_before_optimizer_step(self, trainer, *_):
            while trainer.global_step == 3 and os.path.exists("hang"):
                open("hanging", "w").close()
                time.sleep(0.1)
"""


@pytest.mark.parametrize("ranks", slow(1, 2))
def test_it_resumes_after_kill_9_which_no_trial_outlives(work, ranks):
    work.plug(HANGS)
    work.write("hang", "")
    options = {"trainer.callbacks": [{"class_path": "mine.Hang"}]}
    if ranks > 1:
        options |= {"trainer.devices": 2, "model.lora": {}, "optimizer.name": "sgd"}
    process = work.start(*command(work, options))
    try:
        wait_for((work.path / "hanging").exists, process)
        children = psutil.Process(process.pid).children(recursive=True)
        assert "Another run is writing" in work.refused(*command(work, options))
    finally:
        process.kill()
        process.communicate()
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        time.sleep(0.05)
    (work.path / "hang").unlink()
    result = sweep(work, options)
    assert statuses(result).count("finished") == 2
    if ranks == 1:
        assert_as_unpaused(work, result["best"])
        return
    best = Path(result["best"])
    settings = {"trainer.devices": 1, "trainer.val_check_interval": 1, "output_dir": "one"}
    one = work.fit(BASE | options | settings | {"optimizer.lr": saved_config(best)["optimizer.lr"]}, name="one")
    assert column(best, "val/loss")[1:] == pytest.approx(column(one, "val/loss")[1:], rel=1e-4)
    assert column(best, "train/loss") == pytest.approx(column(one, "train/loss"), rel=1e-4)


def test_all_trials_keep_the_date_of_the_first_day(work):
    options = {"tokenizer.chat_template": "{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE, "trainer.max_steps": 1}
    arguments = command(work, options, "optimizer.lr=1e-3")
    work.write("sweep/sweep.json", json.dumps({"format_version": 1, "identity": {}, "date": "2020-02-02", "marks": {}}))
    work.ltune(*arguments)
    assert saved_config(work.path / "sweep/1-lr=1e-3")["tokenizer.template_date"] == "2020-02-02"


@pytest.mark.parametrize(
    ("over", "options", "message"),
    [
        ("optimizer.lrr=1,2", {}, "--over: unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ("optimizer.lr", {}, "write it as KEY=A,B,C"),
        ("optimizer.lr=1,,2", {}, "write it as KEY=A,B,C"),
        ("optimizer.lr=1e-3,fast", {}, "The trial with optimizer.lr=fast: optimizer.lr must be a number"),
        ("optimizer.lr=1e-3,0.001", {}, "the same as the one with optimizer.lr=1e-3"),
        ("optimizer.lr=1e-3,0", {}, "nothing can be learnt"),
        ("model.lora.target_modules=[q_proj,v_proj],[nowhere]", {}, "nothing matches nowhere"),
        ("output_dir=a,b", {}, "must be the same for all trials"),
        ("seed_everything=" + ",".join(map(str, range(257))), {}, "257 trials"),
        ("seed_everything=1,2", {"data.val": None, "data.val_size": 3}, "set data.seed"),
        ("data.train_on=responses,all", {}, "of other rows or tokens"),
        ("objective.beta=0.1,0.2", {"objective": "dpo", "data.train": "p.jsonl", "data.val": "p.jsonl"}, "objective"),
        (RATES, {"data.val": None}, "chooses by validation scores"),
        (RATES, {"checkpoint.monitor": "train/loss"}, "a validation score"),
    ],
)
def test_a_bad_sweep_is_refused_before_anything_trains(work, over, options, message):
    work.write("p.jsonl", pairs(4))
    assert message in work.refused(*command(work, options, over))
    assert not (work.path / "sweep").exists()


def test_values_stay_whole_and_folder_names_plain():
    axes = read_axes(["optimizer.betas=[0.9, 0.95],[0.8,0.9]", "data.system_prompt='Yes, or no',../a $b"])
    assert list(axes.values()) == [["[0.9, 0.95]", "[0.8,0.9]"], ["Yes, or no", "../a $b"]]
    assert list(combinations(axes))[-1] == "4-betas=_0.8,0.9_,system_prompt=a_b"


def test_rounds_halve_down_to_two():
    assert plan_rounds(9, 2) == [(9, 1 / 8), (5, 1 / 4), (3, 1 / 2), (2, 1)]
    assert plan_rounds(9, 3) == [(9, 1 / 9), (3, 1 / 3), (2, 1)]
    assert [plan_rounds(9, 1), plan_rounds(2, 2), plan_rounds(1, 2)] == [[(9, 1)], [(2, 1)], [(1, 1)]]


def stand_ins(folder, count):
    return [Trial(RunFolder(folder / str(n)), {}, [str(n)], 8, 0.1, exports_best=False) for n in range(count)]


def test_a_dropped_trial_takes_the_place_of_one_that_diverges_later(tmp_path):
    """The lower its number, the better a trial starts. Trial 2 ends best."""
    trained = []

    def runner(segments):
        for segment in segments:
            number = int(segment.trial.name)
            trained.append((number, segment.until))
            segment.trial.folder.path.mkdir(exist_ok=True)
            segment.trial.folder.metrics.write_text(f"step,val/loss\n4,{number}\n8,{abs(number - 2)}\n")
            yield segment, Fault("nan", diverged=True) if trained[-1] == (0, 8) else None

    halving = Halving(stand_ins(tmp_path, 4), 2, Monitor())
    for _ in range(2):  # the second time, there is nothing to train
        halving.run(runner, lambda: None)
    assert trained == [(0, 4), (1, 4), (2, 4), (3, 4), (0, 8), (1, 8), (2, 8)]
    assert list(map(halving.status, halving.trials)) == ["diverged", "finished", "finished", "dropped"]
    assert halving.best.name == "2"


def test_busy_gpus_are_left_alone(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 6,GPU-7f")
    for fractions, expected in ([0.98, 0.3, 0.9], ["4", "GPU-7f"]), ([0.1, 0.3, 0], ["6"]):
        monkeypatch.setattr(gpus, "free_fractions", lambda fractions=fractions: fractions)
        assert [place["CUDA_VISIBLE_DEVICES"] for place in gpus.free_gpus()] == expected


STAND_IN = """
    import os, time
    def run_command(arguments):
        os.mkdir(gpu := "gpu-" + os.environ["CUDA_VISIBLE_DEVICES"])
        open(f"began-{arguments[-1]}", "w").close()
        while not (os.path.exists("began-0") and os.path.exists("began-1")):
            time.sleep(0.01)
        os.rmdir(gpu)
        if arguments[-1] == "1":
            from ltune.training.module import Diverged
            raise Diverged("a ValueError: in it")
        if arguments[-1] == "2":
            os.kill(os.getpid(), 9)
"""


def test_each_gpu_has_one_trial_at_a_time(work, monkeypatch):
    """A script stands in for ltune. The first two trials end only once they have seen each other."""
    work.write("stand_in.py", textwrap.dedent(STAND_IN))
    monkeypatch.syspath_prepend(work.path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.setattr(runners, "run_command", importlib.import_module("stand_in").run_command)
    segments = [Segment(trial, 4) for trial in stand_ins(work.path, 4)]
    faults = {
        segment.trial.name: fault for segment, fault in run_apart([{"CUDA_VISIBLE_DEVICES": n} for n in "57"], segments)
    }
    killed = Fault(f"Its process was killed by signal {signal.SIGKILL:d}. See {work.path}/2.log.")
    assert faults == {"0": None, "1": Fault("a ValueError: in it", diverged=True), "2": killed, "3": None}


@pytest.mark.slow
def test_trials_in_processes_of_their_own_end_as_fit_does(work, monkeypatch):
    """The CPU stands in for two GPUs."""
    monkeypatch.setattr(trials._Fit, "takes_any_gpu", True)
    monkeypatch.setattr(gpus, "free_fractions", lambda: [1, 0.1, 1])
    options = {"optimizer.name": "sgd", "trainer.gradient_clip_val": 0}
    result = sweep(work, options, "optimizer.lr=1e30,0.1,0.01")
    assert statuses(result) == ["diverged", "finished", "finished"]
    assert "GPUs        0, 2," in work.stderr
    assert_as_unpaused(work, result["best"], options)
