"""`ltune validate`, of a config or of a run folder."""

import json
from dataclasses import asdict

from ltune.cli.fit import TrainerCLI
from ltune.cli.keys import checked, names_a_run
from ltune.display import aligned
from ltune.run.loader import Run
from ltune.training.job import Job


def _as_config(run: Run) -> str:
    """The folder's `trainer` section is for the machine that trained, and may name code, so it is left aside."""
    values = asdict(run.config)
    values["model"]["dtype"] = "float32" if run.record.dtype == "float32" else "auto"
    return json.dumps(values, ensure_ascii=False)


def main(command: str, arguments: list[str]) -> None:
    run = None
    if names_a_run(command, arguments):
        flags = [argument for argument in arguments[1:] if argument != "--trust_code"]
        run = Run(arguments[0], trust_code="--trust_code" in arguments)
        run.explain_withheld(has_other_rows=any(flag.startswith("--data.val") for flag in flags))
        arguments = checked(command, ["--config", _as_config(run), *flags])
    cli = TrainerCLI(command, arguments)
    job = Job(cli.settings, cli.trainer_options, cli.config.ckpt_path, training=False)
    scores = job.validate(run)
    if job.trainer.is_global_zero:
        print(aligned([[name, f"{value:.6f}"] for name, value in scores.items()]))
