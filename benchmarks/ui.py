"""How quick `ltune ui` is: its first page, a list of 200 runs, and a run of 100,000 steps.

    python benchmarks/ui.py

Each figure is the median of five starts of the real command. The runs are copies of a small one with made-up metrics.
"""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

import psutil

from ltune.run.metrics import BASIC_COLUMNS

RUN = Path(__file__).parents[1] / "tests/releases/0.1.0/run"


def row(step: int) -> str:
    loss = 2 / step**0.2 + math.sin(step) / 10
    validation = f"{loss},{math.exp(loss)},0.5" if step % 500 == 0 else ",,"
    return f"{step},0,{loss},{2e-4 / step**0.1},{loss / 3},4096,0.512345,8123456789,{validation}\n"


def write_run(folder: Path, steps: int) -> None:
    folder.mkdir(parents=True)
    for name in ("config.yaml", "run.json"):
        shutil.copy(RUN / name, folder)
    (folder / "metrics.csv").write_text(",".join(BASIC_COLUMNS) + "\n" + "".join(map(row, range(1, steps + 1))))


def timings(folder: Path, pages: dict[str, str]) -> Iterator[tuple[str, float]]:
    started, opener = time.perf_counter(), build_opener(HTTPCookieProcessor(), ProxyHandler({}))
    command = [sys.executable, "-m", "ltune", "ui", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            opener.open(address).read()
            yield f"From the command to the first page, with {folder.name}", time.perf_counter() - started
            for title, route in pages.items():
                with (folder / "long/metrics.csv").open("a") as metrics:  # it trains, so nothing of it is cached
                    metrics.write(row(100_001))
                started = time.perf_counter()
                opener.open(address.partition("?")[0] + route).read()
                yield title, time.perf_counter() - started
            assert not any("libtorch" in part.path for part in psutil.Process(server.pid).memory_maps())
        finally:
            server.terminate()


def main() -> None:
    pages = {
        "The list of 200 runs again, as it refreshes": "",
        "A run of 100,000 steps that has just made another": "run?path=long",
        "The form for a new run": "new",
    }
    with tempfile.TemporaryDirectory() as scratch:
        empty, full, seconds = Path(scratch, "no runs"), Path(scratch, "200 runs"), defaultdict(list)
        empty.mkdir()
        write_run(full / "long", 100_000)
        for number in range(199):
            write_run(full / f"run-{number}", 2000)
        for _ in range(5):
            for title, took in [*timings(empty, {}), *timings(full, pages)]:
                seconds[title].append(took)
    for title, values in seconds.items():
        print(f"| {title} | {median(values):.2f} s |")
    print("The server never loaded torch.")


if __name__ == "__main__":
    main()
