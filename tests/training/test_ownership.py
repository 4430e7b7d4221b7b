"""Nothing of the user's is lost, a run is its folder, and a score belongs to the weights that earned it."""

import json
import os
import shutil
import stat

import lightning
import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import ltune
from ltune.config.files import parse_config
from tests.support.hub import TOKEN
from tests.support.models import tiny
from tests.support.runs import FULL, assert_same_run, column, sums

EVALUATE = ("--json", "--max_new_tokens", 1)


@pytest.fixture(autouse=True)
def short_answers(monkeypatch):
    monkeypatch.setattr("ltune.export.merge._STOP_TOKENS", 2)
    monkeypatch.setattr("ltune.training.callbacks.preview._MAX_TOKENS", 2)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def test_no_command_replaces_an_input_a_run_or_a_users_file(work):
    shutil.copytree(tiny(), "base")
    shutil.copytree(tiny(), "other")
    for name in ("notes.txt", "theirs.gguf", "site/tokenizer/mine.txt"):
        work.write(name, "mine")
    options = {"model.name_or_path": "base", "data.val_size": 2}
    run, config = work.fit(options), work.config(options)
    work.ltune("inspect", "--config", config, "--dump", "dump.jsonl")
    work.ltune("evaluate", run, *EVALUATE)
    work.arguments(None, name="site")
    before = contents(work.path)
    for place in ("base", "other", ".", "run", "run/adapter", "run/checkpoints", "notes.txt", "train.jsonl"):
        assert "Choose another" in work.refused("export", run, "--format", "merged", "--output", place, "--overwrite")
    assert "not an earlier" in work.refused("export", run, "--format", "gguf", "--output", "theirs.gguf", "--overwrite")
    for place in ("train.jsonl", "notes.txt", config):
        assert "would replace" in work.refused("inspect", "--config", config, "--dump", place)
        assert "would replace" in work.refused("generate", run, "--input", "train.jsonl", "--output", place)
    assert "an input" in work.refused(
        "inspect", "--config", config, "--data.train", "dump.jsonl", "--dump", "dump.jsonl"
    )
    assert "a copy" in work.refused("evaluate", run, "--data", "run/predictions.jsonl")
    assert "tokenizer is not a run's" in work.fit_error(name="site")
    assert contents(work.path) == before


def test_a_users_files_and_edits_outlive_every_rewrite(work):
    options = {"data.val_size": 2, "export.merge": True}
    work.write("run/config.yaml", "# my own")
    run = work.fit(options)
    assert (run / "config.edited.yaml").read_text() == "# my own"
    for export in ("adapter", "merged"):
        work.write(f"run/{export}/README.md", "My card")
        work.write(f"run/{export}/notes/plan.txt", "mine")
    work.write("run/checkpoints/step-2.ckpt", "my copy")
    work.ltune("evaluate", run, *EVALUATE)
    assert (run / "adapter/README.md").read_text() == "My card"
    assert "has been edited" in work.stderr
    work.fit(options | {"trainer.max_epochs": 3}, "--ckpt_path", "last")
    for export in ("adapter", "merged"):
        assert (run / export / "README.edited.md").read_text() == "My card"
        assert (run / export / "notes/plan.txt").read_text() == "mine"
        assert "after 6 updates" in (run / export / "README.md").read_text()
    assert (run / "checkpoints/step-2.ckpt").exists()
    os.umask(umask := os.umask(0))
    assert {stat.S_IMODE(path.stat().st_mode) for path in run.rglob("*.safetensors")} == {0o666 & ~umask}


def test_a_run_is_the_folder_that_holds_it(work):
    original = work.fit()
    before, copy = contents(original), shutil.copytree(original, work.path / "copy")
    work.ltune("fit", "--config", "copy/config.yaml", "--ckpt_path", "last", "--trainer.max_epochs", 2)
    moved = copy.rename("moved")
    work.ltune("fit", "--config", "moved/config.yaml", "--ckpt_path", "last", "--trainer.max_epochs", 3)
    assert column(moved, "step") == list(range(1, 10))
    assert ltune.read_config("moved/config.yaml").output_dir == str(work.path / "moved")
    assert not copy.exists()
    assert contents(original) == before
    shutil.rmtree(original / "checkpoints")
    assert "finished run, and no checkpoint" in work.fit_error(None, "--ckpt_path", "last")


def test_scores_stay_with_the_weights_that_earned_them(work):
    options = {"data.val_size": 2, "checkpoint.every": 1}
    run = work.fit(options | {"export.merge": True})
    work.ltune("evaluate", run, *EVALUATE)
    pages = [run / "adapter/README.md", run / "report.html"]
    assert all("Exact match" in page.read_text() for page in pages)
    assert "On rows that were held out of `train.jsonl`" in pages[0].read_text()
    work.fit(options | {"optimizer.lr": 0.05}, "--ckpt_path", run / "checkpoints/step-000001.ckpt")
    assert "holds earlier weights" in work.stderr
    assert not any("Exact match" in page.read_text() for page in pages)


def test_a_refused_resume_changes_nothing_and_new_validation_data_gets_no_old_scores(work):
    run = work.fit(options := {"data.val": "train.jsonl", "checkpoint.every": 1})
    work.write("run/merged/mine.txt", "mine")
    before = contents(run)
    earlier = ("--ckpt_path", run / "checkpoints/step-000002.ckpt")
    assert "export.merge could not" in work.fit_error(options | {"export.merge": True}, *earlier)
    assert contents(run) == before
    work.fit(options | {"data.val": work.write("other.jsonl", sums(2))}, *earlier)
    assert "On `other.jsonl`:\n\n| Validation | after step 3 |" in (run / "adapter/README.md").read_text()


def test_a_trial_run_leaves_and_pushes_nothing(work, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    run = work.fit({"trainer.fast_dev_run": True, "export.repo_id": "me/tuned", "data.val_size": 2})
    assert "nothing is kept" in work.stderr
    assert not run.exists()
    assert not hub.repos


def test_a_run_of_one_update_learns(work):
    run = work.fit({"data.train": work.write("a.jsonl", sums(4))})
    assert column(run, "lr") == [0.01]
    assert all(tensor.any() for tensor in load_file(run / "adapter/adapter_model.safetensors").values())


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer.lr": 0},
        {"trainer.max_steps": 0},
        {"trainer.max_epochs": 0},
        {"trainer.limit_train_batches": 0},
        {"trainer.max_steps": 1, "optimizer.warmup_steps": 5, "optimizer.warmup_from_zero": True},
    ],
)
def test_settings_that_cannot_learn_are_said_up_front(work, options):
    assert "nothing can be learnt" in work.fit_error(options)
    assert "nothing can be learnt" in work.inspect(options)["warnings"][-1]
    assert not (work.path / "run").exists()


def test_a_run_keeps_the_adapter_that_it_started_from(work):
    first = work.fit(name="first")
    options = {"model.adapter": {"name_or_path": "first/adapter", "merge": True}, "checkpoint.every": 1}
    options |= {
        "data.train": work.write("b.jsonl", sums(18)[10:]),
        "data.val": "train.jsonl",
        "data.system_prompt": "S",
    }
    second = work.fit(options, name="second")
    assert "10 of 10 validation examples are also in the training set, or in that of the run" in work.stderr
    assert "started from the adapter `first/adapter`" in (second / "adapter/README.md").read_text()
    old = shutil.copytree(second, work.path / "old", ignore=shutil.ignore_patterns("parent"))
    (old / "run.json").write_text(json.dumps(json.loads((old / "run.json").read_text()) | {"format_version": 1}))
    work.fit({"trainer.max_epochs": 2}, "--ckpt_path", "last", name="first")
    assert "no longer the adapter that this run started from" in work.refused("evaluate", old)
    first.rename("renamed")
    scores = json.loads(work.ltune("evaluate", second, *EVALUATE))
    assert scores["tuned"]["loss"] == pytest.approx(column(second, "val/loss")[-1], rel=1e-5)
    assert scores["trained_on"] == 10
    (work.path / "link").symlink_to(work.path)
    work.ltune("fit", "--config", "second.yaml", "--output_dir", "link/second", "--ckpt_path", "last")
    copy = shutil.copytree(second, work.path / "copy")
    work.ltune("fit", "--config", "copy/config.yaml", "--ckpt_path", "copy/checkpoints/step-000001.ckpt")
    assert_same_run(copy, second)


def test_outside_a_step_the_model_is_a_plain_peft_model(work):
    config = parse_config(work.values({"model.gradient_checkpointing": True, "model.quantization": None}))
    module, ids = ltune.Module(config), torch.arange(5, 15)[None]

    class Sample(lightning.Callback):
        def on_train_batch_end(self, *_):
            with module.network.model.disable_adapter():
                torch.testing.assert_close(module.network.model(ids).logits, base(ids).logits)

    base = AutoModelForCausalLM.from_pretrained(tiny())
    trainer = lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, callbacks=Sample()
    )
    trainer.fit(module, datamodule=ltune.DataModule(config))
    assert "flatten" in module.network.speed_ups
    module.network.model.save_pretrained("adapter")
    plain = peft.PeftModel.from_pretrained(base, "adapter")
    assert torch.equal(module.network.model.generate(ids, max_new_tokens=8), plain.generate(ids, max_new_tokens=8))


@pytest.mark.parametrize("options", [{"export.merge": True}, FULL])
def test_settings_that_transformers_would_not_save_do_not_end_a_run(work, options):
    shutil.copytree(tiny(), "base")
    work.write("base/generation_config.json", '{"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": 4}')
    run = work.fit(options | {"model.name_or_path": "base", "trainer.max_steps": 1})
    saved = [json.loads(path.read_text()) for path in run.glob("*/generation_config.json")]
    assert {(settings.get("temperature"), settings["repetition_penalty"]) for settings in saved} == {(None, 1.1)}


def test_a_pissa_adapter_over_quantized_weights_must_be_merged(work):
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights="pissa")
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(tiny()), settings).save_pretrained("pissa")
    options = {"model.adapter.name_or_path": "pissa", "trainer.max_steps": 1}
    assert "model.adapter.merge" in work.fit_error(options)
    assert column(work.fit(options | {"model.adapter.merge": True}), "step") == [1]


def test_a_stream_that_breaks_saves_first(work):
    options = {"data.streaming": True, "data.shuffle_buffer": 8, "trainer.max_steps": 5, "data.shuffle": False}
    options["data.train"] = work.write("a.jsonl", [*sums(17), {"prompt": "no answer"}, *sums(9)])
    message = work.fit_error(options)
    assert "a.jsonl:18" in message
    assert "Step 3 is saved" in message
    options["data.on_error"] = "skip"
    assert_same_run(work.fit(options, "--ckpt_path", "last"), work.fit(options, name="unbroken"))


def test_the_access_check_outlasts_a_busy_hub(work, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("time.sleep", lambda _: setattr(hub, "failing", ()))
    hub.add_folder("me/base", tiny(), private=True)
    hub.failing = ("/repos/create",)
    work.fit({"export.repo_id": "me/tuned", "trainer.max_steps": 1})
    assert "Trying again" in work.stderr
    assert "adapter_model.safetensors" in hub.find("me/tuned", "main").files
    assert "starts from" in work.fit_error({"model.name_or_path": "me/base", "export.repo_id": "me/base"}, name="b")
