"""A method is one file: its rows, its loss, its learning rate and its scores."""

import json

import pytest

import ltune
from tests.support.runs import SGD, assert_same_run, assert_same_updates, column, saved_config, sums

WEIGHTED = """
import numpy as np
from ltune.data.shapes.shape import Shape
from ltune.data.tokens.encode import Encoder
from ltune.types import Score

class WeightedShape(Shape):
    def reads(self, column, value):
        return column == "reward" or super().reads(column, value)

    def _record(self, row, *rest):
        return super()._record(row, *rest), row["reward"]

class WeightedRows(Encoder):
    has_answers = False

    @staticmethod
    def detect(sample):
        return WeightedShape("pair", {"prompt": "prompt", "response": "response"})

    def first_side(self, record):
        return record[0]

    def sequences(self, record, unread):
        return super().sequences(record[0], unread)

    def encode(self, record):
        encoded, extras = super().encode(record), {"reward": np.array([record[1]], np.float32)}
        return encoded._replace(example=tuple(sequence._replace(extras=extras) for sequence in encoded.example))

class Weighted(ltune.Objective):
    rows = WeightedRows
    learning_rate = 0.003
    weights = {"weighted": 1.0, "rewarded": 0.0}
    scores = {"rewarded": Score("Tokens with a reward", "max", is_fraction=True)}

    def sums(self, output):
        rewards = output.extra("reward")[:, 0]
        rewarded = (output.lengths * (rewards > 0)).sum()
        return {"weighted": -(rewards * output.sequence_log_probs).sum(), "rewarded": rewarded}
"""
HARDEST = """
import numpy as np

class Hardest(ltune.Objective):
    "Trains on the row of each update that the model finds least likely."

    def prepare(self, examples, models):
        log_probs = models.log_probs([sequence for (sequence,) in examples])
        (sequence,) = examples[int(log_probs.argmin())]
        return [(sequence._replace(extras={"before": np.array(float(log_probs.min()))}),)]

    weights = {"loss": 1.0, "foreseen": 0.0}

    def sums(self, output):
        return {"loss": -output.token_log_probs.sum(), "foreseen": -output.extra("before").sum()}
"""


def rewarded(work, reward):
    work.plug(WEIGHTED)
    rows = [row | {"reward": reward(n)} for n, row in enumerate(sums(10))]
    return {"objective": "mine.Weighted", "data.train": work.write("rewarded.jsonl", rows), "data.val_size": 2}


def test_its_own_columns_reach_its_loss_through_the_cache(work):
    options = SGD | {"data.val_size": 2, "trainer.gradient_clip_val": None}
    plain = work.fit(options, name="plain")
    assert_same_updates(work.fit(options | rewarded(work, lambda _: 1)), plain)
    doubled = work.fit(options | rewarded(work, lambda _: 2), name="doubled")
    assert column(doubled, "grad_norm")[0] == pytest.approx(2 * column(plain, "grad_norm")[0], rel=1e-5)


def test_its_learning_rate_and_scores_are_known_without_its_code(work):
    options = {"optimizer.lr": "auto", "export.weights": "best", "checkpoint.monitor": "val/rewarded"}
    run = work.fit(rewarded(work, lambda _: 1) | options)
    assert "the one with the max of val/rewarded" in work.stderr
    assert saved_config(run)["optimizer.lr"] == 0.003
    assert "| Tokens with a reward | 100.0% | 100.0% |" in (run / "adapter/README.md").read_text()
    assert ltune.Run(run).record.scores["rewarded"].title == "Tokens with a reward"
    assert json.loads(work.ltune("evaluate", run, "--trust_code", "--json"))["tuned"]["rewarded"] == 1


def test_a_changed_extra_is_changed_data(work):
    work.fit(rewarded(work, lambda n: n), "--trainer.max_steps", 1)
    assert "their tokens, changed" in work.fit_error(rewarded(work, lambda n: -n), "--ckpt_path", "last")


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_prepare_turns_an_update_into_another(work, precision):
    work.plug(HARDEST)
    options = {"objective": "mine.Hardest", "trainer.precision": precision, "optimizer.schedule": "constant"}
    run = work.fit(options)
    assert column(run, "train/loss") == pytest.approx(
        column(run, "train/foreseen"), rel=1e-5 if precision == "32" else 1e-2
    )
    assert max(column(run, "tokens")) <= work.data().longest
    work.fit(options, "--trainer.max_steps", 1, name="resumed")
    assert_same_run(work.fit(options, "--ckpt_path", "last", name="resumed"), run)
