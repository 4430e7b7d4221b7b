"""`ltune validate`, of a config or of a run folder."""

import json
import re
from dataclasses import asdict

from ltune.cli.fit import TrainerCLI
from ltune.cli.flags import checked, names_a_run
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
        folder, *flags = (argument for argument in arguments if argument != "--trust_code")
        run = Run(folder, trust_code="--trust_code" in arguments)
        has_other_rows = any(re.match(r"--data\.val\b", flag) for flag in flags)
        run.explain_withheld(has_other_rows)
        arguments = checked(command, ["--config", _as_config(run), *["--data.val_size=0"] * has_other_rows, *flags])
    cli = TrainerCLI(command, arguments)
    job = Job(cli.settings, cli.trainer_options, cli.config.ckpt_path, training=False)
    scores = job.validate(run)
    if job.trainer.is_global_zero:
        print(aligned([[name, f"{value:.6f}"] for name, value in scores.items()]))
