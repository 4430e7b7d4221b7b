"""Whatever a user does to a config or to a run folder, the command works, or names the key or the file."""

import csv
import errno
import inspect
import io
import random
import shutil
import subprocess
import sys

import lightning
import pytest
import yaml

from ltune.cli.keys import KEYS, trainer_keys
from ltune.cli.main import COMMANDS
from ltune.errors import UserError
from tests.support.models import tiny
from tests.support.runs import Workspace, column, saved_config

VALUES = [None, 0, -1, 0.5, "", "nonsense", True, [], ["x"], {"x": 1}, float("nan")]
KEY_EDITS = [(key, value) for key in [*KEYS, *trainer_keys(), "trainer"] for value in VALUES]
FILES = [
    *("config.yaml", "run.json", "metrics.csv", "prompts.npy", "evaluation.json", "predictions.jsonl", "report.html"),
    *("checkpoints/last.ckpt", "checkpoints/step-000001.ckpt"),
    *(f"tokenizer/{name}" for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")),
    *(f"{folder}/adapter_{name}" for folder in ("adapter", "parent") for name in ("config.json", "model.safetensors")),
    *("adapter/README.md", "adapter/ltune.json", "parent/prompts.npy"),
]
DAMAGES = {
    "deleted": None,
    "emptied": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "replaced": lambda content: b'["\xff"]\n1\n',
    "notepad": lambda content: b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"),
}
FILE_EDITS = [(name, damage) for name in FILES for damage in DAMAGES]


def mostly_slow(cases, count):
    """A seeded few run every time."""
    quick = set(random.Random(0).sample(range(len(cases)), count))
    return [pytest.param(*case, marks=() if n in quick else pytest.mark.slow) for n, case in enumerate(cases)]


def complaint(work, *arguments):
    try:
        work.ltune(*arguments)
    except UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(("key", "value"), mostly_slow(KEY_EDITS, 25), ids=str)
def test_any_value_of_any_key(work, key, value):
    values = work.values({"data.val_size": 1, "trainer.max_steps": 1, "data.global_batch_size": 1, "output_dir": "run"})
    *sections, leaf = key.split(".")
    section = values
    for name in sections:
        section = section.setdefault(name, {})
    section[leaf] = value
    message = complaint(work, "fit", "--config", work.write("edited.yaml", yaml.safe_dump(values)))
    is_a_conflict = "nothing can be learnt" in str(message) or "cannot split a stream" in str(message)
    assert message is None or leaf in message or "adapter" in sections or is_a_conflict, message
    assert "functools" not in str(message)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("finished"))
    first = work.fit({"trainer.max_steps": 1}, name="first")
    run = work.fit({"trainer.max_steps": 1, "data.val_size": 1, "model.adapter.name_or_path": str(first / "adapter")})
    work.ltune("evaluate", run, "--max_new_tokens", 1)
    return run


@pytest.mark.parametrize(("name", "damage"), mostly_slow(FILE_EDITS, 6))
def test_any_damage_to_any_file_of_a_run(work, finished, name, damage):
    path = shutil.copytree(finished, work.path / "run") / name
    path.write_bytes(DAMAGES[damage](path.read_bytes())) if DAMAGES[damage] else path.unlink()
    resume = ["fit", "--config", "run/config.yaml", "--ckpt_path", "last", "--trainer.max_steps", 2]
    for command in (["evaluate", "run", "--max_new_tokens", 1], resume):
        message = complaint(work, *command)
        clues = (name.partition("/")[0], path.name, *["model.name_or_path"] * (name == "config.yaml"))
        assert message is None or any(clue in message for clue in clues), message


def test_an_empty_section_means_the_defaults(work):
    sections = "".join(f"{name}:\n  # nothing yet\n" for name in ("trainer", "optimizer", "tokenizer", "export"))
    text = f"{sections}data: {{train: train.jsonl}}\nmodel:\n  name_or_path: {tiny()}\n  lora:\n  quantization:\n"
    work.ltune("fit", "--config", work.write("a.yaml", text), "--output_dir", "run", "--trainer.accelerator", "cpu")
    saved = saved_config(work.path / "run")
    assert (saved["model.lora.r"], saved["model.quantization.type"], saved["optimizer.lr"]) == (16, "nf4", 2e-4)


@pytest.mark.parametrize(("separator", "point"), [(",", "."), (";", ",")])
def test_metrics_that_a_spreadsheet_saved_again_are_read(work, finished, separator, point):
    run, text = shutil.copytree(finished, work.path / "run"), io.StringIO()
    rows = csv.reader((run / "metrics.csv").read_text().replace("e-", "E-").splitlines())
    csv.writer(text, delimiter=separator).writerows([cell.replace(".", point) for cell in row] for row in rows)
    work.write("run/metrics.csv", text.getvalue().encode("utf-8-sig"))
    work.ltune("fit", "--config", "run/config.yaml", "--ckpt_path", "last", "--trainer.max_steps", 2)
    assert column(run, "train/loss")[:1] == column(finished, "train/loss")
    assert column(run, "step") == [1, 2]


def test_the_scores_of_a_read_only_run_are_printed(work, finished, monkeypatch):
    def forbidden(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("ltune.atomic._sync", forbidden)
    assert "Perplexity" in work.ltune("evaluate", finished, "--max_new_tokens", 1)
    assert "The scores are not saved" in work.stderr


def test_escape_codes_in_data_never_reach_the_terminal(work):
    code = "\x1b]0;title\x07\x9b2J"
    rows = [{"prompt": f"{code}{n}", "response": code, code: 1} for n in range(6)] + [{"prompt": "Q", code: code}]
    options = {"data.train": work.write("a.jsonl", rows), "data.on_error": "skip", "data.val_size": 1}
    for command in (["inspect", "--config", work.config(options)], work.arguments(options), ["evaluate", "run"]):
        assert not set(code) & set("\x1b\x07\x9b") & set(work.ltune(*command) + work.stderr), command


def test_a_mistyped_flag_is_refused_without_importing_torch():
    program = """
import sys
from ltune.cli.main import COMMANDS, UserError, run
for name in COMMANDS:
    try:
        run([name, "--trainer.max_epoch", "1"])
    except UserError:
        print(name, "torch" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.split()[1::2] == ["False"] * len(COMMANDS)
    assert list(trainer_keys()) == [f"trainer.{name}" for name in inspect.signature(lightning.Trainer).parameters]
