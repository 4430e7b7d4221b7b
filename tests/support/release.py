"""What a release writes, kept for later ones to open. `python -m tests.support.release` adds this version's folder."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import ltune
from tests.support.models import tiny
from tests.support.runs import Workspace, sums

RELEASES = Path(__file__).parents[1] / "releases"
WRITTEN_IN = Path("/tmp/ltune-release")
"""A run holds absolute paths, so it is made in a place that belongs to nobody."""

CONFIG = """\
model:
  name_or_path: base
  lora: {r: 2, alpha: 8}
data:
  train: train.jsonl
  val_size: 2
  system_prompt: Add.
  global_batch_size: 4
optimizer: {lr: 1e-2}
checkpoint: {every: 4}
trainer: {max_epochs: 2, accelerator: cpu, logger: false}
"""


def main():
    WRITTEN_IN.mkdir()
    work = Workspace(WRITTEN_IN)
    with tempfile.TemporaryDirectory() as os.environ["HF_HOME"], contextlib.chdir(WRITTEN_IN):
        shutil.copytree(tiny(num_hidden_layers=1, tie_word_embeddings=True), "base")
        work.write("train.jsonl", sums(14))
        work.write("config.yaml", CONFIG)
        work.ltune("fit", "--config", "config.yaml", "--output_dir", "run")
        work.ltune("evaluate", "run")
    (WRITTEN_IN / "run/.lock").unlink(missing_ok=True)
    shutil.copytree(WRITTEN_IN, RELEASES / ltune.__version__)
    shutil.rmtree(WRITTEN_IN)


if __name__ == "__main__":
    main()
