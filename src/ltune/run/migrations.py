"""Configs, records, checkpoints, evaluations and cards of earlier releases, turned into today's as they are read.

Nothing is written here. What can only be told by reading a run's data again is in `loading.migrations`.

- 0.1.0 first wrote run folder format 1, and later format 2. Both have checkpoint format 1.
- 0.2.0 writes run folder format 3 and checkpoint format 2. Format 4 only adds keys, which have defaults.
"""

import json
import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict
from functools import reduce
from pathlib import Path
from sys import maxsize
from typing import Any

from ltune.config import CheckpointConfig, SpeedConfig
from ltune.config.schema import flatten, nest
from ltune.run.tensors import read_torch_file

FIRST_VERSION = "0.1.0"
JOB_FILE = "job.json"

_OF_FORMAT_1 = {
    "model.load_as": "causal_lm",
    "model.quantization.experts": False,
    "data.rules": 1,
    "optimizer.warmup_from_zero": True,
}
"""How a run went whose config lacks these keys."""
_NULL_IF_UNSAID = ("trainer.gradient_clip_val", "trainer.check_val_every_n_epoch")
_SCORES = {
    "summarize": ("Summarize loss", "min"),
    "predict": ("Predict loss", "min"),
    "preference": ("Preference loss", "min"),
    "margin": ("Reward margin",),
    "chosen_log_prob": ("Log-probability, chosen",),
    "rejected_log_prob": ("Log-probability, rejected",),
    "preference_accuracy": ("Preference accuracy", "max", True),
    "chosen_likelier": ("Chosen is likelier, by the token", "max", True),
    "longer_wins": ("The longer answer wins", None, True),
}


def _lacking(flat: dict[str, Any]) -> dict[str, Any]:
    """A section that is null has none of its keys."""
    return {key: value for key, value in _OF_FORMAT_1.items() if flat.keys().isdisjoint({key, key.rpartition(".")[0]})}


def _escaped(value: Any, is_column: bool = False) -> Any:
    """In format 1, a backslash in a pattern of `columns` was itself."""
    if isinstance(value, dict):
        return {key: _escaped(item, is_column or key == "columns") for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"\\[nt]", r"\\\g<0>", value) if is_column and isinstance(value, str) and "{" in value else value


def config(values: dict[str, Any], record: dict[str, Any] | None = None) -> dict[str, Any]:
    """Nested values. For a run's own config.yaml, `record` is as much of run.json as can be read."""
    values, flat = deepcopy(values), flatten(values)
    implied = _lacking(flat) if record is not None and not record.get("output_dir") else {}
    if record and record.get("ltune_version") == FIRST_VERSION and "trainer.strategy" in flat:
        implied |= {key: None for key in _NULL_IF_UNSAID if key not in flat}  # it left its nulls out
    with suppress(AttributeError, TypeError):  # parsing will say which section is none
        for name, value in implied.items():
            *sections, leaf = name.split(".")
            reduce(lambda section, part: section.setdefault(part, {}), sections, values)[leaf] = value
    data, optimizer = values.get("data"), values.get("optimizer")
    if isinstance(data, dict) and data.pop("rules", None) == 1:
        values["data"] = _escaped(data)
    if isinstance(optimizer, dict):
        if optimizer.get("lr", "auto") is None:
            optimizer["lr"] = "auto"
        if optimizer.get("warmup_from_zero") == "auto":
            has_own_ratio = optimizer.get("warmup_ratio", 0.03) != 0.03
            optimizer["warmup_from_zero"] = has_own_ratio or optimizer.get("warmup_steps") is not None
    return values


def is_new_output_dir(named: str, record: dict[str, Any], last_checkpoint: Path) -> bool:
    """Whether config.yaml names another folder than it was written with. Format 1 has that in checkpoints alone."""
    if written := record.get("output_dir"):
        return named != written
    with suppress(Exception):  # a damaged checkpoint is reported where it is needed
        written = read_torch_file(last_checkpoint)["ltune"]["run"]["settings"]["output_dir"]
        return named != written and not Path(named, "run.json").exists()
    return False


def record(values: dict[str, Any]) -> dict[str, Any]:
    if values["format_version"] >= 3:
        return values
    # The printed summary is the only place that has this count.
    epoch = re.search(r"(?m)^Steps +([\d,]+) an epoch", "\n".join(values.get("data", [])))
    return values | {"scores": _SCORES, "steps_per_epoch": int(epoch[1].replace(",", "")) if epoch else None}


def status(folder: Path) -> dict[str, Any]:
    """`ltune ui` kept a record of its own commands alone. It is out of date if a shell has trained on since."""
    path, metrics = folder / JOB_FILE, folder / "metrics.csv"
    if metrics.exists() and metrics.stat().st_mtime > path.stat().st_mtime + 1:
        return {}
    job = json.loads(path.read_bytes())
    arguments, code = list(map(str, job["arguments"])), job["exit_code"]
    state = {None: "running", 0: "finished"}.get(code, "stopped" if code in (130, 143, -2, -15) else "failed")
    values = {"command": arguments[0], "state": state, "process": {"host": "", "pid": 0, "started": 0}}
    values |= {"began": job["queued"], "arguments": arguments, "log_start": job.get("log_start", 0)}
    return values | {"error": f"It ended with code {code}. Its log has the cause." if state == "failed" else None}


def sweep_defaults(identity: dict[str, Any], trial: dict[str, Any]) -> dict[str, Any]:
    """What a trial of a sweep in format 1 took unasked. `trial` has its settings by today's defaults."""
    swept, kept = dict(identity.get("--over", [])), {}
    if trial["optimizer.lr"] == "auto" and identity.get("optimizer.lr"):
        kept["optimizer.lr"] = identity["optimizer.lr"]
    if identity.get("optimizer.warmup_from_zero") == "auto":
        warmup = {name: trial[f"optimizer.{name}"] for name in ("warmup_ratio", "warmup_steps")}
        migrated = config({"optimizer": warmup | {"warmup_from_zero": "auto"}})
        kept["optimizer.warmup_from_zero"] = migrated["optimizer"]["warmup_from_zero"]
    return {key: value for key, value in kept.items() if key not in swept}


_BEFORE_IMAGES = {
    "model.train_projector": False,
    "model.tower_adapter": False,
    "data.image_options": {},
    "data.image_store_gib": 10.0,
}


def checkpoint(saved: dict[str, Any], record_path: Path) -> None:
    """In place."""
    facts = saved["ltune"]
    if run := facts.get("run"):
        run["settings"] = _BEFORE_IMAGES | run["settings"]
    if facts["format_version"] >= 2:
        return
    facts["format_version"], plan = 2, facts["plan"]
    layers = plan.get("recomputed", [maxsize if plan["checkpointing"] else 0])
    facts["plan"] = {"speed_ups": plan["levers"], "budget": plan["budget"], "checkpointing": layers}
    facts["circumstances"][5] = asdict(SpeedConfig()) | facts["circumstances"][5]
    if "vocabulary" not in facts:
        with suppress(OSError, ValueError, KeyError):
            stored = json.loads(record_path.read_bytes())
            facts |= {key: stored[key] for key in ("vocabulary", "dtype")}
    arguments = saved.setdefault("hyper_parameters", {})
    if run := facts.get("run"):
        facts.setdefault("best_score", facts["best_loss"])
        facts.setdefault("best_by", ["val/loss", "min"])
        unsaid: dict[str, Any] = flatten({"checkpoint": asdict(CheckpointConfig())}) | {"data.ignore_keys": []}
        settings = run["settings"] = unsaid | _lacking(run["settings"]) | run["settings"]
        arguments.setdefault("config", nest(settings))
        run |= {"began_with": FIRST_VERSION, "rules": settings.pop("data.rules"), "held_out": None, "commits": {}}
        for key in ("model.load_as", "model.quantization.experts"):
            run["identity"]["model"].setdefault(key, settings.get(key))
    if "config" in arguments:
        arguments["config"] = config(arguments["config"])


def evaluation(
    results: dict[str, Any], predictions: list[dict[str, Any]], rows: str | None, run_format: int, present: Any
) -> None:
    """In place. Format 1 has no digests: `rows` is that of the predictions, and `present` is the run's `Snapshot`."""
    results.setdefault("rows", rows)
    if "weights" not in results:
        results["weights"] = present.digest if run_format == 1 and results["step"] == present.step else None
    results.setdefault("trained_on", None)
    results.setdefault("left_out", {})
    results.setdefault("held_out", False)
    results.setdefault("repeated_prompts", 0)
    results.setdefault("parts", [""] * len(results["data"]))
    for row in predictions:
        row.setdefault("tuned_scores", {"exact_match": row["tuned"] == row["reference"]})
        for model in row.keys() & {"base", "tuned"}:
            row.setdefault(f"{model}_correct", row[model] == row["reference"])


def unstamped_step(card: str, run_format: int = 1) -> int | None:
    """An export of format 1 has no stamp, and its card tells which step it holds."""
    found = re.search(r"after ([\d,]+) updates with ltune ", card)
    return int(found[1].replace(",", "")) if found and run_format == 1 else None


def is_unstamped_card_edited(card: str, todays: str) -> bool:
    """Whether it has a line that ltune did not write. `todays` is the card that ltune would write now."""
    todays = todays.replace("messages, tools, ", "messages, ").replace("tokens=not tools", "tokens=True")
    todays = re.sub(r", [\w,]+ trained on(?= \|)| Training started from .*", "", todays)
    return not set(card.splitlines()) <= set(todays.splitlines())
