"""Where an update's seconds go on a CPU, by kind of operator.

python benchmarks/operators.py DATA_FOLDER [gsm8k] [banking77] [c4]
"""

import argparse
import time
import traceback
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import MODEL, NAMES, make_config

from ltune.datamodule import DataModule
from ltune.doctor.flops import matmul_flops, necessary_work
from ltune.model.batches import Budget
from ltune.model.hardware import hardware_of
from ltune.model.kernels import cpu_attention
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.types import Step

CPU = torch.device("cpu")
DTYPE = hardware_of(CPU).dtype
THIN = 48
"""The widest side of an adapter's matmul: three of rank 16."""


def kind(operator: str, arguments: tuple[Any, ...]) -> str:
    if any(name in operator for name in ("linear", ".mm", "addmm", "bmm")):
        sides = [side for argument in arguments if torch.is_tensor(argument) for side in argument.shape]
        return "adapters' matmuls" if min(sides) <= THIN else "base's and head's matmuls"
    return "dequantizing" if "dequantize" in operator else "other operators"


def is_in_attention() -> bool:
    return any(frame.f_code.co_filename == cpu_attention.__file__ for frame, _ in traceback.walk_stack(None))


class Timer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seconds = Counter[str]()

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        started = time.perf_counter()
        result = operator(*args, **kwargs or {})
        seconds = time.perf_counter() - started
        self.seconds["attention" if is_in_attention() else kind(str(operator), args)] += seconds
        return result


def passes(network: Network, step: Step) -> None:
    longest = max(len(sequence.ids) for sequence in step.sequences)
    with network.patched():
        for batch in network.split(
            list(step.examples), Budget(8192, max(hardware_of(CPU).micro_batch_tokens, longest))
        ):
            network(batch)["next_token"].backward()


def profile(name: str, folder: Path) -> None:
    config = make_config(name, folder, MODEL)
    data = DataModule(config)
    (step,) = islice(data.epochs(), 1, 2)
    network = Network.load(config, data.vocabulary, CPU, DTYPE)
    choose_speed_ups(network, config.model)
    passes(network, step)
    with Timer() as timer:
        passes(network, step)
    work = necessary_work(Network.load(config, data.vocabulary, torch.device("meta"), torch.float32), [step])
    print(f"{name}: {timer.seconds.total():.2f} s in operators")
    for what, seconds in timer.seconds.most_common():
        print(f"  {what:<36}{seconds:.2f}")
    print(
        f"  {'necessary work at peak matmul speed':<36}{work / matmul_flops(hardware_of(CPU), DTYPE):.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("workloads", nargs="*", default=NAMES)
    options = parser.parse_args()
    for name in options.workloads:
        profile(name, options.data)


if __name__ == "__main__":
    main()
