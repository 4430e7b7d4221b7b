"""What `evaluate` keeps, reuses and lists."""

import json
import shutil
from html import escape

import pytest

from ltune.errors import Stopped
from ltune.evaluation import evaluated_model
from ltune.run.run import Run
from tests.support.runs import column, sums

BRIEF = ("--json", "--max_new_tokens", 3)


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def options(work):
    return {"data.val": work.write("val.jsonl", sums(6)), "data.cache_dir": "cache"}


def test_the_base_is_scored_once_for_all_the_runs_on_it(work, options, monkeypatch):
    loaded, load = [], evaluated_model.load_fast
    monkeypatch.setattr(evaluated_model, "load_fast", lambda run, tuned: loaded.append(tuned) or load(run, tuned))
    changes = {"first": {}, "other": {"model.lora.r": 4, "seed_everything": 1}, "plain": {"model.quantization": None}}
    runs = [work.fit(options | change | {"trainer.max_steps": 1}, name=name) for name, change in changes.items()]
    loaded.clear()
    first, other, plain = (json.loads(work.ltune("evaluate", run, *BRIEF))["base"] for run in runs)
    assert loaded == [False, True, True, False, True]
    assert first == other != plain
    assert other["loss"] == pytest.approx(Run(runs[1]).record.baseline["val/loss"], rel=1e-5)

    result = json.loads(work.ltune("compare", *runs[:2], "--json"))["scores"]["loss"]
    assert result["intervals"][1][0] < result["differences"][1] < result["intervals"][1][1]


def test_an_interrupted_evaluation_goes_on_where_it_was(work, options, monkeypatch):
    run, solve, sizes = work.fit(options), evaluated_model.solve, []
    arguments = ("evaluate", run, *BRIEF, "--no_base", "--train_rows", 0)
    whole = json.loads(work.ltune(*arguments))
    shutil.rmtree("cache")

    def stopping(network, problems, *rest):
        sizes.append(len(problems))
        for count, solved in enumerate(solve(network, problems, *rest)):
            if count == 4:
                raise Stopped(2)
            yield solved

    monkeypatch.setattr(evaluated_model, "solve", stopping)
    with pytest.raises(Stopped):
        work.ltune(*arguments)
    resumed = json.loads(work.ltune(*arguments))
    assert sizes == [6, 2]
    assert resumed["tuned"]["loss"] == pytest.approx(whole["tuned"]["loss"], rel=1e-6)


def test_a_checkpoint_is_scored_beside_the_runs_own_weights(work, options):
    run = work.fit(options | {"checkpoint.every": 1, "trainer.val_check_interval": 1})
    own = json.loads(work.ltune("evaluate", run, *BRIEF))
    earlier = json.loads(work.ltune("evaluate", run, *BRIEF, "--checkpoint", 2))
    assert (earlier["step"], earlier["tuned"]["loss"]) == (2, pytest.approx(column(run, "val/loss")[1], rel=1e-5))
    assert json.loads((run / "evaluation.json").read_text()) == own
    kept = [json.loads(path.read_text()) for path in run.glob("evaluations/*/evaluation.json")]
    assert sorted(kept, key=lambda results: results["step"]) == [earlier, own]
    assert "It has: 2, 3." in work.refused("evaluate", run, "--checkpoint", 1)


def test_labels_are_ranked_and_a_mislabelled_row_is_listed(work):
    rows = [{"prompt": f"{word} {n}", "response": word, "id": n} for n in range(12) for word in ("yes", "no")]
    rows[8] = {"prompt": "yes <4>", "response": "no", "id": 4}
    odd = {"prompt": "no <odd>", "response": "yes", "id": 99}
    unseen = [{"prompt": f"{word} {n}", "response": word, "id": n} for n in range(12, 19) for word in ("yes", "no")]
    options = {"data.train": work.write("a.jsonl", rows), "data.val": work.write("b.jsonl", [*unseen, odd])}
    options |= {"data.global_batch_size": 24, "trainer.max_epochs": 12, "trainer.check_val_every_n_epoch": 12}
    run = work.fit(options | {"model.lora": None, "model.quantization": None, "optimizer.lr": 0.005})
    results = json.loads(work.ltune("evaluate", run, "--json", "--rank_base"))
    predictions = rows_of(run / "predictions.jsonl")
    assert (results["base"]["invalid_label"], results["tuned"]["likeliest_label"]) == (1, 14 / 15)
    assert {row["base_label"] for row in predictions} <= {"yes", "no"}
    assert all(row["base_confidence"] < row["tuned_confidence"] <= 1 for row in predictions)
    tokens = sum(row["trained_tokens"] for row in predictions)
    loss = sum(row["tuned_loss"] * row["trained_tokens"] for row in predictions) / tokens
    assert loss == pytest.approx(column(run, "val/loss")[-1], rel=1e-4)

    worst, training = (run / "report.html").read_text().split("Worst rows")[1].split("Training rows with")
    assert (worst.count("<tr>"), escape(odd["prompt"]) in worst) == (2, True)
    assert escape("yes <4>") in training.split("<tr>")[2]

    work.ltune("generate", run, "--input", "b.jsonl", "--output", "out.jsonl")
    work.ltune("generate", run, "--input", "b.jsonl", "--output", "out.jsonl", "--max_new_tokens", 9)
    for ours, theirs in zip(rows_of(work.path / "out.jsonl"), predictions, strict=True):
        assert (ours["row"], ours["correct"]) == (theirs["row"], theirs["tuned_correct"])
        assert ours["loss"] == pytest.approx(theirs["tuned_loss"], abs=1e-5)
