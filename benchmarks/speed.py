"""ltune against TRL's fastest setting, in turns, each in its own process.

python benchmarks/speed.py DATA_FOLDER [gsm8k] [banking77] [c4]
"""

import argparse
import tempfile
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from workloads import DEVICE, MODEL, NAMES, make_config, run_ltune, run_trl, write_case

from ltune.config import Config
from ltune.data.module import DataModule
from ltune.model.forest import plant
from ltune.model.network import Network
from ltune.model.precision import fast_dtype


def product_rate() -> float:
    """Operations a second in large square matrix products."""
    size = 8192 if DEVICE.type == "cuda" else 2048
    matrix, times = torch.randn(size, size, device=DEVICE, dtype=fast_dtype(DEVICE)), []
    for _ in range(9):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return 2 * size**3 / median(times)


def necessary_work(config: Config, steps: int) -> float:
    """Operations in the timed updates, with each shared prefix computed once and logits for trained tokens only."""
    data = DataModule(config)
    network = Network.load(config, data.vocabulary, torch.device("meta"), torch.float32)
    model, adapter = network.language_model, sum(p.numel() for p in network.trainable().values())
    frozen = sum(p.numel() for name, p in model.named_parameters() if name.endswith("base_layer.weight"))
    per_pair = 12 * model.config.hidden_size * model.config.num_hidden_layers
    work = 0
    for step in islice(data.epochs(), 1, steps):
        sequences = [sequence for example in step.examples for sequence in example]
        positions = plant([sequence.ids for sequence in sequences], True, min_shared=1).positions
        work += len(positions) * (4 * frozen + 6 * adapter) + int((positions + 1).sum()) * per_pair
        work += sum(int(sequence.trained.sum()) for sequence in sequences) * 4 * model.lm_head.weight.numel()
    return work


def fastest_trl_setting(config: Config, folder: Path) -> str:
    """One timed update for each setting, of at most 8 rows."""
    rows = min(config.data.global_batch_size, 8)
    settings = dict.fromkeys(["padded-1", "padded-2", f"padded-{rows}", f"padding_free-{rows}"])
    seconds = {}
    for setting in settings:
        try:
            seconds[setting] = run_trl(folder, setting, 2, rows)["seconds"][1]
            print(f"  TRL {setting}: {seconds[setting]:.1f} s for {rows} rows", flush=True)
        except RuntimeError as error:
            print(f"  TRL {setting} failed: {str(error).strip().rpartition(chr(10))[2]}")
    return min(seconds, key=seconds.__getitem__)


def spread(values: list[float], form: str = ".2f") -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def compare(name: str, options: argparse.Namespace, scratch: Path) -> None:
    print(f"{name}:", flush=True)
    config, steps = make_config(name, options.data, options.model), options.steps + 1
    setting = options.trl_setting
    if not setting:
        rows = min(config.data.global_batch_size, 8)
        trial = replace(config, data=replace(config.data, global_batch_size=rows))
        write_case(trial, 2, scratch / "trial", warm_rows=0)
        setting = fastest_trl_setting(config, scratch / "trial")
    config = write_case(config, steps, scratch / "case", options.warm_rows)
    work, runs = necessary_work(config, steps), []
    for _ in range(options.runs):
        theirs = run_trl(scratch / "case", setting, steps, config.data.global_batch_size)
        before, ours, after = product_rate(), run_ltune(scratch / "case"), product_rate()
        gap = max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
        assert gap < (1e-3 if DEVICE.type == "cpu" else 2e-2), (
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
                "matrix-product rate, GFLOP/s": (before + after) / 2e9,
                "share of that rate in necessary work": work / seconds / ((before + after) / 2),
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
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="Timed updates in a run.")
    parser.add_argument("--warm_rows", type=int, help="Rows of the untimed first update that stay whole. Default: all.")
    parser.add_argument("--trl_setting", help="Such as padded-1, to skip the search for the fastest.")
    options = parser.parse_args()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            compare(name, options, Path(scratch))


if __name__ == "__main__":
    main()
