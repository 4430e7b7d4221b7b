"""The epochs and batch size that `ltune init` chooses, against a sweep around them, on three small public tasks.

python benchmarks/first_run.py DATA_FOLDER OUTPUT_FOLDER

Each setting is one whole run on the file's training part, scored by exact match on test rows that no run has seen.
Finished runs are kept in OUTPUT_FOLDER, so the command goes on where it stopped. It fails if `init` is more than 3
points behind a task's winner.
"""

import argparse
import csv
import io
import json
import random
import shutil
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ltune.cli.main import run
from ltune.display import aligned
from ltune.scores.intervals import paired_interval

MARGIN = 0.03
TASKS = {"banking77": 280, "leg_counting": 500, "chain_sum": 200}
"""The rows in each one's file."""
_TESTS = 1000
"""Two runs' difference has an interval of 7 points on 200 rows, which cannot tell a margin of 3."""
Rows = list[dict[str, str]]


def read_task(name: str, folder: Path) -> tuple[Rows, Rows]:
    """The user's file, and all other rows of the task to test on. Of Banking77, ten labels are drawn."""
    if name != "banking77":
        files = (folder / "reasoning_gym" / f"{name}_{part}.jsonl" for part in ("train", "test"))
        train, test = ([json.loads(line) for line in file.read_text().splitlines()] for file in files)
    else:
        labels = random.Random(0).sample(json.loads((folder / "banking77_categories.json").read_text()), 10)
        files = (folder / f"banking77_{part}.csv" for part in ("train", "test"))
        tables = (csv.DictReader(io.StringIO(file.read_text())) for file in files)
        train, test = (
            [{"question": row["text"], "answer": row["category"]} for row in table if row["category"] in labels]
            for table in tables
        )
    own = random.Random(0).sample(train, TASKS[name])
    seen = {row["question"] for row in own}
    return own, list({row["question"]: row for row in test + train if row["question"] not in seen}.values())[:_TESTS]


def ltune(*arguments: Any) -> str:
    with redirect_stdout(io.StringIO()) as output:
        run(list(map(str, arguments)))
    return output.getvalue()


class Setting(NamedTuple):
    epochs: int
    batch: int
    lr: str = "auto"


def settings(config: Path) -> list[Setting]:
    """That of `init`, its sizes halved and doubled, a shorter and a gentler run, and a config without sizes."""
    values = yaml.safe_load(config.read_text())
    epochs, batch = values["trainer"]["max_epochs"], values["data"]["global_batch_size"]
    around = [(max(epochs // 2, 1), batch), (2 * epochs, batch), (epochs, batch // 2), (epochs, 2 * batch), (6, batch)]
    sizes = dict.fromkeys([(epochs, batch), *around, (1, 16)])
    return [*(Setting(*pair) for pair in sizes), Setting(epochs, batch, "5e-4")]


def try_setting(folder: Path, setting: Setting, dtype: str) -> list[bool]:
    """Which test rows it gets right."""
    output, flags = folder / "run", ["--trainer.max_epochs", setting.epochs, "--optimizer.lr", setting.lr]
    flags += ["--data.global_batch_size", setting.batch]
    flags += ["--trainer.limit_val_batches", 0, "--checkpoint.every", "never", "--trainer.logger", "false"]
    shutil.rmtree(output, ignore_errors=True)
    ltune("fit", "--config", folder / "config.yaml", "--output_dir", output, "--model.dtype", dtype, *flags)
    ltune("evaluate", output, "--data", folder / "test.jsonl", "--no_base")
    lines = (output / "predictions.jsonl").read_text().splitlines()
    return [json.loads(line)["tuned_scores"]["exact_match"] for line in lines]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("output", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="Start no further run after this time.")
    options = parser.parse_args()
    table, behind = [["Task", "Epochs", "Batch", "LR", "Exact match", "Against init"]], []
    deadline = time.monotonic() + options.seconds
    for name in options.tasks:
        folder, found = options.output / name, {}
        folder.mkdir(parents=True, exist_ok=True)
        for file, rows in zip(("train.jsonl", "test.jsonl"), read_task(name, options.data), strict=True):
            (folder / file).write_text("".join(json.dumps(row) + "\n" for row in rows))
        (folder / "config.yaml").unlink(missing_ok=True)
        ltune("init", "smollm2", "--data", folder / "train.jsonl", "--output", folder / "config.yaml")
        for setting in settings(folder / "config.yaml"):
            if not (kept := folder / f"{'-'.join(map(str, setting))}-{options.dtype}.json").exists():
                if time.monotonic() > deadline:
                    sys.exit("The time is up. Run it again to go on.")
                kept.write_text(json.dumps(try_setting(folder, setting, options.dtype)))
            found[setting] = json.loads(kept.read_text())
        own = next(iter(found.values()))
        for setting, right in found.items():
            gain, (low, high) = (sum(right) - sum(own)) / len(own), paired_interval(own, right)
            change = "" if right is own else f"{gain:+.1%} ({low:+.1%} to {high:+.1%})"
            table.append([name, *map(str, setting), f"{sum(right) / len(right):.1%} of {len(right)}", change])
            behind += [name] * (gain > MARGIN)
    print(aligned(table))
    if behind:
        sys.exit(f"init is more than {MARGIN:.0%} behind the winner on {', '.join(dict.fromkeys(behind))}.")


if __name__ == "__main__":
    main()
