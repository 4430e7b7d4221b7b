"""Preference training against TRL, on the same ids in the same order, each in its own process.

python benchmarks/preference.py DATA_FOLDER losses|speed
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch
from speed import spread
from trl_preference import as_rows
from workloads import DEVICE, MODEL, python, run_ltune

from ltune.config import CheckpointConfig, Config, DataConfig, ModelConfig, OptimizerConfig
from ltune.config.files import dump_yaml
from ltune.datamodule import DataModule
from ltune.model.hardware import hardware_of
from ltune.model.network import Network

_LR = 1e-5


def write_case(objective: str, options: argparse.Namespace, batch: int, steps: int | None, folder: Path) -> int:
    """Returns the steps of an epoch."""
    source = options.data.resolve() / ("kto_llamafactory.json" if objective == "kto" else "openai_dpo_orca.jsonl")
    config = Config(
        ModelConfig(options.model),
        DataConfig(
            str(source),
            global_batch_size=batch,
            cutoff_len=options.cutoff_len,
            truncation="left",
            shuffle=False,
            max_train_examples=steps and steps * batch,
        ),
        objective=objective,
        optimizer=OptimizerConfig(lr=_LR, schedule="constant", warmup_steps=0),
        checkpoint=CheckpointConfig("never"),
    )
    data = DataModule(config)
    folder.mkdir()
    (folder / "rows.json").write_text(json.dumps(as_rows(islice(data.epochs(), steps))))
    (folder / "config.yaml").write_text(dump_yaml(asdict(config) | {"trainer": {"devices": 1, "logger": False}}))
    Network.load(config, data.vocabulary, DEVICE, torch.float32).model.save_pretrained(folder / "adapter")
    return len(data.epochs())


def ours(case: Path, epochs: int) -> dict[str, Any]:
    """With an empty cache, so that the reference is computed."""
    with tempfile.TemporaryDirectory() as cache:
        return run_ltune(case, "--data.cache_dir", cache, "--trainer.max_epochs", str(epochs))


def theirs(case: Path, epochs: int, batch: int, size: int, **more: Any) -> dict[str, Any]:
    options = {"per_device_train_batch_size": size, "gradient_accumulation_steps": batch // size, "learning_rate": _LR}
    options |= {"num_train_epochs": epochs, "bf16": hardware_of(DEVICE).dtype == torch.bfloat16, **more}
    return json.loads(python(Path(__file__).with_name("trl_preference.py"), case, json.dumps(options)).splitlines()[-1])


def total(run: dict[str, Any], steps: int | None = None) -> float:
    return run.get("ahead", 0) + sum(run["seconds"][:steps])


def gap(first: dict[str, Any], second: dict[str, Any]) -> float:
    return max(abs(a / b - 1) for a, b in zip(first["losses"], second["losses"], strict=True))


def losses(options: argparse.Namespace, scratch: Path) -> None:
    for objective in options.objectives:
        write_case(objective, options, 2, 10, case := scratch / objective)
        run, reference = ours(case, 1), theirs(case, 1, 2, 2, max_length=options.cutoff_len)
        widest = max(abs(a - b) for a, b in zip(run["losses"], reference["losses"], strict=True))
        ends = f"{run['losses'][0]:.4f} to {run['losses'][-1]:.4f}"
        print(f"{objective}: loss {ends}; largest gap {widest:.1e}, relative {gap(run, reference):.1e}", flush=True)


def speed(options: argparse.Namespace, scratch: Path) -> None:
    batch, settings = 8, {}
    write_case("dpo", options, batch, 2, scratch / "trial")
    for size, ahead in () if options.trl_rows else product((1, 2, 8), (False, True)):
        settings[size, ahead] = total(theirs(scratch / "trial", 1, batch, size, precompute_ref_log_probs=ahead))
        when = "ahead" if ahead else "in each step"
        print(f"TRL, {size} pairs a pass, reference {when}: {settings[size, ahead]:.1f} s", flush=True)
    size, ahead = min(settings, key=settings.__getitem__) if settings else (options.trl_rows, False)
    steps, runs = write_case("dpo", options, batch, options.steps, case := scratch / "case"), []
    for _ in range(options.runs):
        # Over several epochs, only a reference that is run ahead is run once.
        reference = theirs(case, options.epochs, batch, size, precompute_ref_log_probs=ahead or options.epochs > 1)
        run = ours(case, options.epochs)
        runs.append(
            {
                "first epoch, ltune, seconds": total(run, steps),
                "first epoch, TRL, seconds": total(reference, steps),
                "first epoch, speed, ltune / TRL": total(reference, steps) / total(run, steps),
                "all epochs, ltune, seconds": total(run),
                "all epochs, TRL, seconds": total(reference),
                "all epochs, speed, ltune / TRL": total(reference) / total(run),
                "peak GiB, ltune": run["peak"] / 2**30,
                "peak GiB, TRL": reference["peak"] / 2**30,
                "largest relative loss gap, in millionths": gap(run, reference) * 1e6,
            }
        )
        print({name: round(value, 2) for name, value in runs[-1].items()}, flush=True)
    print(f"Median (least to most) of {options.runs} runs:")
    for figure in runs[0]:
        print(f"  {figure:<44}{spread([run[figure] for run in runs])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("what", choices=["losses", "speed"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--objectives", nargs="+", default=["dpo", "ipo", "orpo", "simpo", "kto"])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--steps", type=int, help="Updates of 8 pairs in an epoch. Default: the whole file.")
    parser.add_argument("--cutoff_len", type=int, default=2048)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--trl_rows", type=int, help="Pairs in one of TRL's passes, to skip the search for the fastest."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        {"losses": losses, "speed": speed}[options.what](options, Path(scratch))


if __name__ == "__main__":
    main()
