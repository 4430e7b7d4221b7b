"""Flags that reach inside values, environment variables, help for one key, and `validate RUN`."""

import inspect

import pytest
import yaml
from lightning import Trainer

from ltune.config.schema import flatten
from ltune.config.trainer import trainer_defaults
from ltune.errors import UserError
from tests.support.runs import FULL, column, sums


def printed(work, options, *flags):
    with pytest.raises(SystemExit):
        work.ltune("fit", "--config", work.config(options), *flags, "--print_config")
    return flatten(yaml.safe_load(work.stdout))


def test_a_flag_edits_one_source_or_one_argument(work):
    options = {"data.train": ["a.csv", {"path": "b.csv", "sheet": "2024"}], "objective": "dpo", "optimizer.lr": "auto"}
    flags = ["--data.train.0.fraction", 2, "--data.train.1.columns.text={Title}", "--objective.beta", "5e-2"]
    config = printed(work, options, *flags, "--module", "mine.Mine", "--module.init_args.size", 3)
    assert config["data.train"] == [
        {"path": "a.csv", "fraction": 2},
        {"path": "b.csv", "sheet": "2024", "columns": {"text": "{Title}"}},
    ]
    assert (config["objective.name"], config["objective.beta"], config["optimizer.lr"]) == ("dpo", 0.05, "auto")
    assert (config["module.class_path"], config["module.init_args.size"]) == ("mine.Mine", 3)
    assert "there is no entry 2. The list has 2" in work.fit_error(options, "--data.train.2.fraction", 2)


def test_sections_merge_and_other_values_are_replaced(work):
    options = {"model.lora": None, "optimizer.kwargs": {"a": 1}, "optimizer.schedule_kwargs": {"a": 1}}
    later = work.write(
        "later.yaml", "optimizer.kwargs: {b: 2}\ntokenizer: {add_tokens+: ['<a>']}\ntrainer.max_steps: 3"
    )
    flags = [
        "--trainer.max_steps=2",
        "-c",
        later,
        "--optimizer.schedule_kwargs.b",
        "016",
        "--tokenizer.add_tokens+=<b>",
    ]
    flags += ["--model.lora", work.write("lora.yaml", "r: 4"), "--model.lora.alpha=8", "--model.adapter", "016"]
    config = printed(work, options, *flags, "--optimizer.betas.1", 0.5, "--model", "{quantization: fp4}")
    expected = {"optimizer.kwargs.b": 2, "optimizer.schedule_kwargs.a": 1, "optimizer.schedule_kwargs.b": 16}
    expected |= {"tokenizer.add_tokens": ["<a>", "<b>"], "trainer.max_steps": 3, "optimizer.betas": [0.9, 0.5]}
    expected |= {"model.lora.r": 4, "model.lora.alpha": 8, "model.adapter.name_or_path": "016"}
    assert config.items() >= (expected | {"model.quantization.type": "fp4"}).items()
    assert "optimizer.kwargs.a" not in config


@pytest.mark.parametrize(
    "flag",
    ["model.lora.r=0", "model.lora.r=many", "data.cutoff_len=null", "data.train={}", "model.lora=4", "objective=x"],
)
def test_an_error_holds_its_key(work, flag):
    with pytest.raises(UserError) as caught:
        work.fit(None, f"--{flag}")
    assert caught.value.key == flag.partition("=")[0]


def test_the_listed_keys_of_the_trainer_are_lightnings():
    theirs = {f"trainer.{name}": p.default for name, p in inspect.signature(Trainer).parameters.items()}
    assert trainer_defaults() == theirs | {"trainer.gradient_clip_val": 1.0}


def test_text_that_looks_like_a_comment_is_kept(work):
    options = {"data.system_prompt": "# Be brief", "data.val": "train.jsonl"}
    config = printed(work, options, "--export.readme", "# Notes", "--data.val", "null")
    assert [config[key] for key in ("data.system_prompt", "export.readme", "data.val")] == [
        "# Be brief",
        "# Notes",
        None,
    ]
    assert work.data(options).config.data.system_prompt == "# Be brief"


def test_variables_set_keys_below_the_config_and_the_flags(work, monkeypatch):
    variables = {"OPTIMIZER__WEIGHT_DECAY": 0.5, "MODEL__LORA__R": 4, "TRAINER__MAX_STEPS": 7, "OPTIMIZER__LR": 1}
    for name, value in (variables | {"DATA": "/a/folder", "OBJECTIVE": "kto"}).items():
        monkeypatch.setenv(f"LTUNE_{name}", str(value))
    config = printed(work, {}, "--trainer.max_steps", 9)
    keys = ("optimizer.weight_decay", "model.lora.r", "trainer.max_steps", "optimizer.lr", "objective")
    assert [config[key] for key in keys] == [0.5, 4, 9, 0.01, "kto"]
    assert "LTUNE_OPTIMIZER__LR has no effect" in work.stderr
    monkeypatch.setenv("LTUNE_OPTIMIZER__LRR", "1")
    assert "LTUNE_OPTIMIZER__LRR: unknown key optimizer.lrr. Did you mean optimizer.lr?" in work.fit_error()


def test_help_for_one_key_or_section(work):
    assert len(work.ltune("fit", "--help", "optimizer.lr").splitlines()) <= 3
    assert "The peak learning rate" in work.stdout
    assert "--checkpoint.keep" in work.ltune("fit", "--help", "checkpoint")
    assert "Stop training after this amount of time" in work.ltune("fit", "-h", "trainer.max_time")
    assert "Did you mean optimizer.lr?" in work.refused("fit", "--help", "lr")


def test_a_logger_that_is_unknown_or_absent_is_a_short_error(work, monkeypatch):
    assert work.fit_error(None, "--trainer.logger", "wanb").startswith("trainer.logger must be csv, tensorboard, wandb")
    monkeypatch.setattr("ltune.training.loggers._is_installed", lambda _: False)
    assert "pip install wandb" in work.fit_error(None, "--trainer.logger", "wandb")


@pytest.mark.parametrize("options", [{}, FULL | {"checkpoint.every": "never"}])
def test_validate_takes_a_run_folder(work, options):
    run = work.fit(options | {"data.val_size": 3})
    moved = run.rename(work.path / "moved")
    assert float(work.ltune("validate", moved).split()[1]) == pytest.approx(column(moved, "val/loss")[-1], abs=1e-5)
    work.write("train.jsonl", sums(11))
    assert "has changed since the run" in work.refused("validate", moved)
    assert "val/loss" in work.ltune("validate", moved, "--data.val", "train.jsonl")
