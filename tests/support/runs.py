"""Running ltune as a user would, in this process, and reading what it leaves."""

import json
import logging
import shutil
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

from ltune.cli.main import run
from ltune.cli.parser import ConfigCLI
from ltune.config.files import parse_config
from ltune.config.schema import flatten, nest
from ltune.datamodule import DataModule
from ltune.errors import UserError
from ltune.reports.summary import spans
from ltune.run.metrics import read_metrics
from tests.support.models import tiny

SGD = {"optimizer.name": "sgd", "optimizer.lr": 0.1, "optimizer.warmup_steps": 0}
"""Adam would hide a wrongly scaled gradient."""
PLAIN = {
    f"model.speed.{speed_up}": False
    for speed_up in ("flatten", "share_prefixes", "fused_loss", "fused_lora", "compile")
}
FULL = {"model.lora": None, "model.quantization": None}


def build_parsers_once():
    """That takes longer than a tiny run does. A parser remembers --print_config, so such a one is not kept."""
    build, parsers = ConfigCLI.setup_parser, {}

    def reuse(cli, add_subcommands, main_kwargs, subparser_kwargs):
        key = None if "--print_config" in cli._arguments else main_kwargs["prog"]
        if not (key and key in parsers):
            build(cli, add_subcommands, main_kwargs, subparser_kwargs)
            parsers[key] = cli.parser
        cli.parser = parsers[key]

    ConfigCLI.setup_parser = reuse


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def slow(*values):
    """Further cases of a parameter, which only `-m slow` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def sums(count):
    return [
        {"prompt": f"What is {n} plus 7?" + " Hello" * (n % 4), "response": f"It is {n + 7}." + " there" * (n % 3)}
        for n in range(count)
    ]


def pairs(count):
    return [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": f"Hello {n}" + " there!" * (n % 5)}
        for n, row in enumerate(sums(count))
    ]


def labelled(count):
    return [row | {"label": n % 3 > 0} for n, row in enumerate(sums(count))]


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def relative_error(ours, theirs):
    assert ours.keys() == theirs.keys()
    first, second = (torch.cat([group[name].flatten().double() for name in theirs]) for group in (ours, theirs))
    return float((first - second).norm() / second.norm())


class Workspace:
    """A folder to work in. Options are dotted config keys."""

    def __init__(self, path, capsys=None):
        self.path, self._capsys = path, capsys
        self.write("train.jsonl", sums(10))

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else jsonl(content)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    def plug(self, source):
        """Write mine.py, as a new process would find it."""
        sys.modules.pop("mine", None)
        sys.path[:] = [entry for entry in sys.path if not Path(entry, "mine.py").exists()]
        self.write("mine.py", "import ltune, torch\n" + textwrap.dedent(source))
        shutil.rmtree(self.path / "__pycache__", ignore_errors=True)

    def values(self, options=None):
        defaults = {
            "model.name_or_path": str(tiny()),
            "data.train": str(self.path / "train.jsonl"),
            "data.global_batch_size": 4,
            "data.cutoff_len": 256,
            "optimizer.lr": 0.01,
            "trainer.accelerator": "cpu",
            "trainer.logger": False,
        }
        return nest(defaults | (options or {}))

    def config(self, options=None, name="config"):
        return self.write(f"{name}.yaml", yaml.safe_dump(self.values(options)))

    def data(self, options=None):
        return DataModule(parse_config(self.values(options)))

    def ltune(self, *arguments):
        """The command's standard output. Its standard error is in `self.stderr`."""
        if self._capsys:
            self._capsys.readouterr()
        try:
            run([str(argument) for argument in arguments])
        finally:
            self.stdout, self.stderr = self._capsys.readouterr() if self._capsys else ("", "")
            logging.getLogger("ltune").handlers, logging.getLogger("ltune").propagate = [], True
        return self.stdout

    def refused(self, *arguments):
        with pytest.raises(UserError) as caught:
            self.ltune(*arguments)
        return str(caught.value)

    def arguments(self, options=None, *flags, name="run"):
        config = self.config({"output_dir": str(self.path / name)} | (options or {}), name)
        return ["fit", "--config", config, *map(str, flags)]

    def fit(self, options=None, *flags, name="run"):
        self.ltune(*self.arguments(options, *flags, name=name))
        return self.path / name

    def fit_error(self, options=None, *flags, name="run"):
        return self.refused(*self.arguments(options, *flags, name=name))

    def inspect(self, options=None):
        return json.loads(self.ltune("inspect", "--config", self.config(options), "--json"))

    def start(self, *arguments, **options):
        """The real command, in a process of its own."""
        command = [sys.executable, "-m", "ltune", *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
        )


def weights(folder, name="last.ckpt"):
    return torch.load(folder / "checkpoints" / name, weights_only=True)["state_dict"]


def column(folder, name):
    return [row.get(name) for row in read_metrics(folder / "metrics.csv")]


def saved_config(folder):
    return flatten(yaml.safe_load((folder / "config.yaml").read_text()))


def assert_same_updates(ours, theirs):
    """Up to rounding."""
    for name in ("train/loss", "grad_norm", "val/loss"):
        first, second = ([value or 0 for value in column(run, name)] for run in (ours, theirs))
        assert first == pytest.approx(second, rel=1e-4), name
    assert relative_error(weights(ours), weights(theirs)) < 1e-5


def assert_same_run(ours, theirs):
    torch.testing.assert_close(weights(ours), weights(theirs), rtol=0, atol=0)
    for name in ("step", "epoch", "train/loss", "lr", "grad_norm", "tokens", "val/loss"):
        assert column(ours, name) == column(theirs, name), name


def trained_text(data, sequence):
    """The sequence as text, with its trained runs in brackets."""
    parts = ((trained, data.encoder.tokenizer.decode(ids)) for trained, ids in spans(sequence))
    return "".join(f"[{text}]" if trained else text for trained, text in parts)
