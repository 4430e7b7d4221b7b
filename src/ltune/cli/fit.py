"""`ltune fit`."""

import shlex
import textwrap

from lightning.pytorch.cli import LightningArgumentParser

from ltune.cli.parser import ConfigCLI
from ltune.display import aligned, printable
from ltune.export.export import deliver
from ltune.reports.results import closing_table, current_preview, validation_table
from ltune.run.run import Run
from ltune.training.job import Job


class TrainerCLI(ConfigCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--ckpt_path", type=str | None, help="A checkpoint, or last for the newest in output_dir.")


def _answers(run: Run) -> str:
    preview = current_preview(run)
    keys = (key for key in ("prompt", "expected", "before", "after") if key in preview)
    return "\n".join(f"{key.capitalize():<10}{textwrap.shorten(printable(preview[key]), 400)}" for key in keys)


def _outcome(run: Run) -> str:
    places = [[run.result.name.capitalize(), f"{run.result} (step {run.step})"], ["Report", str(run.folder.report)]]
    command = "evaluate" if run.written.data.val or run.written.data.val_size else "chat"
    scores_with_code = command == "evaluate" and run.withheld.keys() & {"objective", "datamodule", "data.transform"}
    needs_code = scores_with_code or run.written.model.trust_remote_code
    flags = ["--trust_code"] if needs_code else []
    places.append(["Next", shlex.join(["ltune", command, str(run.folder.path), *flags])])
    parts = [aligned(validation_table(run)), _answers(run), aligned(closing_table(run)), aligned(places)]
    return "\n" + "\n\n".join(filter(None, parts))


def main(command: str, arguments: list[str]) -> None:
    cli = TrainerCLI(command, arguments)
    if run := Job(cli.settings, cli.trainer_options, cli.config.ckpt_path, True, cli.written_trainer).fit():
        print(_outcome(run), flush=True)
        deliver(run)
