"""ltune against TRL's fastest setting, in turns, each in its own process.

python benchmarks/speed.py DATA_FOLDER [gsm8k] [banking77] [c4]
"""

import argparse
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from transformers import AutoTokenizer
from workloads import DEVICE, MODEL, NAMES, make_config, run_ltune, run_trl, try_trl, write_case

from ltune.config import Config
from ltune.datamodule import DataModule
from ltune.doctor import shapes
from ltune.doctor.flops import matmul_flops, necessary_work
from ltune.doctor.random_inputs import write_model
from ltune.model.hardware import hardware_of
from ltune.model.network import Network


def timed_work(config: Config, steps: int) -> float:
    data = DataModule(config)
    skeleton = Network.load(config, data.vocabulary, torch.device("meta"), torch.float32)
    return necessary_work(skeleton, islice(data.epochs(), 1, steps))


def fastest_trl_setting(case: Path, steps: int, rows: int, settings: list[str] | None) -> str:
    """Each setting makes the whole run, as it will be timed."""
    sizes, seconds = sorted({1, 2, min(rows, 8)}), {}
    settings = settings or [*(f"padded-{size}" for size in sizes), *(f"padding_free-{size}" for size in sizes[1:])]
    if len(settings) == 1:
        return settings[0]
    for setting, result in try_trl(case, settings, steps, rows).items():
        if "error" in result:
            print(f"  TRL {setting} failed: {result['error']}")
        else:
            seconds[setting] = sum(result["seconds"][1:])
            print(f"  TRL {setting}: {seconds[setting]:.2f} s", flush=True)
    return min(seconds, key=seconds.__getitem__)


def spread(values: list[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(name: str, options: argparse.Namespace, scratch: Path) -> None:
    print(f"{name}:", flush=True)
    config, steps = make_config(name, options.data, options.model, options.dropout), options.steps + 1
    config = write_case(config, steps, scratch / "case", options.warm_rows)
    setting = fastest_trl_setting(scratch / "case", steps, config.data.global_batch_size, options.trl_setting)
    work, runs = timed_work(config, steps), []
    flops = partial(matmul_flops, hardware_of(DEVICE), hardware_of(DEVICE).dtype)
    for _ in range(options.runs):
        theirs = run_trl(scratch / "case", setting, steps, config.data.global_batch_size)
        before, ours, after = flops(), run_ltune(scratch / "case", *options.ltune.split()), flops()
        gaps = [abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
        gap = gaps[0] if options.dropout else max(gaps)  # the masks differ, and count once the adapter is not zero
        assert gap < (1e-3 if hardware_of(DEVICE).dtype == torch.float32 else 2e-2), (
            f"the losses differ: {ours['losses']}, {theirs['losses']}"
        )
        seconds, their_seconds, tokens = sum(ours["seconds"][1:]), sum(theirs["seconds"][1:]), sum(ours["tokens"][1:])
        print(f"  ltune {seconds:.1f} s, TRL {their_seconds:.1f} s", flush=True)
        runs.append(
            {
                "speed, ltune / TRL": their_seconds / seconds,
                "tokens a second, ltune": tokens / seconds,
                "tokens a second, TRL": tokens / their_seconds,
                "peak GiB, ltune": ours["peak"] / 2**30,
                "peak GiB, TRL": theirs["peak"] / 2**30,
                "start-up, compiling and export seconds, ltune": ours["startup"],
                "start-up seconds, TRL": theirs["startup"],
                "matmul speed, GFLOP/s": (before + after) / 2e9,
                "fraction of that speed in necessary work": work / seconds / ((before + after) / 2),
                "largest relative loss gap, in millionths": gap * 1e6,
            }
        )
    print(f"  TRL's setting: {setting}. Median (least to most) of {options.runs} runs:")
    for figure in runs[0]:
        print(f"  {figure:<48}{spread([run[figure] for run in runs])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("workloads", nargs="*", default=NAMES)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--shape", choices=shapes.NAMED, help="Random weights of this size, with --model's tokenizer.")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="Timed updates in a run.")
    parser.add_argument("--warm_rows", type=int, help="Rows of the untimed first update that stay whole. Default: all.")
    parser.add_argument("--trl_setting", nargs="+", help="Those to choose the fastest from, such as padded-1.")
    parser.add_argument("--dropout", type=float, default=0.0, help="LoRA's, on both sides.")
    parser.add_argument("--ltune", default="", help="Its flags, as in --ltune='--data.micro_batch_tokens 768'.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if options.shape:
            write_model(Path(scratch, "model"), shapes.NAMED[options.shape])
            AutoTokenizer.from_pretrained(options.model).save_pretrained(Path(scratch, "model"))
            options.model = str(Path(scratch, "model"))
        for name in options.workloads:
            compare(name, options, Path(scratch, name))


if __name__ == "__main__":
    main()
