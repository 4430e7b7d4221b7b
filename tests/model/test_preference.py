"""Preference objectives, against TRL and against their own promises."""

import json
import math

import peft
import pytest
import torch
import transformers

import ltune
from benchmarks import trl_preference
from ltune.config.parts import OBJECTIVES
from ltune.model.kernels.forest import build_forest
from ltune.objectives.objective import Models
from ltune.objectives.reference import Reference
from ltune.objectives.registry import build_objective
from tests.support.callbacks import named
from tests.support.models import tiny
from tests.support.runs import (
    FULL,
    PLAIN,
    SGD,
    assert_same_run,
    assert_same_updates,
    column,
    labelled,
    pairs,
    saved_config,
    slow,
)

NAMES = ["dpo", "ipo", "orpo", "simpo", "kto"]


def job(work, objective, rows=10):
    name = objective if isinstance(objective, str) else objective["name"]
    path = work.write(f"{name}.jsonl", (labelled if name == "kto" else pairs)(rows))
    return SGD | {"objective": objective, "data.train": path, "data.cache_dir": "cache"}


@pytest.fixture
def reference_passes(monkeypatch):
    """How many sequences the reference has scored, for each time that it ran."""
    counts, remember = [], Reference.remember
    monkeypatch.setattr(Reference, "remember", lambda self, new: (counts.append(len(new)), remember(self, new)))
    return counts


@pytest.mark.parametrize("name", NAMES)
def test_ten_updates_from_a_supervised_adapter_equal_trls(work, name):
    plain = {"model.quantization": None, "optimizer.schedule": "constant"}
    start = work.fit(plain | {"trainer.max_steps": 2}, name="sft") / "adapter"
    options = job(work, name, 40) | plain | {"model.adapter.name_or_path": str(start)}
    run = work.fit(options)
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(tiny()), start, is_trainable=True
    )
    rows, tokenizer = (
        trl_preference.as_rows(work.data(options).epochs()),
        transformers.AutoTokenizer.from_pretrained(tiny()),
    )
    settings = {
        "output_dir": "trl",
        "per_device_train_batch_size": 4,
        "max_steps": 10,
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    theirs = trl_preference.train(name, model, tokenizer, rows, **settings)["losses"]
    assert column(run, "train/loss") == pytest.approx(theirs, abs=1e-4)
    assert len(set(theirs)) == 10


def test_what_dpo_logs_and_its_arguments_follow_the_formulas(work):
    """One row an update, so that each logged mean is that row's own value."""
    objective = {"name": "dpo", "beta": 0.5, "label_smoothing": 0.2, "nll_weight": 0.3}
    options = job(work, objective, 1) | {"trainer.max_epochs": 3, "data.val": "dpo.jsonl"}
    run, (chosen, _) = work.fit(options), work.data(options).train_set[0]
    wins, losses = column(run, "train/chosen_log_prob"), column(run, "train/rejected_log_prob")
    margins = [0.5 * (win - wins[0] - loss + losses[0]) for win, loss in zip(wins, losses, strict=True)]
    assert column(run, "train/margin") == pytest.approx(margins, abs=1e-4)
    expected = [
        0.8 * math.log1p(math.exp(-margin)) + 0.2 * math.log1p(math.exp(margin)) - 0.3 * win / chosen.trained.sum()
        for margin, win in zip(margins, wins, strict=True)
    ]
    assert column(run, "train/loss") == pytest.approx(expected, rel=1e-4)
    assert column(run, "train/preference_accuracy") == [0.5, 1, 1]
    assert column(run, "val/margin")[:2] == pytest.approx(margins[1:], abs=1e-4)


@pytest.mark.parametrize("name", ["kto", "orpo", *slow("dpo", "ipo", "simpo")])
def test_the_update_is_the_same_however_it_is_computed(work, name):
    options = job(work, name) | {"data.val": f"{name}.jsonl", "optimizer.lr": 0.5}
    expected = work.fit(options, name="whole")
    changes = [
        {"data.micro_batch_tokens": 1, "model.gradient_checkpointing": True},
        PLAIN | {"data.micro_batch_size": 3},
    ]
    for number, change in enumerate(changes):
        assert_same_updates(
            work.fit(options | change | {"data.cache_dir": f"cache{number}"}, name=f"run{number}"), expected
        )


def test_ktos_drift_is_the_mean_log_ratio_of_each_prompt_with_the_next_answer(work):
    data, objective, scored = work.data(job(work, "kto", 3)), ltune.KTO(), []
    policy, reference = torch.tensor([2.0, 4.0, 9.0]), torch.tensor([1.0, 2.0, 3.0])
    models = Models(lambda rows: scored.extend(rows) or policy, lambda _: reference, None)
    objective.prepare(list(data.train_set), models)
    assert objective._drift == 3
    texts = [data.encoder.tokenizer.decode(row.ids.tolist()) for row in scored]
    assert [("is 0 plus" in text, "is 8." in text) for text in texts] == [(True, True), (False, False), (False, False)]


def test_packed_rows_keep_their_pairs(work):
    options = job(work, "dpo") | {"trainer.max_epochs": 2, "data.global_batch_size": 10}
    assert_same_updates(work.fit(options | {"data.packing": True}, name="packed"), work.fit(options))


def test_answers_that_must_run_alone_give_the_same_update(work, monkeypatch):
    options = job(work, "simpo") | {"model.gradient_checkpointing": True}
    expected = work.fit(options, name="together")
    monkeypatch.setattr("ltune.model.planning.selfcheck.max_batchable_length", lambda *_: 5)
    assert_same_updates(work.fit(options), expected)


@pytest.mark.parametrize(
    ("name", "more"),
    [("kto", {"data.streaming": True, "data.shuffle_buffer": 4, "model.lora": {"dropout": 0.2}}), ("dpo", FULL)],
)
def test_a_resume_is_exact_and_its_reference_is_not_the_checkpoint(work, name, more):
    options = job(work, name, 20) | more | {"trainer.max_steps": 4, "checkpoint.every": 2}
    whole = work.fit(options, name="whole")
    resumed = work.fit(options | {"data.cache_dir": "empty"}, "--ckpt_path", whole / "checkpoints/step-000002.ckpt")
    assert column(resumed, "train/loss") == column(whole, "train/loss")[2:]
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=1), name="stopped")
    assert_same_run(work.fit(options, "--ckpt_path", "last", name="stopped"), whole)


def test_the_reference_runs_once_for_each_answer_and_again_only_for_other_weights(work, reference_passes):
    options = job(work, "dpo") | {"trainer.max_epochs": 2, "model.lora": {"dropout": 0.3}}
    first = work.fit(options, name="first")
    assert reference_passes == [8, 8, 4]
    work.fit(options | {"objective": {"name": "ipo", "beta": 0.3}}, name="second")
    assert reference_passes == [8, 8, 4]
    third = work.fit(options | {"model.adapter": str(first), "model.lora": {"dropout": 0}}, name="third")
    assert reference_passes == [8, 8, 4] * 2
    assert column(third, "train/loss")[0] == pytest.approx(math.log(2))


def test_a_pairs_prompt_is_computed_once(work):
    chosen, rejected = work.data(job(work, "dpo")).train_set[0]
    prompt = int(chosen.trained.argmax())
    assert len(build_forest([chosen.ids, rejected.ids], True).ids) == len(chosen.ids) + len(rejected.ids) - prompt


def test_from_training_to_scores_card_report_and_export(work):
    options = job(work, "dpo") | {"data.val": "dpo.jsonl", "trainer.max_epochs": 2, "export.merge": True}
    run = work.fit(options)
    assert "Preference accuracy" in work.stdout
    scores = json.loads(work.ltune("evaluate", run, "--json"))
    assert scores["base"]["preference_accuracy"] == 0.5
    assert scores["base"]["loss"] == pytest.approx(math.log(2))
    for name in ("loss", "preference_accuracy", "margin", "chosen_log_prob"):
        assert scores["tuned"][name] == pytest.approx(column(run, f"val/{name}")[-1], rel=1e-4), name
    low, high = scores["tuned"]["preference_accuracy_interval"]
    assert 0.5 < low < scores["tuned"]["preference_accuracy"] <= high
    assert float(work.ltune("validate", run).split()[1]) == pytest.approx(scores["tuned"]["loss"], abs=1e-5)
    assert "The longer answer wins" in (run / "merged/README.md").read_text()
    assert "<figcaption>rejected_log_prob" in (run / "report.html").read_text()


def test_the_default_learning_rate_follows_the_objective(work):
    model, data = ltune.ModelConfig("m"), ltune.DataConfig("d")
    plain = OBJECTIVES.keys() - {"grpo", "distill"}  # which need arguments
    rates = {name: build_objective(ltune.Config(model, data, objective=name)).learning_rate for name in plain}
    assert rates == {"next_token": None, "llama2vec": None, "contrastive": None, **dict.fromkeys(NAMES, 5e-6)}
    assert ltune.GRPO("stopped").learning_rate == 1e-4
    assert ltune.Config(model, data, objective="dpo", optimizer=ltune.OptimizerConfig(lr=2e-4)).optimizer.lr == 2e-4
    values = work.values(job(work, "simpo") | {"trainer.max_steps": 1, "output_dir": "run"})
    del values["optimizer"]
    path, run = work.write("config.json", json.dumps(values)), work.path / "run"
    assert ltune.read_config(path).optimizer.lr == "auto"
    work.ltune("fit", "--config", path, "--objective.beta", 2.5)
    assert saved_config(run)["optimizer.lr"] == 5e-6
    assert saved_config(run)["objective.beta"] == 2.5


def test_the_memory_estimate_counts_the_references_weights(work):
    with_reference, without = (work.inspect(job(work, name))["memory"]["optimizer"] for name in ("dpo", "simpo"))
    assert with_reference == 2 * without  # under SGD, the only other part is the gradients


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"name": "dpo", "bta": 1}, "Did you mean beta?"),
        ({"name": "dpo", "beta": 0}, "objective.beta must be above 0"),
        ({"name": "dpo", "beta": "high"}, "beta must be of type float"),
        ({"name": "dop"}, "Did you mean dpo?"),
    ],
)
def test_wrong_arguments_are_refused(work, objective, message):
    assert message in work.fit_error(job(work, objective))


def test_a_tie_counts_half_in_the_interval_too(work):
    run = work.fit(job(work, "dpo") | {"data.val_size": 1, "trainer.max_steps": 1})
    base = json.loads(work.ltune("evaluate", run, "--json", "--max_new_tokens", 1))["base"]
    low, high = base["preference_accuracy_interval"]
    assert (low + high) / 2 == pytest.approx(0.5)
