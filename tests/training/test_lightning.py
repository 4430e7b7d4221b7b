"""What a user of Lightning expects to work."""

import json
import os
import shutil
import sys
from pathlib import Path

import lightning
import nbclient
import nbformat
import pytest
import torch

import ltune
from examples.training import Watched
from ltune.loading.networks import load_network
from tests.support.callbacks import named
from tests.support.runs import assert_same_run, column, saved_config, weights

VAL = {"data.val": "train.jsonl", "trainer.max_epochs": 2}


def callback(name, /, **arguments):
    return {"class_path": name, "init_args": arguments}


def test_hooks_need_no_super_and_what_they_log_is_kept(work):
    work.plug(
        """
        class Mine(ltune.Module):
            def setup(self, stage): assert self.network
            def configure_callbacks(self): return []
            def on_fit_start(self): ...
            def on_train_start(self): ...
            def on_validation_epoch_start(self): ...
            def on_save_checkpoint(self, checkpoint): checkpoint["mine"] = 1
            def on_before_optimizer_step(self, optimizer):
                gradients = [weight.grad for weight in self.network.trainable().values()]
                self.log("raw, unclipped", torch.nn.utils.get_total_norm(gradients))
            def training_step(self, batch, batch_idx):
                super().training_step(batch, batch_idx)
                self.log("train/rows", len(batch.examples), on_step=False, on_epoch=True)
            def on_train_batch_end(self, *_):
                if self.global_step % 2: self.log("odd", 1.0)
            def validation_step(self, batch, batch_idx):
                super().validation_step(batch, batch_idx)
                self.log("val/mine", -len(batch.examples) * (self.current_epoch + 1.0))
            def on_validation_epoch_end(self): ...
        """
    )
    keep = callback("ModelCheckpoint", monitor="val/mine", dirpath="kept", filename="{step}", save_weights_only=True)
    run = work.fit(VAL | {"module": "mine.Mine", "trainer.logger": "csv", "trainer.callbacks": [keep]})
    assert_same_run(run, work.fit(VAL, name="plain"))
    assert column(run, "raw, unclipped") == pytest.approx(column(run, "grad_norm"))
    assert min(column(run, "grad_norm")) > 1
    assert column(run, "odd") == [1, None] * 3
    assert column(run, "train/rows") == pytest.approx([None, None, 3.6] * 2)
    assert column(run, "val/mine") == pytest.approx([None, None, -3.6, None, None, -7.2])
    assert "val/mine" in (run / "lightning_logs/version_0/metrics.csv").read_text()
    assert "cutoff_len: 256" in (run / "lightning_logs/version_0/hparams.yaml").read_text()
    assert "<figcaption>mine" in (run / "report.html").read_text()
    assert [path.name for path in Path("kept").iterdir()] == ["step=6.ckpt"]


def test_a_scheduler_from_configure_optimizers_sets_the_rate_and_resumes(work):
    work.plug(
        """
        class Mine(ltune.Module):
            def configure_optimizers(self):
                optimizer = torch.optim.Adam((p for p in self.parameters() if p.requires_grad), lr=0.008)
                return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
        """
    )
    options = {"module": "mine.Mine", "trainer.max_epochs": 2}
    whole = work.fit(options, name="whole")
    assert column(whole, "lr") == [0.008] * 3 + [0.004] * 3
    with pytest.raises(SystemExit):
        work.fit(options | named("Signal", step=3))
    assert_same_run(work.fit(options, "--ckpt_path", "last"), whole)


def test_weights_outside_the_model_are_refused_rather_than_lost(work):
    work.plug("class Mine(ltune.Module):\n def setup(self, stage): self.head = torch.nn.Linear(1, 1)")
    assert "head.weight would train outside the model" in work.fit_error({"module": "mine.Mine"})


def test_load_from_checkpoint_gives_the_trained_model(work):
    first = work.fit({"trainer.max_steps": 1}, name="first")
    run = work.fit(VAL | {"module": callback("examples.training.Watched", momentum=0.5)}, "--model.adapter", first)
    assert saved_config(run)["model.adapter.name_or_path"] == str(first / "adapter")
    shutil.rmtree(first)
    module, ids = Watched.load_from_checkpoint(run / "checkpoints/last.ckpt"), torch.arange(5, 15)[None]
    assert module.hparams["momentum"] == 0.5
    assert torch.equal(module.network.model(ids).logits, load_network(ltune.Run(run)).model(ids).logits)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    module = ltune.Module.load_from_checkpoint(run / "checkpoints/last.ckpt")
    (scores,) = trainer.validate(module, datamodule=ltune.DataModule(module.config), verbose=False)
    assert scores["val/loss"] == pytest.approx(column(run, "val/loss")[-1])


def test_early_stopping_says_why_and_a_resume_needs_more_patience(work):
    def options(patience):
        stopper = callback("EarlyStopping", monitor="val/loss", min_delta=9, patience=patience)
        return VAL | {"trainer.max_epochs": 4, "trainer.callbacks": [stopper]}

    run = work.fit(options(1))
    assert "Stopped after step 6 of 12. EarlyStopping: Monitored metric val/loss did not improve" in work.stderr
    before = weights(run)
    work.fit(options(1), "--ckpt_path", "last")
    assert "This run has ended, so nothing more is trained" in work.stderr
    torch.testing.assert_close(weights(run), before, rtol=0, atol=0)
    assert column(work.fit(options(2), "--ckpt_path", "last"), "step")[-1] == 9


def test_max_time_says_why_and_a_resume_needs_more_time(work):
    options = {"trainer.max_time": {"microseconds": 1}}
    run = work.fit(options)
    assert "Stopped after step 1 of 3. trainer.max_time is up" in work.stderr
    work.ltune("fit", "--config", run / "config.yaml", "--ckpt_path", "last")
    assert "nothing more is trained. trainer.max_time is up" in work.stderr
    work.fit({"trainer.max_time": "00:01:00:00"}, "--ckpt_path", "last")
    assert column(run, "step") == [1, 2, 3]
    assert "jumps" not in work.stderr
    work.fit({"trainer.max_epochs": 2}, "--ckpt_path", "last")
    assert f"The learning rate jumps from {column(run, 'lr')[2]:.3g} to {column(run, 'lr')[3]:.3g}" in work.stderr


def test_real_loggers_a_rate_monitor_a_profiler_and_a_callback_of_the_working_directory(work, monkeypatch):
    import mlflow
    import wandb

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(work.path))
    settings = {"WANDB_MODE": "offline", "WANDB_CONSOLE": "off", "WANDB_ERROR_REPORTING": "false"}
    for name, value in (settings | {"MLFLOW_DISABLE_TELEMETRY": "true"}).items():
        monkeypatch.setenv(name, value)
    work.plug(
        "import lightning\nclass Seven(lightning.Callback):\n def on_train_batch_end(self, *_): self.log('seven', 7.0)"
    )
    profiler = callback("lightning.pytorch.profilers.SimpleProfiler", dirpath=".", filename="profile")
    options = {
        "trainer.callbacks": [callback("LearningRateMonitor", logging_interval="step"), callback("mine.Seven")],
        "trainer.profiler": profiler,
    }
    run = work.fit(options, "--trainer.logger", "[mlflow, wandb]")
    client = mlflow.MlflowClient(f"file:{run}/mlruns")
    (logged,) = client.search_runs([client.get_experiment_by_name("ltune").experiment_id])
    assert logged.data.params["config/optimizer/lr"] == "0.01"
    for theirs, ours in {"train/loss": "train/loss", "lr-AdamW/matrices": "lr", "seven": "seven"}.items():
        history = client.get_metric_history(logged.info.run_id, theirs)
        assert [point.value for point in history] == pytest.approx(column(run, ours)), ours
    assert wandb.run.id == json.loads((run / "run.json").read_text())["id"]
    assert wandb.run.config["config"]["data"]["cutoff_len"] == 256
    assert wandb.run.summary["train/loss"] == pytest.approx(column(run, "train/loss")[-1])
    wandb.finish()
    wandb.teardown()
    assert "training_step" in (work.path / "fit-profile.txt").read_text()


@pytest.mark.slow
def test_a_notebook_trains_twice_in_one_kernel_with_parts_from_its_cells(work, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    cells = [
        "import ltune, dataclasses\ndef shout(row): return row | {'response': row['response'].upper()}",
        f"config = ltune.read_config({work.config({'data.transform': '__main__.shout'})!r})",
        *(
            f"print(ltune.fit(dataclasses.replace(config, output_dir='{name}'), accelerator='cpu').step)"
            for name in "ab"
        ),
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    for cell in notebook.cells[2:]:
        assert "Training: 100%" in str(cell.outputs)
    assert_same_run(work.path / "a", work.path / "b")
