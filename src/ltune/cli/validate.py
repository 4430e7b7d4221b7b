"""`ltune validate`, of a config or of a run folder."""

import re
from dataclasses import asdict

from ltune.cli.fit import TrainerCLI
from ltune.cli.flags import checked, names_a_run
from ltune.config.yaml_text import dump_yaml
from ltune.display import aligned
from ltune.loading.data import data_config, explain_withheld
from ltune.run.run import Run
from ltune.training.job import Job


def _as_config(run: Run) -> str:
    """The folder's `trainer` section is for the machine that trained, and may name code, so it is left aside."""
    values = asdict(data_config(run, tuned=False))
    values["model"]["dtype"] = "float32" if run.record.dtype == "float32" else "auto"
    return dump_yaml(values, inline=True)


def main(command: str, arguments: list[str]) -> None:
    run = None
    if names_a_run(command, arguments):
        folder, *flags = (argument for argument in arguments if argument != "--trust_code")
        run = Run(folder, trust_code="--trust_code" in arguments)
        if any(re.match(r"--data\.val\b", flag) for flag in flags):
            flags.insert(0, "--data.val_size=0")
        explain_withheld(run)
        arguments = checked(command, ["--config", _as_config(run), *flags])
    cli = TrainerCLI(command, arguments)
    job = Job(cli.settings, cli.trainer_options, cli.config.ckpt_path, training=False)
    scores = job.validate(run)
    if job.trainer.is_global_zero:
        names = {"val/loss": f"val/{run.loss_name}"} if run else {}
        print(aligned([[names.get(name, name), f"{value:.6f}"] for name, value in scores.items()]))
