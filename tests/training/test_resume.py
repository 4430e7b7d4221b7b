"""A run that was stopped ends bit for bit where it would have."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from ltune.errors import Stopped
from tests.support.callbacks import named
from tests.support.models import TEMPLATE, tiny
from tests.support.runs import FULL, assert_same_run, column, saved_config, slow, sums, weights

EVERY_STEP = {"checkpoint.every": 1, "checkpoint.keep": 99, "trainer.max_epochs": 2, "model.lora": {"dropout": 0.2}}
MIXED = {"data.train": [{"path": "train.jsonl", "fraction": 1.5}, {"path": "text.jsonl", "max_examples": 2}]}
PACKED = MIXED | {"data.packing": True, "data.cutoff_len": 64, "data.global_batch_size": 5}
CASES = {
    "validation": {"data.val": "train.jsonl", "data.max_val_examples": 1, "trainer.val_check_interval": 2},
    "steps": {"data.val_size": 1, "trainer.max_epochs": None, "trainer.max_steps": 7},
    "accumulation": {"data.global_batch_size": 2, "trainer.accumulate_grad_batches": 2, "data.micro_batch_size": 1},
    "limit": {"trainer.limit_train_batches": 2, "model.dtype": "float16"},
    "packing": PACKED,
    "stream": PACKED
    | {"data.streaming": True, "data.shuffle_buffer": 7, "trainer.max_steps": 99, "data.val": "text.jsonl"},
    "8-bit": FULL | {"optimizer.name": "adamw_8bit", "model.name_or_path": str(tiny("gpt2", attn_pdrop=0.1))},
}


def stop(work, options, step, *flags, name="run", signal="SIGTERM"):
    with pytest.raises(Stopped) as caught:
        work.fit(options | named("Signal", step=step, name=signal), *flags, name=name)
    return caught.value.code


@pytest.mark.parametrize("case", ["validation", "stream", "8-bit", *slow("steps", "accumulation", "limit", "packing")])
def test_from_every_step(work, case):
    work.write("text.jsonl", [{"text": "Hello there! " * n} for n in (5, 9, 20)])
    options = EVERY_STEP | CASES[case]
    unbroken = work.fit(options, name="unbroken")
    assert set(column(unbroken, "epoch")) >= {0, 1}
    for checkpoint in sorted(unbroken.glob("checkpoints/step-*")):
        resumed = shutil.copytree(unbroken, work.path / checkpoint.stem)
        work.fit(options, "--ckpt_path", resumed / "checkpoints" / checkpoint.name, name=resumed.name)
        assert_same_run(resumed, unbroken)


def test_signals_save_and_two_resumes_make_one_run(work):
    options = {
        "trainer.max_epochs": 2,
        "model.lora": {"dropout": 0.2},
        "data.val": "train.jsonl",
        "checkpoint.every": 100,
    }
    assert stop(work, options, 2, "--ckpt_path", "last") == 143
    assert "starts afresh" in work.stderr
    assert f"ltune fit --config {work.path}/run/config.yaml --ckpt_path last" in work.stderr
    assert stop(work, options, 3, "--ckpt_path", "last", signal="SIGINT") == 130
    assert column(work.path / "run", "step") == [1, 2, 3]
    work.ltune("fit", "--config", "run/config.yaml", "--ckpt_path", "last")
    assert "before" in work.ltune("fit", "--config", "run/config.yaml", "--ckpt_path", "last")
    assert_same_run(work.path / "run", work.fit(options, name="unbroken"))


def test_a_folder_that_holds_a_run_is_refused(work):
    run = work.fit()
    assert "already holds a run" in work.fit_error()
    assert "holds another run" in work.fit_error(None, "--ckpt_path", work.fit(name="other") / "checkpoints/last.ckpt")
    assert column(run, "step") == [1, 2, 3]


def test_a_new_rate_and_more_epochs_are_applied_and_reported(work):
    options = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0}
    run = work.fit(options)
    work.fit(options, "--ckpt_path", "last", "--optimizer.lr", 0.5, "--trainer.max_epochs", 2)
    assert column(run, "lr") == [0.01] * 3 + [0.5] * 3
    assert "optimizer.lr: 0.01 -> 0.5" in work.stderr
    assert "trainer.max_epochs: null -> 2" in work.stderr
    assert torch.load(run / "checkpoints/last.ckpt")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.5


def test_what_would_make_it_another_run_is_refused_by_name(work):
    run = work.fit()
    config = (run / "config.yaml").read_text()
    changes = {
        "model.name_or_path": str(tiny(initializer_range=0.2)),
        "model.lora.r": 8,
        "model.quantization.type": "fp4",
        "data.system_prompt": "S",
        "data.global_batch_size": 2,
        "data.seed": 7,
        "optimizer.name": "sgd",
    }
    for key, value in changes.items():
        message = work.fit_error({key: value}, "--ckpt_path", "last")
        assert f"\n  {key}: " in message
        assert f"--model.adapter.name_or_path {run}/adapter" in message
    work.write("train.jsonl", sums(11))
    assert "data.train: its contents" in work.fit_error(None, "--ckpt_path", "last")
    assert (run / "config.yaml").read_text() == config


def test_moved_data_and_a_moved_base_are_no_change(work):
    work.fit()
    moved = {
        "data.train": work.write("moved.jsonl", sums(10)),
        "model.name_or_path": str(shutil.copytree(tiny(), work.path / "base")),
    }
    assert len(column(work.fit(moved | {"trainer.max_epochs": 2}, "--ckpt_path", "last"), "step")) == 6


def test_the_templates_date_stays_that_of_the_first_day(work):
    options = {"tokenizer.chat_template": "{{ strftime_now('%Y') }}" + TEMPLATE}
    work.fit(options | {"tokenizer.template_date": "2001-02-03"})
    run = work.fit(options | {"trainer.max_epochs": 2}, "--ckpt_path", "last")
    assert saved_config(run)["tokenizer.template_date"] == "2001-02-03"


def test_auto_choices_are_reused(work, monkeypatch):
    work.fit()
    monkeypatch.setattr("ltune.model.host_memory.free", lambda: 0)
    work.fit({"trainer.max_epochs": 2}, "--ckpt_path", "last")
    assert "gradient checkpointing" not in work.stderr
    work.fit(name="cramped")
    assert "gradient checkpointing" in work.stderr


def test_checkpoints_are_small_versioned_and_pruned(work):
    run = work.fit({"checkpoint.every": 2, "trainer.max_steps": 7})
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        "last.ckpt",
        "step-000006.ckpt",
        "step-000007.ckpt",
    ]
    checkpoint = torch.load(run / "checkpoints/last.ckpt", weights_only=True)
    assert (checkpoint["global_step"], checkpoint["ltune"]["format_version"]) == (7, 2)
    assert all("lora_" in name for name in checkpoint["state_dict"])
    assert not (work.fit({"checkpoint.every": "never"}, name="never") / "checkpoints").exists()


def test_the_best_step_is_shipped_also_after_a_resume(work):
    work.write("val.jsonl", [{"prompt": "Hello", "response": "ZQXJ ZQXJ"}])
    options = {
        "data.val": "val.jsonl",
        "trainer.val_check_interval": 1,
        "export.weights": "best",
        "optimizer.warmup_steps": 1,
        "optimizer.warmup_from_zero": True,
        "checkpoint.keep": 1,
        "trainer.max_epochs": 3,
    }
    stop(work, options, 7)
    run = work.fit(options, "--ckpt_path", "last")
    losses = column(run, "val/loss")
    best = losses.index(min(losses)) + 1
    assert best < 7
    assert f"(step {best})" in work.stdout
    expected = {name.replace(".default", ""): tensor for name, tensor in weights(run, f"step-{best:06d}.ckpt").items()}
    torch.testing.assert_close(load_file(run / "adapter/adapter_model.safetensors"), expected)
    harder = work.write("harder.jsonl", [{"prompt": "Hello", "response": "ZQXJ" * 20}])
    work.fit(options | {"data.val": harder, "trainer.max_steps": 10, "trainer.max_epochs": 4}, "--ckpt_path", "last")
    assert "(step 10)" in work.stdout


def test_validate_reads_a_checkpoint(work):
    run = work.fit({"data.val_size": 3})
    output = work.ltune("validate", "--config", run / "config.yaml", "--ckpt_path", "last")
    assert float(output.split()[1]) == pytest.approx(column(run, "val/loss")[-1], abs=1e-5)
