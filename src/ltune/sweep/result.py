"""How a sweep ended, as JSON and as text."""

import shlex
from typing import Any

import yaml

from ltune.config.files import load_yaml
from ltune.display import aligned, printable
from ltune.sweep.grid import Settings, spelled
from ltune.sweep.halving import Halving
from ltune.sweep.trial import Mark, Trial

_LR = "optimizer.lr"


def _value(text: str) -> Any:
    try:
        return load_yaml(text)
    except yaml.YAMLError:
        return text


def as_json(sweep: Halving) -> dict[str, Any]:
    def measured(mark: Mark) -> dict[str, Any]:
        return {"step": mark.step, "score": mark.scores and mark.scores[sweep.monitor.name]}

    def described(trial: Trial) -> dict[str, Any]:
        return {
            "folder": str(trial.folder.path),
            "settings": {key: _value(text) for key, text in trial.settings.items()},
            "status": sweep.status(trial),
            **measured(trial.latest),
            "steps": trial.steps,
            "error": trial.latest.fault and trial.latest.fault.message,
            "rounds": [{"round": number + 1, **measured(mark)} for number, mark in sorted(trial.marks.items())],
        }

    return {
        "best": str(sweep.best.folder.path) if sweep.best else None,
        "monitor": sweep.monitor.name,
        "mode": sweep.monitor.mode,
        "trials": list(map(described, sweep.trials)),
    }


def _shown(trial: Trial) -> Settings:
    is_auto = trial.settings.get(_LR) == "auto"
    return trial.settings | ({_LR: f"auto ({trial.learning_rate:g})"} if is_auto else {})


def edges(sweep: Halving, best: Trial) -> list[str]:
    """Where the winner has the first or the last of three or more numbers, a better one may lie beyond."""
    notes = []
    for key, text in _shown(best).items():
        tried = [trial.learning_rate if key == _LR else _value(trial.settings[key]) for trial in (best, *sweep.trials)]
        if all(type(value) in (int, float) for value in tried) and len(set(tried)) >= 3 and "seed" not in key:
            ends = {min(tried): "lowest", max(tried): "highest"}
            if (value := tried[0]) and value in ends:
                notes.append(f"{text} is the {ends[value]} {key} that was tried. A better one may lie beyond it.")
    return notes


def as_text(sweep: Halving) -> str:
    def cell(mark: Mark) -> str:
        return f"{mark.scores[sweep.monitor.name]:.4f} at step {mark.step:,}" if mark.scores else "-"

    rounds = range(len(sweep.rounds))
    table = [[*sweep.trials[0].settings, *(f"{sweep.monitor.name}, round {n + 1}" for n in rounds), "Result"]]
    for trial in sweep.trials:
        result = "best" if trial is sweep.best else sweep.status(trial)
        table.append([*_shown(trial).values(), *(cell(trial.marks.get(n, Mark())) for n in rounds), result])
    parts = [aligned(table)]
    parts += [f"{trial.name}: {fault.message}" for trial in sweep.trials if (fault := trial.latest.fault)]
    if best := sweep.best:
        folder = str(best.folder.path)
        places = [
            ["Best", spelled(_shown(best))],
            ["Folder", folder],
            ["Next", shlex.join(["ltune", "evaluate", folder])],
        ]
        parts += [*edges(sweep, best), aligned(places)]
    return printable("\n\n".join(parts))
