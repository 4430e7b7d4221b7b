"""A run whose numbers stay finite, though it has stopped being a model."""

import math
import shutil

import pytest

from ltune.errors import Stopped
from ltune.run.folder import RunFolder
from ltune.training.callbacks.breakdown import LossHistory
from tests.support.callbacks import named
from tests.support.runs import FULL, column, pairs, sums

LONG = {"trainer.max_steps": 40, "optimizer.warmup_steps": 0}


def verdict(losses, norms=None, shuffled=True, **facts):
    """The update at which it ends, or "end", or None."""
    vitals = LossHistory(math.log(50_000), shuffled, **facts)
    for step, (loss, norm) in enumerate(zip(losses, norms or [1] * len(losses), strict=True), 1):
        vitals.record(loss, norm)
        if vitals.problem():
            return step
    return vitals.problem(at_end=True) and "end"


@pytest.mark.parametrize(
    ("losses", "facts", "expected"),
    [
        # Measured on Banking77: distilgpt2 at rates of 10 and 0.03, and SmolLM2-135M at 10.
        ([6.55, 26.17, 24.36, 13.98, 11.26, 11.44, 10.47, 9.43, 7.97], {}, 6),
        ([6.55, 4.21, 7.45, 20.88, 21.46, 16.03, 12.26, 9.28, 7.65], {}, 7),
        ([4.89, 27.71, 43.55, 20.44, 35.41, 13.28, 18.59], {}, 6),
        ([1.5, 1.2, 1.1, 9, *[6.5] * 60], {}, 53),
        ([11, 90, 120], {}, "end"),
        ([11], {"baseline": 11, "validated": 112}, "end"),
        ([2, 2.1], {"baseline": 2, "validated": math.nan}, "end"),
        ([1.5, 1.2, 1.1, *[6.5] * 60], {"shuffled": False}, None),
        ([2, 1.8, 14, 9, 3, 1.9, 1.7, 1.6], {}, None),
        ([5, 12], {}, None),
        ([3, 1, 0.2, 0.01, 0.001], {"baseline": 3, "validated": 40}, None),
        ([0.69, 0.1, *[0.0] * 9], {"norms": [2, 1, *[0] * 9]}, None),
        ([2] * 9, {"norms": [math.inf] * 8 + [1]}, None),
        ([-2, -9, -40, -200, -900, -4000, -9000], {}, None),
    ],
    ids=[
        *("settles high", "late", "stays high", "plateau", "short", "one update", "nan in validation"),
        *("harder rows later", "spike", "one hard batch", "overfitting", "all learnt", "overflows", "ascent"),
    ],
)
def test_what_counts_as_a_breakdown(losses, facts, expected):
    assert verdict(losses, **facts) == expected


def test_a_dead_gradient_stops_the_run_and_nothing_takes_it_for_finished(work):
    options = LONG | {"optimizer.lr": 1e9, "data.val_size": 2, "checkpoint.every": 1}
    options |= {"model.speed.onednn": False}  # whose attention overflows at such a rate, which stops the run sooner
    message = work.fit_error(options)
    assert "by step 6: the gradient has become exactly 0" in message
    assert "optimizer.lr is 1e+09" in message
    run = RunFolder(work.path / "run")
    assert (run.read_record().breakdown, run.read_record().exported_step) == (message, None)
    assert not run.adapter.exists()
    assert 1 in run.saved_steps(), "the last checkpoint from before the symptom stays"
    for command, *flags in (["evaluate"], ["export", "--format=merged"], ["generate", "--prompt=a"], ["validate"]):
        assert "has broken down" in work.refused(command, run.path, *flags)


def test_the_verdict_is_the_same_across_resumes_and_a_lower_rate_clears_it(work):
    options = LONG | FULL | {"optimizer.lr": 10, "checkpoint.every": 1}
    with pytest.raises(Stopped):
        work.fit(options | named("Signal", step=3))
    for _ in range(2):
        assert "by step 6: the training loss has risen from 6." in work.fit_error(options, "--ckpt_path", "last")
        assert column(work.path / "run", "step")[-1] == 6
    shutil.rmtree(work.path / "run/checkpoints")
    run = work.fit(options | {"optimizer.lr": 1e-3, "trainer.max_steps": 2}, "--ckpt_path", "last")
    assert (RunFolder(run).read_record().breakdown, RunFolder(run).read_record().exported_step) == (None, 2)


def test_a_run_too_short_to_show_it_in_training_is_judged_by_validation_also_when_resumed(work):
    options = FULL | {"optimizer.lr": 10, "optimizer.warmup_steps": 0, "trainer.max_steps": 1, "data.val_size": 2}
    for _ in range(2):
        assert "the validation loss has risen" in work.fit_error(options, "--ckpt_path", "last")
    assert not (work.path / "run/model").exists()


def test_overfitting_is_no_breakdown(work):
    work.write("train.jsonl", sums(2))
    work.write("val.jsonl", [{"prompt": "Hello", "response": "ZQXJ" * 9}])
    run = work.fit(LONG | FULL | {"data.val": "val.jsonl", "optimizer.lr": 0.02, "trainer.val_check_interval": 40})
    assert column(run, "val/loss")[-1] > 1.5 * RunFolder(run).read_record().baseline["val/loss"]
    assert RunFolder(run).read_record().exported_step == 40


def test_preferences_that_ruin_the_perplexity_are_no_breakdown(work):
    tuned = work.fit(FULL | {"trainer.max_epochs": 4}, name="tuned") / "model"
    work.write("train.jsonl", [row | {"rejected": row["chosen"] + "!"} for row in pairs(4)])
    options = {"objective": "dpo", "data.val": "train.jsonl", "trainer.val_check_interval": 15}
    run = work.fit(LONG | FULL | options | {"trainer.max_steps": 15, "model.name_or_path": str(tuned)})
    assert column(run, "val/perplexity")[-1] > 10 * RunFolder(run).read_record().baseline["val/perplexity"]
    assert column(run, "train/loss")[-1] < column(run, "train/loss")[0] / 2
    assert RunFolder(run).read_record().exported_step == 15
