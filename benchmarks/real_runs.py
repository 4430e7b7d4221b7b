"""Real runs of GRPO and distillation on SmolLM2-135M, beside supervised tuning for the same CPU time.

python benchmarks/real_runs.py DATA_FOLDER OUTPUT_FOLDER rates|rewards|calculator|teacher

It can be stopped at any time. Called again, it skips the runs that have finished, and resumes the one that has not.
"""

import argparse
import json
import random
import re
import sys
import time
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

import ltune
from ltune.config.files import parse_config
from ltune.config.schema import nest
from ltune.engine.replies import Replies
from ltune.loading.networks import load_fast
from ltune.rollouts.sampler import Sampler
from ltune.rollouts.tools import Toolbox
from ltune.run.metrics import read_metrics
from ltune.scores.intervals import paired_interval, wilson_interval
from ltune.training.job import Job

sys.path.append(str(Path(__file__).parents[1] / "examples"))

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
Keys = dict[str, Any]
_SHARED = {
    "model.name_or_path": SMALL,
    "model.dtype": "bfloat16",
    "model.speed.compile": False,
    "checkpoint.every": 10**6,
    "checkpoint.keep": 1,
}
_TRAINER = {"devices": 1, "logger": False, "enable_progress_bar": False, "max_epochs": -1}
_STEADY = {"optimizer.schedule": "constant", "optimizer.warmup_steps": 2}
_SUMS = {"name": "grpo", "rewards": ["exact_match"], "max_new_tokens": 6}
_CALCULATOR = {"name": "grpo", "rewards": ["final_number"], "max_new_tokens": 80, "max_turns": 2}
_CALCULATOR |= {"tools": ["calculator.calculate"]}


class CpuClock(Callback):
    """Logs each update's CPU seconds, which other work on the machine changes less than its wall seconds."""

    def on_train_batch_start(self, *_: Any) -> None:
        self._started = time.process_time()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        pl_module.log("cpu_seconds", time.process_time() - self._started)


class Bench:
    def __init__(self, data: Path, output: Path) -> None:
        self.data, self.output = data.resolve(), output.resolve()
        self.output.mkdir(parents=True, exist_ok=True)

    def read(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.data / name).read_text().splitlines()]

    def write(self, name: str, rows: list[dict[str, Any]]) -> str:
        (path := self.output / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return str(path)

    def fit(self, name: str, keys: Keys, steps: int) -> str:
        folder = self.output / name
        if not (folder / "report.html").exists():
            config = parse_config(nest(_SHARED | keys | {"output_dir": str(folder)}))
            ltune.fit(config, "last", **_TRAINER, max_steps=steps, callbacks=[CpuClock()])
        return str(folder)

    def answers(self, run: str, keys: Keys, rows: str) -> list[dict[str, Any]]:
        """The greedy rollout of each row, under the objective in `keys`."""
        if not (path := Path(run, f"answers-{Path(rows).stem}.json")).exists():
            config = parse_config(nest(_SHARED | keys | {"data.train": rows}))
            data, objective = ltune.DataModule(config), ltune.GRPO(**config.objective_part.arguments)
            sampler = Sampler(load_fast(ltune.Run(run), dtype=torch.bfloat16), Replies(data.encoder))
            groups = objective.answer(list(data.train_set), sampler, {})
            found = [group.rollouts[0] for group in groups]
            path.write_text(json.dumps([{"right": r.reward, "calls": r.calls, "text": r.text} for r in found]))
        return json.loads(path.read_text())

    def sums(self) -> tuple[Keys, str, str]:
        """The keys for training on 800 rows, the rest of that file for choices, and the test rows. No row is in two."""
        rows, tests = (self.read(f"reasoning_gym/chain_sum_{part}.jsonl") for part in ("train", "test"))
        train = self.write("sums", rows[:800])
        held = self.write("sums-held", [row for row in rows[800:] if row not in rows[:800]])
        test = self.write("sums-test", [row for row in tests if row not in rows])
        return {"data.train": train, "data.system_prompt": "Answer."}, held, test


def logged(run: str, name: str) -> list[float]:
    return [row[name] for row in read_metrics(Path(run, "metrics.csv")) if name in row]


def cost(run: str) -> str:
    return f"{len(logged(run, 'lr'))} updates, {seconds(run):.0f} CPU seconds"


def accuracy(answers: list[dict[str, Any]], before: list[dict[str, Any]] | None = None) -> str:
    right = [answer["right"] for answer in answers]
    low, high = wilson_interval(sum(right), len(right))
    text = f"{fmean(right):.1%} ({low:.1%} to {high:.1%}) of {len(right)}"
    if before and (change := paired_interval(earlier := [answer["right"] for answer in before], right)):
        text += (
            f", {100 * (fmean(right) - fmean(earlier)):+.1f} points ({100 * change[0]:+.1f} to {100 * change[1]:+.1f})"
        )
    return text


def seconds(run: str) -> float:
    return sum(logged(run, "cpu_seconds"))


def supervised_for_as_long(bench: Bench, run: str, keys: Keys) -> str:
    """Its schedule needs the steps beforehand, so one that ends over 5% early is made again with more."""
    while True:
        done = [str(path.parent) for path in sorted(bench.output.glob("*-supervised-*/report.html"))]
        for plain in done:
            if plain.startswith(f"{run}-") and seconds(plain) >= 0.95 * seconds(run):
                return plain
        pace = min(median(logged(plain, "cpu_seconds")) for plain in [bench.fit("pace", keys, 12), *done])
        steps = round(seconds(run) / pace)
        bench.fit(f"{Path(run).name}-supervised-{steps}", keys, steps)


def warm_start(bench: Bench) -> str:
    return bench.fit("sums-start", bench.sums()[0] | _STEADY, 4)


def rates(bench: Bench, options: argparse.Namespace) -> None:
    keys, held, _ = bench.sums()
    start, keys = warm_start(bench), keys | _STEADY | {"objective": _SUMS}
    print(f"The start: {accuracy(before := bench.answers(start, keys, held))}")
    for rate in options.rates:
        run = bench.fit(
            f"rate-{rate:g}", keys | {"model.adapter.name_or_path": start, "optimizer.lr": rate}, options.steps or 24
        )
        reward, entropy = (fmean(logged(run, f"train/{name}")[-10:]) for name in ("reward", "entropy"))
        scores = accuracy(bench.answers(run, keys, held), before)
        print(f"{rate:g}: {scores}; last 10 updates: reward {reward:.3f}, entropy {entropy:.2f}", flush=True)


def rewards(bench: Bench, options: argparse.Namespace) -> None:
    keys, _, test = bench.sums()
    start = warm_start(bench)
    keys, asked = keys | {"model.adapter.name_or_path": start}, keys | {"objective": _SUMS}
    print(f"The start, {cost(start)}: {accuracy(before := bench.answers(start, asked, test))}")
    run = bench.fit("sums-grpo", keys | asked, options.steps or 80)
    print(f"GRPO, {cost(run)}: {accuracy(bench.answers(run, asked, test), before)}", flush=True)
    plain = supervised_for_as_long(bench, run, keys)
    print(f"Supervised, {cost(plain)}: {accuracy(bench.answers(plain, asked, test), before)}")


def _shown(row: dict[str, Any], with_tool: bool) -> dict[str, Any]:
    expression = re.sub(r"\.0\b", "", row["equation"]).removeprefix("( ").removesuffix(" )")
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": expression}}}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": row["answer"]}]
    messages = [{"role": "user", "content": row["question"]}, *turns * with_tool]
    tools = Toolbox(_CALCULATOR["tools"], None).definitions
    return {"messages": [*messages, {"role": "assistant", "content": row["answer"]}], "tools": tools}


def calculator(bench: Bench, options: argparse.Namespace) -> None:
    """The start is shown 96 rows, and the tool in every second one. Whether to call it is left to the rewards."""
    rows = bench.read("svamp/svamp.jsonl")
    random.Random(0).shuffle(rows)
    shown = bench.write("svamp-shown", [_shown(row, n % 2 == 0) for n, row in enumerate(rows[:96])])
    keys, test = _STEADY | {"tokenizer.chat_template": "chatml", "data.global_batch_size": 8}, rows[800:]
    start, test_file = bench.fit("svamp-start", keys | {"data.train": shown}, 24), bench.write("svamp-test", test)
    keys |= {"objective": _CALCULATOR, "data.train": bench.write("svamp", rows[96:800])}
    before = bench.answers(start, keys, test_file)
    print(f"The start: {accuracy(before)}; calls in {fmean(bool(a['calls']) for a in before):.1%}", flush=True)
    run = bench.fit("svamp-grpo", keys | {"model.adapter.name_or_path": start}, options.steps or 24)
    after, calls = bench.answers(run, keys, test_file), logged(run, "train/calls")
    print(f"GRPO, {cost(run)}: {accuracy(after, before)}; calls in {fmean(bool(a['calls']) for a in after):.1%}")
    print(
        f"Calls in a sampled answer: {fmean(calls[:3]):.2f} in the first 3 updates, {fmean(calls[-3:]):.2f} in the last"
    )


def teacher(bench: Bench, options: argparse.Namespace) -> None:
    keys, _, test = bench.sums()
    large, asked = bench.fit("teacher", keys | {"model.name_or_path": LARGE}, 75), keys | {"objective": _SUMS}
    print(f"The teacher, {cost(large)}: {accuracy(bench.answers(large, asked, test))}", flush=True)
    taught = {"objective": {"name": "distill", "teacher": large}, "data.cache_dir": str(bench.output / "cache")}
    student = bench.fit("student", keys | taught, options.steps or 100)
    plain = supervised_for_as_long(bench, student, keys)
    for name, run in (("Supervised", plain), ("Distilled", student)):
        config = parse_config(nest(_SHARED | keys | taught | {"data.val": test, "model.adapter.name_or_path": run}))
        scores = Job(config, _TRAINER, None, training=False).validate()
        right = accuracy(bench.answers(run, asked, test), None if run is plain else bench.answers(plain, asked, test))
        print(f"{name}, {cost(run)}: KL {scores['val/loss']:.3f}, perplexity {scores['val/perplexity']:.3f}, {right}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="The folder of public data files; see docs/performance.md.")
    parser.add_argument("output", type=Path)
    parser.add_argument("what", choices=(cases := {f.__name__: f for f in (rates, rewards, calculator, teacher)}))
    parser.add_argument("--steps", type=int, help="Updates of GRPO or distillation.")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 3e-5, 1e-4, 3e-4])
    options = parser.parse_args()
    cases[options.what](Bench(options.data, options.output), options)


if __name__ == "__main__":
    main()
