"""A run folder, opened without torch, and the files of earlier releases."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import ltune
from ltune.model.weights import as_tensors, digest_of
from ltune.run import migrations
from ltune.run.tensors import read_safetensors, read_torch_file
from tests.support.runs import assert_same_run, column, weights

TENSORS = {
    "float": torch.arange(6.0).view(2, 3),
    "half": torch.arange(4.0).half(),
    "brain": torch.arange(12.0).bfloat16()[3:9],
    "turned": torch.arange(6).view(2, 3).T,
    "scalar": torch.tensor(2.5),
}


def test_stored_tensors_are_read_as_torch_reads_them(tmp_path):
    torch.save(TENSORS, tmp_path / "a.ckpt")
    save_file({name: tensor.contiguous() for name, tensor in TENSORS.items()}, tmp_path / "a.safetensors")
    for stored in (read_torch_file(tmp_path / "a.ckpt"), read_safetensors(tmp_path / "a.safetensors")):
        torch.testing.assert_close(as_tensors(stored), TENSORS, rtol=0, atol=0)


def test_reading_a_checkpoint_runs_none_of_its_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"step": 3, "object": Maker()}, tmp_path / "a.ckpt")
    assert read_torch_file(tmp_path / "a.ckpt")["step"] == 3
    assert not (tmp_path / "made").exists()


def test_a_run_is_immutable_and_needs_no_torch(work):
    folder = work.fit()
    with pytest.raises(dataclasses.FrozenInstanceError):
        ltune.Run(folder).snapshot = None
    code = (
        "import sys, ltune; runs = ltune.Run('run'), ltune.Run('run', step=3)\n"
        "print(*(part for run in runs for part in (run.step, run.digest)), 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert printed == ["3", digest_of(weights(folder).values())] * 2 + ["False"]


@pytest.mark.parametrize(
    ("then", "now"),
    [
        ({"data": {"rules": "auto"}, "optimizer": {"lr": None}}, {"data": {}, "optimizer": {"lr": "auto"}}),
        ({"optimizer": {"warmup_from_zero": "auto"}}, {"optimizer": {"warmup_from_zero": False}}),
        (
            {"optimizer": {"warmup_from_zero": "auto", "warmup_ratio": 0.1}},
            {"optimizer": {"warmup_from_zero": True, "warmup_ratio": 0.1}},
        ),
        (
            {"data": {"rules": 1, "columns": {"prompt": r"C:\new {a}"}}},
            {"data": {"columns": {"prompt": r"C:\\new {a}"}}},
        ),
    ],
)
def test_an_earlier_config_keeps_its_meaning(then, now):
    assert migrations.config(then) == now


def test_ltunes_hooks_run_once_however_they_are_overridden(work):
    work.plug("""
        class Quiet(ltune.Module):
            def setup(self, stage):
                print("layers", len(self.network.layers))
            def on_before_optimizer_step(self, optimizer):
                self.log("seen", self.learner.gradient_norm())

        class Calling(Quiet):
            def on_before_optimizer_step(self, optimizer):
                super().on_before_optimizer_step(optimizer)
                ltune.Module.on_before_optimizer_step(self, optimizer)
                self.log("after", self.learner.gradient_norm())
    """)
    options = {"trainer.gradient_clip_val": 1e-3}
    run = work.fit(options | {"module": "mine.Calling"})
    assert "layers 2" in work.stdout
    assert column(run, "seen") == column(run, "after") == column(run, "grad_norm")
    assert_same_run(run, work.fit(options, name="plain"))
