"""`optimizer.lr: auto`."""

import logging

import peft
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

import ltune
from ltune.config.files import parse_config
from tests.support.models import tiny
from tests.support.runs import FULL, PLAIN, assert_same_run, column, pairs, saved_config

AUTO = {"optimizer.lr": "auto"}


def learning_rate(work, options, family="llama", width=2000):
    AutoConfig.for_model(family, hidden_size=width, num_attention_heads=4).save_pretrained("shape")
    config = parse_config(work.values({"model.name_or_path": "shape"} | AUTO | options))
    return ltune.Module(config).config.optimizer.lr


@pytest.mark.parametrize(
    ("family", "width", "expected"),
    [("llama", 2000, 5e-4), ("llama", 4096, 2.86e-4), ("qwen3", 4096, 4.72e-4), ("mistral", 4096, 2.86e-4)],
)
def test_it_falls_with_the_width(work, family, width, expected):
    assert learning_rate(work, {}, family, width) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model.lora.r": 128}, 5e-4),
        ({"model.lora.alpha": 8}, 1e-3),
        ({"model.lora.use_rslora": True}, 2.5e-4),
        ({"optimizer.name": "paged_adamw_8bit"}, 5e-4),
        (FULL, 5e-5),
        ({"objective": "dpo"}, 5e-6),
        (FULL | {"objective": "kto"}, 5e-7),
    ],
)
def test_it_follows_what_trains(work, options, expected):
    assert learning_rate(work, options) == expected


def test_an_adapter_that_goes_on_training_brings_its_alpha(work):
    settings = peft.LoraConfig(lora_alpha=128, target_modules=["q_proj"])
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), settings).save_pretrained("first")
    assert learning_rate(work, {"model.adapter.name_or_path": "first"}) == 2.5e-4
    assert learning_rate(work, {"model.adapter.name_or_path": "first", "model.adapter.merge": True}) == 5e-4


@pytest.mark.parametrize(
    "options",
    [
        *({"optimizer.name": name} for name in ("sgd", "lion_8bit", "adafactor", "torch.optim.adamw.AdamW")),
        {"optimizer.lora_plus_ratio": 16},
        FULL | {"model.from_scratch": True},
    ],
)
def test_what_the_rule_is_not_for_gets_the_usual_rate_and_is_told(work, options, caplog):
    """A preset with such a flag must still train."""
    caplog.set_level(logging.INFO, "ltune")
    assert learning_rate(work, options) == 2e-4
    assert "there is no rule for" in caplog.text


@pytest.mark.parametrize(("parent", "expected"), [("DPO", 5e-6), ("KTO", 5e-6), ("Objective", 0.00733)])
def test_an_objective_of_ones_own_has_the_default_of_its_kind(work, parent, expected):
    work.plug(f"class Mine(ltune.{parent}): ...")
    options = {"objective": "mine.Mine", "optimizer.lr": "auto"}
    assert ltune.Module(parse_config(work.values(options))).config.optimizer.lr == expected
    assert ltune.Module(parse_config(work.values(options | {"optimizer.lr": 0.1}))).config.optimizer.lr == 0.1


def test_a_subclass_of_dpo_trains_as_dpo_does(work):
    work.plug("class Mine(ltune.DPO): ...")
    options = {"data.train": work.write("a.jsonl", pairs(8)), "optimizer.lr": "auto"}
    assert_same_run(work.fit(options | {"objective": "mine.Mine"}), work.fit(options | {"objective": "dpo"}, name="b"))
    assert saved_config(work.path / "run")["optimizer.lr"] == 5e-6


def test_the_learning_rate_is_told_used_written_down_and_kept_by_a_resume(work, monkeypatch):
    options = AUTO | PLAIN | {"optimizer.schedule": "constant", "trainer.max_steps": 1}
    work.inspect(options)
    assert "auto comes to 0.00733 (Llama's rule at hidden size 64)" in work.stderr
    run = work.fit(options)
    assert work.stderr.count("auto comes to 0.00733") == 1
    assert saved_config(run)["optimizer.lr"] == 0.00733
    monkeypatch.setattr("ltune.training.optim.auto_lr._RATE", 1)
    work.fit(options, "--ckpt_path", "last", "--trainer.max_steps", 2)
    assert "auto stays at the checkpoint's 0.00733" in work.stderr
    assert column(run, "lr") == [0.00733] * 2
