"""The parts that the tutorial trains with."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
import yaml

from examples import intents
from ltune.config.files import parse_config
from ltune.config.schema import flatten
from ltune.types import Sequence
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.reference import DOCS
from tests.support.runs import FULL, SGD, assert_same_run, column

ROWS = [{"prompt": f"What is {n} plus 7?", "response": label} for n, label in enumerate(["a"] * 7 + ["b"] * 4 + ["c"])]


@pytest.fixture
def options(work):
    changes = flatten(yaml.safe_load((DOCS.parent / "examples" / "intents.yaml").read_text()))
    paths = {key: f"examples.{changes[key]}" for key in ("datamodule", "module", "objective")}
    return changes | paths | {"data.train": work.write("rows.jsonl", ROWS), "trainer.max_epochs": 1}


def test_an_epoch_has_each_label_equally_often(work, options):
    data = intents.Balanced(parse_config(work.values(options)))
    for epoch in range(3):
        assert Counter(ROWS[index]["response"] for index in data.order(epoch)) == {"a": 4, "b": 4, "c": 4}
    assert {index for epoch in range(9) for index in data.order(epoch)} == set(range(len(ROWS)))


def test_noise_spares_the_template_and_the_label_and_is_never_trained():
    ids = np.arange(10_005, dtype=np.int32)
    changed = intents.noisy(Sequence(ids, ids > 10_001), np.array([-1], np.int32), np.random.default_rng(0))
    own = changed.ids[changed.trained]
    assert changed.ids[[0, -4]].tolist() == [0, 10_001]
    assert own[intents.in_label(changed)].tolist() == [10_002, 10_003, 10_004]
    assert (np.diff(own) > 0).all()
    assert (len(own), np.sum(changed.ids < 0)) == pytest.approx((9_300, 700), abs=80)


def test_the_loss_is_that_of_a_plain_model(work, options, monkeypatch):
    monkeypatch.setattr(intents, "NOISE", 0)
    options |= FULL | SGD | {"data.global_batch_size": len(ROWS), "datamodule": None}
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(tiny()), 0, 0
    for (sequence,) in work.data(options).train_set:
        ids, label = torch.tensor(sequence.ids).long(), int(sequence.trained.sum())
        losses = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        total, count = total + 0.05 * losses[: -label - 1].sum().item() + losses[-label:].sum().item(), count + label
    assert column(work.fit(options), "train/loss") == pytest.approx([total / count], rel=1e-5)


def test_a_resume_draws_the_same_noise(work, options):
    whole = work.fit(options, name="whole")
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=2))
    assert_same_run(work.fit(options, "--ckpt_path", "last"), whole)
