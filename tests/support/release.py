"""What a release writes, kept for later ones to open. `python -m tests.support.release` adds this version's folder."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import ltune
from tests.support.models import tiny
from tests.support.runs import Workspace, pairs, sums

RELEASES = Path(__file__).parents[1] / "releases"
WRITTEN_IN = Path("/tmp/ltune-release")
"""A run holds absolute paths, so it is made in a place that belongs to nobody."""

CONFIG = """\
model:
  name_or_path: base
  lora: {r: 2, alpha: 8}
data:
  train: train.jsonl
  val_size: 4
  system_prompt: Add.
  global_batch_size: 4
optimizer: {lr: 1e-2}
checkpoint: {every: 4}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
"""
DPO = """\
model:
  name_or_path: base
  lora: {r: 2, alpha: 8}
  adapter: run/adapter
objective: dpo
data:
  train: pairs.jsonl
  val_size: 2
  system_prompt: Add.
  global_batch_size: 4
optimizer: {lr: 1e-4}
checkpoint: {every: 4}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
"""


def write(work):
    """Every row of train.jsonl is there twice, so that it shows how `val_size` parts them."""
    shutil.copytree(tiny(num_hidden_layers=1, tie_word_embeddings=True), "base")
    work.write("train.jsonl", sums(8) * 2)
    work.write("pairs.jsonl", pairs(14))
    for run, name, config in (("run", "config.yaml", CONFIG), ("dpo", "dpo.yaml", DPO)):
        work.ltune("fit", "--config", work.write(name, config), "--output_dir", run)
        work.ltune("evaluate", run)


def main(write=write, name=ltune.__version__):
    WRITTEN_IN.mkdir()
    with tempfile.TemporaryDirectory() as os.environ["HF_HOME"], contextlib.chdir(WRITTEN_IN):
        write(Workspace(WRITTEN_IN))
    shutil.copytree(WRITTEN_IN, RELEASES / name, ignore=shutil.ignore_patterns(".*"))
    shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main()
