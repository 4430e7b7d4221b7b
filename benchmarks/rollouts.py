"""GRPO and distillation against TRL, on the same answers, each trainer in its own process.

python benchmarks/rollouts.py DATA_FOLDER losses|grpo|distill
"""

import argparse
import json
import os
import tempfile
from contextlib import chdir
from pathlib import Path
from statistics import fmean
from typing import Any

import peft
import torch
from workloads import DEVICE, MODEL, python, run_ltune

from ltune.config.files import dump_yaml, parse_config
from ltune.config.schema import nest
from ltune.datamodule import DataModule
from ltune.doctor.reference import relative_error
from ltune.model.network import Network
from ltune.run.metrics import read_metrics

HERE = Path(__file__).resolve().parent
Keys = dict[str, Any]
_REWARDS = {"name": "recorded.GRPO", "rewards": ["recorded.scattered"]}
_TEACHER = {"name": "recorded.Distill", "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_SHORT = _REWARDS | {"samples": 4, "max_new_tokens": 12}
_LOSSES = {
    "dapo": _SHORT | {"updates": 2, "beta": 0.1},
    **{loss: _SHORT | {"loss": loss, "updates": 2, "beta": 0.1} for loss in ("grpo", "dr_grpo", "gspo", "rloo")},
    "forward KL": _TEACHER,
    "reverse KL": _TEACHER | {"beta": 1, "on_policy": 1, "max_new_tokens": 12},
}


def write_case(folder: Path, options: argparse.Namespace, keys: Keys) -> Path:
    """With an adapter that is not zero, so that the first update depends on all of it."""
    common = {"model.name_or_path": options.model, "data.train": str(options.data / "gsm8k_train.jsonl")}
    common |= {"data.shuffle": False, "data.cache_dir": str(folder / "cache"), "checkpoint.every": "never"}
    common |= {"optimizer.schedule": "constant", "optimizer.warmup_steps": 0, "optimizer.lr": 1e-5}
    config = parse_config(nest(common | keys | {"objective": "next_token"}))
    torch.manual_seed(0)
    model = Network.load(config, DataModule(config).vocabulary, DEVICE, torch.float32).model
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-3)
    model.save_pretrained(folder / "adapter")
    common |= {"model.adapter": str(folder / "adapter"), "trainer.devices": 1, "trainer.logger": False}
    (folder / "config.yaml").write_text(dump_yaml(nest(common | keys)))
    return folder


def theirs(case: Path, options: argparse.Namespace, objective: Keys, **settings: Any) -> dict[str, Any]:
    settings = {"model": options.model, "objective": objective, "learning_rate": 1e-5} | settings
    return json.loads(python(HERE / "trl_rollouts.py", case, json.dumps(settings)).splitlines()[-1])


def losses(options: argparse.Namespace, scratch: Path) -> None:
    """Under SGD, the adapter's movement is the sum of the gradients."""
    for name in options.losses:
        objective, rate = _LOSSES[name], 0.01
        keys = {"objective": objective, "model.dtype": "float32", "optimizer.name": "sgd", "optimizer.lr": rate}
        keys |= {"data.global_batch_size": 1, "data.max_train_examples": 1, "trainer.gradient_clip_val": 0}
        case = write_case(scratch / name, options, keys)
        with chdir(case):
            python("-m", "ltune", "fit", "--config", "config.yaml", "--output_dir", "run")
        logs = theirs(case, options, objective, optim="sgd", learning_rate=rate, max_grad_norm=0)["logs"]
        pairs = zip(read_metrics(case / "run/metrics.csv"), logs, strict=True)
        gap = max(abs(row["train/loss"] - log["loss"]) for row, log in pairs)
        start, *ends = (peft.load_peft_weights(str(case / part)) for part in ("adapter", "run/adapter", "trl"))
        error = relative_error(*([end[key] - start[key] for key in start] for end in ends))
        print(f"{name}: the losses differ by {gap:.1e}, and the updates by {error:.1e} of their size", flush=True)


def _compare(what: str, ours: float, peak: int, runs: dict[str, dict[str, Any]], seconds: Any) -> None:
    print(f"{what}: ltune {ours:.1f} s, {peak / 2**30:.2f} GiB")
    for setting, run in runs.items():
        theirs = seconds(run["seconds"])
        print(f"  TRL, {setting}: {theirs:.1f} s, {run['peak'] / 2**30:.2f} GiB; ratio {theirs / ours:.2f}")


def _trl_runs(case: Path, options: argparse.Namespace, objective: Keys, **more: Any) -> dict[str, dict[str, Any]]:
    more["bf16"] = options.dtype == "bfloat16"
    return {
        f"{rows} rows a pass, {base}": theirs(case, options, objective, rows=int(rows), base=base, **more)
        for base, _, rows in (setting.partition("-") for setting in options.trl_settings)
    }


def grpo(options: argparse.Namespace, scratch: Path) -> None:
    """No group has equal rewards, so ltune skips no pass. The first step is not timed."""
    objective = _REWARDS | {"samples": 8, "max_new_tokens": options.max_new_tokens}
    keys = {"objective": objective, "model.dtype": options.dtype, "data.global_batch_size": options.batch}
    case = write_case(scratch, options, keys | {"data.max_train_examples": options.batch * (options.steps + 1)})
    with chdir(case):
        run = run_ltune(case)
    batches = [json.loads(line) for line in (case / "answers.jsonl").read_text().splitlines()]
    lengths = {part: fmean(len(row[part]) for batch in batches[1:] for row in batch) for part in ("prompt", "answer")}
    print(f"Mean tokens: {lengths}")
    batches[0] = [row | {"prompt": row["prompt"][-8:], "answer": row["answer"][:2]} for row in batches[0]]
    (case / "answers.jsonl").write_text("".join(json.dumps(batch) + "\n" for batch in batches))
    runs = _trl_runs(case, options, objective, samples_too=True)
    _compare("A step", fmean(run["seconds"][1:]), run["peak"], runs, lambda seconds: fmean(seconds[1:]))


def distill(options: argparse.Namespace, scratch: Path) -> None:
    """TRL does the same work in every epoch. ltune's first includes loading the teacher, and TRL's does not."""
    keys = {"objective": _TEACHER, "model.dtype": options.dtype, "data.global_batch_size": options.batch}
    case = write_case(scratch, options, keys | {"data.max_train_examples": options.batch * options.steps})
    with chdir(case):
        run = run_ltune(case, "--trainer.max_epochs", "2")
    runs = _trl_runs(case, options, _TEACHER, steps=options.steps)
    _compare("The first epoch", sum(run["seconds"][: options.steps]), run["peak"], runs, sum)
    _compare("The second epoch", sum(run["seconds"][options.steps :]), run["peak"], runs, sum)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="See docs/performance.md.")
    parser.add_argument("what", choices=(cases := {case.__name__: case for case in (losses, grpo, distill)}))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--losses", nargs="+", choices=_LOSSES, default=list(_LOSSES))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--steps", type=int, default=1, help="Timed updates, or those of an epoch.")
    parser.add_argument("--batch", type=int, default=4, help="Prompts or rows in an update.")
    parser.add_argument("--max_new_tokens", type=int, default=128)
    parser.add_argument(
        "--trl_settings",
        nargs="+",
        default=["nf4-1", "nf4-4", "unquantized-4"],
        help="Each is nf4 or unquantized, and the rows in one of TRL's passes.",
    )
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as scratch:
        cases[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
