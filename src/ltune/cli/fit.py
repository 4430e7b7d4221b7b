"""`ltune fit` and `ltune validate`."""

import shlex
import sys
import textwrap
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from ltune.cli.parser import ConfigCLI
from ltune.config.files import load_yaml
from ltune.job import Job
from ltune.ship.export import deliver
from ltune.ship.results import as_text, validation_table
from ltune.ship.run import Run


class TrainerCLI(ConfigCLI):
    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        hidden = {"model", "datamodule", "ckpt_path", "weights_only"}
        return {
            "fit": hidden | {"train_dataloaders", "val_dataloaders"},
            "validate": hidden | {"dataloaders", "verbose"},
        }

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, or last for the newest in output_dir.")

    def instantiate_classes(self) -> None:
        super().instantiate_classes()
        self.job = Job(self.settings, self.trainer_options, self.values.ckpt_path, training=self.subcommand == "fit")
        self.model, self.datamodule, self.trainer = self.job.module, self.job.data, self.job.trainer

    def _prepare_subcommand_kwargs(self, subcommand: str) -> dict[str, Any]:
        return {}

    def fit(self) -> None:
        if run := self.job.fit(load_yaml(self.command_parser.dump(self.values))["trainer"]):
            print(_outcome(run))
            sys.stdout.flush()
            deliver(run)

    def validate(self) -> None:
        scores = self.job.validate()
        if self.trainer.is_global_zero:
            print(as_text([[name, f"{value:.6f}"] for name, value in scores.items()]))


def _outcome(run: Run) -> str:
    preview = run.record.preview
    if preview.get("after_step") != str(run.step):  # the answer is the last step's, and an earlier one was exported
        preview = {key: text for key, text in preview.items() if key != "after"}
    answers = [
        f"{key.capitalize():<10}{textwrap.shorten(preview[key], 400)}"
        for key in ("prompt", "expected", "before", "after")
        if key in preview
    ]
    places = [[run.result.name.capitalize(), f"{run.result} (step {run.step})"], ["Report", str(run.folder.report)]]
    command = "evaluate" if run.written.data.val or run.written.data.val_size else "chat"
    places.append(["Next", shlex.join(["ltune", command, str(run.folder.path)])])
    parts = [as_text(validation_table(run)), "\n".join(answers), as_text(places)]
    return "\n" + "\n\n".join(filter(None, parts))


def main(command: str, arguments: list[str]) -> None:
    TrainerCLI([command, *arguments], run=True, prog="ltune")
