"""The command that resumes a run or a sweep, with the settings that were changed for it."""

import re
from functools import reduce
from typing import Any

from ltune.config.files import dump_yaml, parse_config
from ltune.config.length import count_steps
from ltune.errors import UserError, require
from ltune.web.ui.forms import permissions
from ltune.web.ui.forms.configs import config_of, faults_of, texts_of, values_of
from ltune.web.ui.forms.fields import Faults, Texts, fields
from ltune.web.ui.forms.kinds import ARGUMENTS, kind_of
from ltune.web.ui.run_view import RunView
from ltune.web.ui.workspace import Workspace, argument

OTHERS = (
    *("optimizer.schedule", "optimizer.weight_decay", "trainer.gradient_clip_val", "model.dtype"),
    *("data.micro_batch_tokens", "model.gradient_checkpointing", "trainer.val_check_interval", "trainer.callbacks"),
    *("checkpoint.every", "export.weights"),
)
"""Beside the length and the rate. All of them leave it the same run."""
_CHANGEABLE = ("trainer.max_epochs", "trainer.max_steps", "trainer.max_time", "optimizer.lr", *OTHERS)
_CALMER = 3


def objective_fields(run: RunView) -> list[str]:
    kind = kind_of(run.objective)
    return [f"objective.{name}" for name in kind.arguments if not ARGUMENTS[name].shapes_tokens] if kind else []


def suggested(run: RunView) -> dict[str, str]:
    """The run's own settings, with a lower rate if that has failed."""
    texts = texts_of(values := run.read_values())
    rate = values.get("optimizer", {}).get("lr")
    if run.has_blown_up and isinstance(rate, int | float):
        texts["optimizer.lr"] = f"{rate / _CALMER:.2g}"
    return texts


def _value(values: dict[str, Any], key: str) -> Any:
    *sections, leaf = key.split(".")
    return reduce(lambda section, part: section.get(part, {}), sections, values).get(leaf, fields()[key].default)


def _check_length(run: RunView, values: dict[str, Any], changed: list[str], start: int) -> None:
    """Or the run would load its model only to end again."""
    epochs, steps, time = (_value(values, f"trainer.max_{name}") for name in ("epochs", "steps", "time"))
    for key, value in (("trainer.max_epochs", epochs), ("trainer.max_steps", steps)):
        require(value is None or type(value) is int, f"Give a whole number, not {value}.", key)
    is_time = not isinstance(time, str | int | float) or re.fullmatch(r"\d+(:\d+){3}", str(time))
    require(is_time, "Write it as DD:HH:MM:SS. An hour is 00:01:00:00.", "trainer.max_time")
    if not run.record or "export.weights" in changed:
        return
    total = count_steps(steps or 0, epochs, run.record.steps_per_epoch, _value(values, "trainer.limit_train_batches"))
    key = "trainer.max_steps" if steps == total else "trainer.max_epochs"
    is_too_short = total <= start if run.is_finished else total < start
    require(not is_too_short, f"That ends at step {total:,}, and it would go on from step {start:,}. Raise it.", key)
    require(changed or not run.record.early_end or start != run.saved, f"It would end at once. {run.record.early_end}")


def _checkpoint(run: RunView, text: str) -> tuple[str, int]:
    if not text:
        return "last", run.saved or 0
    step = next((step for step in run.folder.saved_steps() if str(step) == text), None)
    if step is None:
        raise Faults({"from": "That step is no longer saved. Choose another."})
    return argument(f"{run.name}/{run.folder.checkpoint(step).relative_to(run.folder.path)}"), step


def _flag(key: str, value: Any) -> str:
    return f"--{key}={value if isinstance(value, str) else fields()[key].written(value)}"


def arguments(run: RunView, texts: Texts, workspace: Workspace, trust_code: bool) -> list[str]:
    require(not run.damage, str(run.damage))
    require(run.can_resume, f"{run.name} cannot be resumed by itself. Its page says how to go on.")
    own, name = texts_of(before := run.read_values()), argument(run.name)
    file = dump_yaml(before, inline=True).strip() if run.shell_config else f"{name}/config.yaml"
    command = ["--config", file, "--output_dir", name]
    if grid := run.grid:
        grid.checked(
            before, grid.texts, lambda trial: permissions.check(parse_config(trial), trial, workspace, trust_code)
        )
        return ["sweep", *command, *grid.flags]
    typed = {key: texts[key] for key in (*_CHANGEABLE, *objective_fields(run)) if key in texts}
    values = values_of(own | typed, workspace.has) if typed else before
    changed = [key for key in (*_CHANGEABLE, "objective") if _value(values, key) != _value(before, key)]
    config = config_of(values) if changed else parse_config(values)
    for reason in [] if trust_code else permissions.code_in(config, values.get("trainer", {})).values():
        raise UserError(f"{reason} {permissions.REMEDY}")
    checkpoint, start = _checkpoint(run, texts.get("from", ""))
    try:
        _check_length(run, values, changed, start)
    except UserError as error:
        raise faults_of(error) from None
    return ["fit", *command, "--ckpt_path", checkpoint, *(_flag(key, _value(values, key)) for key in changed)]
