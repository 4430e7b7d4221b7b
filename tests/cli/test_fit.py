"""The command line, as a Lightning user expects it."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoTokenizer

from ltune.config.schema import flatten, keys
from ltune.training.callbacks import metrics, preview
from tests.support.models import tiny
from tests.support.runs import assert_same_run, column, saved_config, weights


def printed(work, *arguments):
    with pytest.raises(SystemExit):
        work.ltune("fit", *arguments)
    return work.stdout


def resolved(work, *arguments):
    return flatten(yaml.safe_load(printed(work, "--config", work.config(), *arguments, "--print_config")))


def test_help_and_version_do_not_import_torch():
    code = (
        "import atexit, sys; from ltune.cli.main import run; atexit.register(lambda: print('torch' in sys.modules)); "
        "run(['--help']); run(['--version']); run(['fit', '--help', 'trainer']); run(['fit', '--help'])"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "ltune 0." in output
    assert output.endswith("\nFalse\n")


def test_every_key_has_help(work):
    text = "".join(printed(work, "--help").split())
    for key in keys():
        assert key.help, key.name
        if not key.section:
            assert f"--{key.name}" in text
            assert "".join(key.help.split()) in text, key.name


def test_configs_and_overrides_apply_in_order(work):
    second = work.write("b.yaml", "model: {lora: {r: 4}, quantization: fp4}\noptimizer: {lr: 3e-5}")
    values = resolved(work, "--config", second, "--model.lora.alpha", "8", "--model.quantization.double_quant", "true")
    assert [
        values[f"model.{key}"] for key in ("lora.r", "lora.alpha", "quantization.type", "quantization.double_quant")
    ] == [4, 8, "fp4", True]
    assert (values["optimizer.lr"], values["data.global_batch_size"], values["trainer.gradient_clip_val"]) == (
        3e-5,
        4,
        1.0,
    )
    assert resolved(work, "--model.quantization", "none")["model.quantization"] is None
    assert resolved(work, "--model.quantization=int8")["model.quantization.type"] == "int8"
    assert resolved(work, "--model.revision", "1234567")["model.revision"] == "1234567"


def test_sources_are_replaced_whole(work):
    first = work.write("a.yaml", "data: {train: [{path: a.jsonl, fraction: 0.5}]}")
    assert resolved(work, "--config", first, "--data.train", "[{path: b.jsonl}]")["data.train"] == [{"path": "b.jsonl"}]
    assert resolved(work, "--config", first, "--data.train", "b.jsonl")["data.train"] == "b.jsonl"


def test_the_saved_config_repeats_the_run_from_anywhere(work, monkeypatch):
    run = work.fit({"data.train": "train.jsonl", "data.val_size": 2, "model.lora": {"dropout": 0.1}})
    assert saved_config(run)["data.train"] == str(work.path / "train.jsonl")
    monkeypatch.chdir(run)
    work.ltune("fit", "--config", "config.yaml", "--output_dir", "../again")
    assert_same_run(work.path / "again", run)


def test_what_a_run_prints_and_leaves(work):
    output = work.ltune("fit", "--config", work.config({"data.val_size": 2, "trainer.max_steps": 3}))
    (run,) = work.path.glob(f"runs/{tiny().name}-*")
    assert re.search(r"before +after step 3\nLoss", output)
    assert re.search(r"Prompt +What is.*\nExpected.*\nBefore.*\nAfter", output)
    assert str(run / "adapter") in output
    assert "10 read = 8 kept + 2 held out + 0 dropped" in work.stderr
    assert "3/3" in work.stderr
    assert {"config.yaml", "metrics.csv", "report.html", "checkpoints", "adapter"} <= {
        path.name for path in run.iterdir()
    }
    assert all(value > 0 for name in ("step_seconds", "peak_memory_bytes", "tokens") for value in column(run, name))


def test_the_sample_answers_are_no_part_of_an_updates_seconds(work, monkeypatch):
    clock, generate = SimpleNamespace(perf_counter=lambda: 0), preview.generate

    def for_an_hour(*arguments):
        clock.perf_counter = lambda: 3600
        return generate(*arguments)

    monkeypatch.setattr(metrics, "time", clock)
    monkeypatch.setattr(preview, "generate", for_an_hour)
    run = work.fit({"data.val_size": 2, "trainer.max_steps": 1})
    assert (clock.perf_counter(), column(run, "step_seconds")) == (3600, [0])


@pytest.mark.parametrize(("interval", "validated"), [(2, [2, 5, 7]), (4, [4, 7])])
def test_val_check_interval_counts_updates_and_the_last_step_is_validated(work, interval, validated):
    run = work.fit({"data.val": "train.jsonl", "trainer.val_check_interval": interval, "trainer.max_steps": 7})
    assert [step for step, loss in enumerate(column(run, "val/loss"), 1) if loss] == validated


def test_tensorboard_and_the_learning_rate_monitor_also_across_a_resume(work):
    logger = {"class_path": "TensorBoardLogger", "init_args": {"save_dir": "board", "version": 0}}
    options = {
        "data.val": "train.jsonl",
        "trainer.logger": logger,
        "trainer.callbacks": [{"class_path": "LearningRateMonitor", "init_args": {"logging_interval": "step"}}],
    }
    work.fit(options | {"trainer.max_steps": 3})
    run = work.fit(options | {"trainer.max_steps": 5}, "--ckpt_path", "last")
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(5))
    for tag, name in (("train/loss", "train/loss"), ("lr-AdamW/matrices", "lr")):
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(column(run, name))
    assert events.Scalars("val/loss")[-1].value == pytest.approx(column(run, "val/loss")[-1])


def test_early_stopping(work):
    callback = {"class_path": "EarlyStopping", "init_args": {"monitor": "val/loss", "patience": 1, "min_delta": 99}}
    run = work.fit({"data.val": "train.jsonl", "trainer.callbacks": [callback], "trainer.max_epochs": 9})
    assert len(column(run, "step")) == 6
    assert "(step 6)" in work.stdout


def test_clipping_by_value(work):
    options = {"optimizer.name": "sgd", "optimizer.lr": 1, "optimizer.warmup_steps": 0, "trainer.max_steps": 1}

    run = work.fit(options | {"trainer.gradient_clip_algorithm": "value", "trainer.gradient_clip_val": 1e-4})
    assert max(float(t.abs().max()) for name, t in weights(run).items() if "lora_B" in name) == pytest.approx(1e-4)


def test_tokenizer_options_are_saved_with_the_adapter(work):
    run = work.fit({"tokenizer.pad_token": "unk", "tokenizer.padding_side": "left", "tokenizer.use_fast": False})
    saved = AutoTokenizer.from_pretrained(run / "adapter")
    assert (saved.pad_token, saved.padding_side) == ("<unk>", "left")
    assert "no slow tokenizer" in work.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--optimizer.lrr 1", "unknown key optimizer.lrr. Did you mean optimizer.lr?"),
        ("--cutoff_len 1", "Did you mean data.cutoff_len?"),
        ("--model.lora.droput 1", "Did you mean model.lora.dropout?"),
        ("--trainer.max_step 1", "Did you mean trainer.max_steps?"),
        ("--lora_r 8", "Did you mean model.lora.r?"),
        ("--model.load_in_4bit true", "Did you mean model.quantization.type?"),
        ("--max_seq_length 8", "Did you mean data.cutoff_len?"),
        ("--hf_hub_token secret", "HF_TOKEN"),
        ("--config typo.yaml", "typo.yaml: unknown key data.shufle. Did you mean data.shuffle?"),
        ("--config absent.yaml", "Cannot read absent.yaml"),
        ("--config twice.yaml", "twice.yaml:2: this is not valid YAML: data is set twice"),
        ("--model.lora.r many", "model.lora.r must be an integer, not many"),
        ("--data.truncation middle", "data.truncation must be right | left | drop"),
        ("--model.quantization nf5", "nf4 | fp4 | int8"),
        ("--model.quantization 4", "must be nf4, fp4, int8 or none"),
        ("--config {model:", "not valid YAML"),
        ("--model.lora.r 0", "model.lora.r must be at least 1"),
        ("--model.lora null", "Quantized weights cannot be trained"),
        ("--model.from_scratch true", "Set model.lora, model.quantization and model.adapter to null"),
        (
            "--model.lora.target_modules [q_proj,qproj]",
            "nothing matches qproj. This model's linear layers are: down_proj",
        ),
        ("--model.lora.modules_to_save [mlp]", "is quantized"),
        ("--model.attention flash_attention_2", "flash_attention_2"),
        ("--model.dtype bfloat16 --trainer.precision 16-mixed", "Set only one"),
        ("--model.name_or_path team/absent", "no such path or Hub repository"),
        ("--model.name_or_path ./absent/folder/here", "no such path"),
        ("--model.speed.flatten false --model.speed.share_prefixes true", "needs model.speed.flatten"),
        ("--data.train trian.jsonl", "there is no file trian.jsonl. Did you mean train.jsonl?"),
        ('--data.train {"path":"train.jsonl","fraction":-1}', "must be a number from 0 up"),
        ("--data.val train.jsonl --data.val_size 2", "both set"),
        ("--data.columns.prompt prompt", "needs prompt and response"),
        ("--data.remove_stop_words true", "has no effect under objective: next_token"),
        ("--model.adapter.merge true", "model.adapter.name_or_path is required"),
        ("--trainer.max_steps many", "trainer.max_steps: Expected int. Got value: many"),
        ("--tokenizer.chat_template chatlm", "Did you mean chatml?"),
        ("--optimizer.schedule cosin", "Did you mean cosine?"),
        ("--optimizer.schedule cosine_with_min_lr", "optimizer.schedule_kwargs"),
        ("--export.weights best", "needs validation"),
        ("--export.readme notes.md", "cannot read the file notes.md"),
        ("--trainer.accelerator abacus", "trainer: "),
        ("--trainer.callbacks+=EarlyStopping --trainer.callbacks.monitor=val_loss", "monitors val_loss, but this run"),
    ],
)
def test_a_mistake_gets_a_short_error_before_weights_load(work, monkeypatch, flags, message):
    monkeypatch.setattr("ltune.model.network.load_base", None)
    work.write("typo.yaml", "data: {shufle: true}")
    work.write("twice.yaml", "data: {}\ndata: {}")
    error = work.fit_error(None, *flags.split())
    assert message in error
    assert len(error.splitlines()) <= 3
    assert not (work.path / "run").exists()


def test_a_missing_key_is_named(work):
    assert "data.train is required" in work.refused("fit", "--model.name_or_path", "m")


@pytest.mark.parametrize("lora", [{"dropout": 0.1}, {"use_dora": True}])
def test_what_peft_cannot_do_on_experts_is_refused_before_loading(work, monkeypatch, lora):
    monkeypatch.setattr("ltune.model.network.load_base", None)
    options = {
        "model.name_or_path": str(tiny("mixtral")),
        "model.lora": lora | {"target_modules": ["q_proj", "w1", "w3"]},
    }
    assert "mixture's experts" in work.fit_error(options)


def test_the_real_process_exits_2_without_a_traceback(work):
    process = work.start(*work.arguments({"data.train": "absent.jsonl"}))
    assert process.communicate(timeout=120) == (
        "",
        "Error: data.train: there is no file absent.jsonl. Did you mean train.jsonl?\n",
    )
    assert process.returncode == 2


def test_validation_can_count_across_epochs(work):
    options = {"data.val": "train.jsonl", "trainer.val_check_interval": 2, "trainer.check_val_every_n_epoch": None}
    losses = column(work.fit(options | {"trainer.max_epochs": 2}), "val/loss")
    assert [step for step, loss in enumerate(losses, 1) if loss] == [2, 4, 6]


def test_fit_from_python(work):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/python.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny())), names)
    assert names["run"].step == 2
    assert (names["run"].result / "adapter_model.safetensors").exists()


def test_a_model_that_does_not_fit_gets_a_short_error(work, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("ltune.model.network.load_base", too_large)
    assert "Out of memory. Set model.quantization" in work.fit_error()
