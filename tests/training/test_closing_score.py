"""`fit` ends on the task's score, as `evaluate` would give it."""

import json
import re

import pytest

from ltune.run.run import Run
from tests.evaluation.test_reasoning import template_options
from tests.support.runs import assert_same_run, pairs, slow, sums

ROWS = [{"prompt": f"Q{n}", "response": "yes"} for n in range(12)]
VAL = [{"prompt": f"Q{n}", "response": "no" if n == 12 else "yes"} for n in range(11, 16)]


def closing(run):
    return Run(run).record.preview.get("closing")


@pytest.fixture
def options(work):
    return {"data.train": work.write("a.jsonl", ROWS), "data.val": work.write("b.jsonl", VAL), "trainer.max_steps": 12}


@pytest.mark.parametrize("change", [None, *slow("bfloat16", "reasoning")])
def test_it_is_the_score_of_evaluate_on_unseen_rows(work, options, change):
    changes = {
        "bfloat16": {"model.dtype": "bfloat16"},
        "reasoning": template_options("qwen3") | {"trainer.max_steps": 40},
    }
    run = work.fit(options | changes.get(change, {}))
    assert re.search(r"\n4 validation prompts .*\nExact match +75.0% \(30.1% to 95.4%\)\n\nAdapter", work.stdout)
    assert "75.0% (30.1% to 95.4%)" in (run / "report.html").read_text()
    tuned = json.loads(work.ltune("evaluate", run, "--json", "--no_base"))["tuned"]
    assert closing(run)["scores"] == {key: tuned[key] for key in ("exact_match", "exact_match_interval")}


def test_it_is_of_the_best_step_if_that_is_exported_and_changes_no_weight(work, options):
    options |= {"trainer.val_check_interval": 1, "trainer.check_val_every_n_epoch": None}
    run = work.fit(options | {"export.weights": "best", "checkpoint.monitor": "val/loss", "checkpoint.mode": "max"})
    assert (closing(run)["step"], closing(run)["scores"]["exact_match"]) == (1, 0)
    last = work.fit(options | {"trainer.max_steps": 12}, name="last")
    assert closing(last)["scores"]["exact_match"] == 0.75
    assert_same_run(run, last)


def test_a_resumed_run_ends_on_the_score_of_its_new_weights(work, options):
    run = work.fit(options | {"trainer.max_steps": 1, "optimizer.schedule": "constant"})
    assert closing(run)["scores"]["exact_match"] == 0
    work.fit(options | {"optimizer.schedule": "constant"}, "--ckpt_path", "last")
    assert (closing(run)["step"], closing(run)["scores"]["exact_match"]) == (12, 0.75)


def test_its_cost_follows_the_training(work, options):
    rows = [{"prompt": f"P{n}", "response": "yes"} for n in range(50)]
    work.fit(options | {"data.val": work.write("b.jsonl", rows), "trainer.max_steps": 1})
    assert "32 of 50 validation prompts" in work.stdout
    long = work.write("c.jsonl", [{"prompt": "P", "response": "x" * 100}])
    assert not closing(work.fit(options | {"data.val": long, "trainer.max_steps": 1}, name="long"))
    assert "would take too long beside so short a run" in work.stderr


def test_it_says_when_its_rows_were_trained_on(work):
    work.fit({"data.val": work.write("b.jsonl", sums(3)), "trainer.max_steps": 1})
    assert re.search(r"3 validation prompts, all trained on .*\nROUGE-L ", work.stdout)


@pytest.mark.slow
def test_preferences_have_no_one_answer_to_score(work):
    options = {"objective": "dpo", "data.train": work.write("a.jsonl", pairs(8)), "data.val_size": 2}
    assert not closing(work.fit(options))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks(work, options, strategy):
    with work.start(*work.arguments(options | {"trainer.devices": 2, "trainer.strategy": strategy})) as process:
        output, errors = process.communicate(timeout=280)
    assert process.returncode == 0, errors
    assert "75.0% (30.1% to 95.4%)" in output if strategy == "ddp" else "`ltune evaluate` scores the answers" in errors
