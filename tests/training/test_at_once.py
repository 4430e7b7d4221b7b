"""Commands that use one run at the same time. Whatever happens, each score and export is of the step that it names."""

import json
import os
import random
import re
import shutil
import threading
from functools import cache
from typing import NamedTuple

import pytest

from ltune.atomic import replacing
from ltune.errors import Stopped, UserError
from ltune.loading.networks import load_network
from ltune.model.weights import digest_of
from ltune.reports.card import is_edited
from ltune.run.folder import RunFolder
from ltune.run.run import Run
from ltune.run.tensors import export_digest
from tests.support.callbacks import named
from tests.support.interleaving import COMMANDS, READERS, RUN, WRITERS, interleave, start
from tests.support.runs import FULL, PLAIN, Workspace, column, weights

pytestmark = pytest.mark.xdist_group("at once")
OPTIONS = PLAIN | {
    "model.quantization": None,
    "data.val_size": 2,
    "optimizer.schedule": "constant",
    "optimizer.warmup_steps": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
    "trainer.max_steps": 2,
    "trainer.val_check_interval": 1,
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_progress_bar": False,
}
REFUSALS = "Another run is writing|already holds a run|has replaced the weights|has been replaced"


class Truth(NamedTuple):
    digest: str
    loss: float
    merged: str | None


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    """A folder whose run has finished at step 2, or is interrupted at 3, and the truth about each step."""

    @cache
    def build(kind):
        work = Workspace(tmp_path_factory.mktemp("scene"))
        options, home, truth = OPTIONS | (FULL if kind == "whole model" else {}), work.path / "home", {}
        if kind == "interrupted":
            finished, truth = build("finished")
            shutil.copytree(finished, home)
            resume = [f"--config={home / RUN}/config.yaml", "--ckpt_path=last", "--trainer.max_steps=4"]
            with pytest.raises(Stopped):
                work.ltune("fit", *resume, f"--trainer.callbacks={json.dumps(*named('Signal', step=3).values())}")
            config = home / RUN / "config.yaml"
            config.write_text(config.read_text().replace("step: 3", "step: 0"))
            return home, truth
        options |= {"export.merge": kind != "whole model"}
        for step in (2, 3, 4):
            run = work.fit(options | {"trainer.max_steps": step}, "--ckpt_path", "last")
            merged = export_digest(run / "merged") if options["export.merge"] else None
            truth[step] = Truth(digest_of(weights(run).values()), column(run, "val/loss")[-1], merged)
        config = work.config(options | {"output_dir": "sweep"}, "home/sweep")
        work.ltune("sweep", "--config", config, "--over=optimizer.lr=0.01", f"--output_dir={home}/sweep")
        shutil.copytree(run, home / "other")
        return home, truth

    return build


def assert_true_export(folder, truth, is_merged):
    stamped = json.loads((folder / "ltune.json").read_text())["weights"]
    (step,) = (step for step in truth if truth[step].digest == stamped)
    assert export_digest(folder) == (truth[step].merged if is_merged else stamped)
    card = (folder / "README.md").read_text()
    assert [other for other in truth if f"{truth[other].loss:.4f}" in card] in ([], [step])
    assert (folder / "tokenizer.json").exists()
    return step


def assert_true(home, truth, outputs):
    run = RunFolder(home / RUN)
    for path in run.path.rglob("evaluation.json"):
        scores = json.loads(path.read_text())
        assert scores["weights"] == truth[scores["step"]].digest
        assert scores["tuned"]["loss"] == pytest.approx(truth[scores["step"]].loss, abs=1e-4)
    for printed in re.findall(r"val/loss +(\d\.\d{6})\n", outputs):
        assert min(abs(float(printed) - known.loss) for known in truth.values()) < 1e-4
    opened = Run(run.path)
    assert opened.digest == truth[opened.step].digest
    for folder in (opened.result, *[run.merged] * bool(truth[2].merged), *home.glob("sent-*/*")):
        assert_true_export(folder, truth, folder.name == "merged")


def check(scene, tmp_path, kind, first, moment, second, kill):
    original, truth = scene(kind)
    home = shutil.copytree(original, tmp_path / "home")
    ends = interleave(home, first, moment, second, kill)
    if kill:  # then the same command completes the work
        again = start(home, first)
        ends[0] = again.wait(), again.output
    for code, output in ends:
        assert code == 0 or (code == 2 and re.search(f"Error: .*({REFUSALS})", output)), output
        assert "has been edited" not in output
    assert_true(home, truth, "".join(output for _, output in ends))
    return RunFolder(home / RUN), ends


@pytest.mark.parametrize("kind", ["finished", pytest.param("interrupted", marks=pytest.mark.slow)])
def test_a_fit_that_ends_during_an_evaluation_changes_neither_its_step_nor_its_score(scene, tmp_path, kind):
    run, ends = check(scene, tmp_path, kind, "evaluate", "open /metrics.csv", "resume", kill=False)
    assert [code for code, _ in ends] == [0, 0]
    (scored,) = run.evaluations.glob("*/evaluation.json")
    assert json.loads(scored.read_text())["step"] == (2 if kind == "finished" else 3)
    assert (run.read_record().exported_step, run.evaluation.exists()) == (4, False)


def test_of_two_merged_exports_the_second_waits(scene, tmp_path):
    _, ends = check(scene, tmp_path, "finished", "merge", "os.rename /merged", "merge", kill=False)
    assert [code for code, _ in ends] == [0, 0]
    assert "Waiting for another command" in ends[1][1]


def test_a_run_stays_usable_between_the_two_renames_of_its_export_and_survives_a_kill_there(scene, tmp_path):
    run, ends = check(scene, tmp_path, "finished", "resume", "os.rename /.adapter.partial", "generate", kill=True)
    assert [code for code, _ in ends] == [0, 0]
    assert run.read_record().exported_step == 4
    assert not [*run.path.glob(".*.claim"), *run.path.glob(".*.previous")]


def test_a_kill_between_a_card_and_its_stamp_does_not_make_it_the_users(scene, tmp_path):
    moment = "os.remove /adapter/.README.md.claim"
    run, _ = check(scene, tmp_path, "finished", "evaluate", moment, "page", kill=True)
    assert not is_edited(Run(run.path), run.adapter)


def test_weights_stay_those_first_seen_though_training_prunes_or_replaces_them(work):
    folder = work.fit(OPTIONS)
    (folder / "adapter").rename(work.path / "elsewhere")
    run = Run(folder)
    seen = run.step, digest_of(weights(folder).values())
    work.fit(OPTIONS | {"trainer.max_steps": 4}, "--ckpt_path", "last")
    assert RunFolder(folder).saved_steps() == [4]
    assert (run.step, run.digest) == seen
    assert digest_of(weight.detach() for weight in load_network(run).trainable().values()) == seen[1]


def test_a_whole_model_that_has_been_replaced_is_refused(work):
    run = Run(work.fit(OPTIONS | FULL))
    assert run.step == 2
    work.fit(OPTIONS | FULL | {"trainer.max_steps": 3}, "--ckpt_path", "last")
    with pytest.raises(UserError, match="has replaced the weights"):
        load_network(run)


def test_writers_of_one_path_never_mix_their_files(tmp_path):
    def write(name):
        for _ in range(40):
            with replacing(tmp_path / "folder") as partial:
                partial.mkdir()
                for part in "ab":
                    (partial / part).write_text(name)
                assert [path.read_text() for path in partial.iterdir()] == [name, name]
                done.append(name)

    done, threads = [], [threading.Thread(target=write, args=(name,)) for name in "xyz"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(done) == 120
    assert list(tmp_path.iterdir()) == [tmp_path / "folder"]


KINDS = ("finished", "interrupted", "whole model")


@pytest.fixture(scope="module")
def touches(scene, tmp_path_factory):
    """What a command does to the run's files when it is alone."""

    @cache
    def of(kind, name):
        process = start(shutil.copytree(scene(kind)[0], tmp_path_factory.mktemp("alone") / "home"), name)
        assert process.wait() == (2 if name == "fit" else 0), process.output
        return re.findall("(?m)^touch: (.*)", process.output)

    return of


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in READERS if name != "fit"])
def test_readers_write_nothing_and_so_cannot_disturb_each_other(scene, tmp_path, name):
    def state():
        return {path: path.stat().st_mtime_ns for path in [home / RUN, *(home / RUN).rglob("*")]}

    home = shutil.copytree(scene("interrupted")[0], tmp_path / "home")
    before = state()
    assert start(home, name).wait() == 0
    assert state() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "kill"),
    [
        (first, second, kill)
        for first in COMMANDS
        for second in (COMMANDS if first in WRITERS else WRITERS)
        for kill in ((False, True) if first in WRITERS else (False,))
    ],
)
def test_every_pair(scene, touches, tmp_path, first, second, kill):
    """At a seeded moment, on a seeded kind of run. LTUNE_TEST_SEED draws others."""
    chance = random.Random(f"{first} {second} {kill} {os.environ.get('LTUNE_TEST_SEED')}")
    kind = chance.choice(KINDS[:2] if "merge" in (first, second) else KINDS)
    alone = touches(kind, first)
    changes = [number for number, touch in enumerate(alone, 1) if touch.startswith("os.rename")]
    moment = chance.choice(changes if kill and changes else range(1, len(alone) + 1))
    print(f"A {kind} run, before touch {moment}: {alone[moment - 1]}")
    check(scene, tmp_path, kind, first, moment, second, kill)
