"""Whatever a user does to a config or to a run folder, the command works, or names the key or the file."""

import contextlib
import errno
import inspect
import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import yaml

import ltune
from ltune.cli.keys import KEYS, trainer_keys
from ltune.cli.main import COMMANDS
from ltune.errors import UserError
from tests.support.models import tiny
from tests.support.runs import Workspace, column, relative_error, saved_config, weights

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


def complaint(work, *arguments):
    try:
        work.ltune(*arguments)
    except UserError as error:
        return str(error)
    return None


def is_written_as(key, value, saved):
    """Whether the run's config has the value that was given: itself, or what is documented to stand for it."""
    if key not in saved:  # a section
        return value is None or all(f"{key}.{name}" in saved for name in value)
    if value in (None, "") and key in ("output_dir", "optimizer.lr"):  # the run writes down what they came to
        return bool(saved[key])
    spelled = yaml.safe_dump(value).splitlines()[0]  # a key that takes text takes any word as it was typed
    return saved[key] in (value, spelled, str(Path(spelled).absolute()))


@pytest.mark.slow
@pytest.mark.parametrize(("key", "value"), KEY_EDITS, ids=str)
def test_any_value_of_any_key(work, key, value):
    values = work.values({"data.val_size": 1, "trainer.max_steps": 1, "data.global_batch_size": 1, "output_dir": "run"})
    *sections, leaf = key.split(".")
    section = values
    for name in sections:
        section = section.setdefault(name, {})
    section[leaf] = value
    message = complaint(work, "fit", "--config", work.write("edited.yaml", yaml.safe_dump(values)))
    if message:
        is_a_conflict = "nothing can be learnt" in message or "cannot split a stream" in message
        assert leaf in message or "adapter" in sections or is_a_conflict, message
        assert "functools" not in message
    elif key == "trainer.fast_dev_run" and value:
        assert "nothing is kept" in work.stderr
    else:
        (run,) = (path.parent for path in work.path.rglob("run.json"))
        assert is_written_as(key, value, saved_config(run)), saved_config(run).get(key)
        assert ltune.Run(run).step == len(column(run, "train/loss")) > 0
        assert all(map(math.isfinite, column(run, "train/loss")))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("finished"))
    first = work.fit({"trainer.max_steps": 1}, name="first")
    run = work.fit({"trainer.max_steps": 1, "data.val_size": 1, "model.adapter.name_or_path": str(first / "adapter")})
    work.ltune("evaluate", run, "--max_new_tokens", 1)
    return run


EVALUATE = ["evaluate", "run", "--max_new_tokens", 1, "--json"]
RESUME = ["fit", "--config", "run/config.yaml", "--ckpt_path", "last", "--trainer.max_steps", 2]


@pytest.fixture(scope="module")
def undamaged(finished, tmp_path_factory):
    """The weights that a resume comes to."""
    with contextlib.chdir(folder := tmp_path_factory.mktemp("undamaged")):
        shutil.copytree(finished, "run")
        Workspace(folder).ltune(*RESUME)
    return weights(folder / "run")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "damage"), FILE_EDITS)
def test_any_damage_to_any_file_of_a_run(work, finished, undamaged, name, damage):
    """A command names the file, or else comes to what it would have without the damage."""
    path = shutil.copytree(finished, work.path / "run") / name
    path.write_bytes(DAMAGES[damage](path.read_bytes())) if DAMAGES[damage] else path.unlink()
    clues = (name.partition("/")[0], path.name, *(["model.name_or_path"] if name == "config.yaml" else []))
    if message := complaint(work, *EVALUATE):
        assert any(clue in message for clue in clues), message
    else:
        expected = json.loads((finished / "evaluation.json").read_text())["tuned"]["loss"]
        assert json.loads(work.stdout)["tuned"]["loss"] == pytest.approx(expected, rel=1e-5)
    if message := complaint(work, *RESUME):
        assert any(clue in message for clue in clues), message
    else:
        assert relative_error(weights(work.path / "run"), undamaged) == 0


@pytest.mark.parametrize("key", ["model.lora.alpha", "model.quantization.type"])
def test_a_bad_value_in_a_section_that_can_be_null_is_named_by_its_own_key(work, key):
    assert work.fit_error({key: "nonsense"}).startswith(f"{key} must be")


def test_an_empty_section_means_the_defaults(work):
    sections = "".join(f"{name}:\n  # nothing yet\n" for name in ("trainer", "optimizer", "tokenizer", "export"))
    text = f"{sections}data: {{train: train.jsonl}}\nmodel:\n  name_or_path: {tiny()}\n  lora:\n  quantization:\n"
    work.ltune("fit", "--config", work.write("a.yaml", text), "--output_dir", "run", "--trainer.accelerator", "cpu")
    saved = saved_config(work.path / "run")
    assert (saved["model.lora.r"], saved["model.quantization.type"], saved["optimizer.lr"]) == (16, "nf4", 0.00733)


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
from pathlib import Path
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
