"""`ltune inspect`: what would be trained on, and what it would cost. It loads no weights."""

import json
import os
import sys
from argparse import SUPPRESS
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser

from ltune.atomic import replacing
from ltune.cli.parser import ConfigCLI
from ltune.config import Config
from ltune.config.files import with_absolute_paths
from ltune.config.length import count_steps
from ltune.config.parts import PREFERENCES
from ltune.data.datamodule import DataModule
from ltune.data.reading.rows import counted, listing
from ltune.data.summary import Summary, really_dropped, spans, summarize
from ltune.display import aligned, printable
from ltune.errors import require
from ltune.model.device import choose_dtype
from ltune.model.planning.estimate import Estimate, estimate
from ltune.model.schedule import nothing_to_learn
from ltune.run.lineage import inherited_prompts
from ltune.run.ownership import check_rows_file
from ltune.training.parts import build_data, build_module, check_parts
from ltune.training.slurm import device_count
from ltune.training.trainer import device_kind
from ltune.types import REJECTED

_STREAM_ROWS = 10_000
_SHOWN_CHARACTERS = 600


class InspectCLI(ConfigCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")
        parser.add_argument("--dump", type=str | None, help="Write the training sequences to this file, as JSON lines.")
        parser.add_argument("--samples", type=int, default=2, help="How many rows of each source to show.")
        parser.add_argument("--gpu_memory", type=float | None, help="Estimate memory for a GPU of this many GiB.")
        parser.add_argument("--ckpt_path", type=str | None, help=SUPPRESS)  # `fit --print_config` writes this key


def _bounded(config: Config) -> Config:
    """A stream may have no end, so its first rows stand for it."""
    if not config.data.streaming or config.data.max_train_examples:
        return config
    return replace(config, data=replace(config.data, max_train_examples=_STREAM_ROWS))


def _ranks(trainer: dict[str, Any]) -> int:
    """`auto` counts as one device, which needs the most memory."""
    return max(trainer["num_nodes"] * (device_count(trainer["devices"]) or 1), 1)


def _dump(data: DataModule, path: Path) -> None:
    files = [table.name for part in ("train", "val") for reader in data.readers(part) for table in reader.tables]
    has_sides = data.encoder.rows in PREFERENCES
    check_rows_file("--dump", path, ("source", "line", "input_ids", "labels", *["rejected"] * has_sides), files)
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for example in data.train_set:
            for s in example:
                row = {"source": s.source, "line": s.line, "input_ids": s.ids.tolist(), "labels": s.labels.tolist()}
                file.write(json.dumps(row | ({"rejected": s.role == REJECTED} if has_sides else {})) + "\n")


def _marked(sample: dict[str, Any], colour: bool) -> str:
    parts = []
    for trained, text in sample["spans"]:
        text = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        text = f"⟦{text}⟧" if trained else text
        parts.append(f"\033[{'32' if trained else '2'}m{text}\033[0m" if colour else text)
    return "".join(parts)


def _samples(data: DataModule, count: int) -> list[dict[str, Any]]:
    corpus, decode = data.train_set, data.encoder.tokenizer.decode
    chosen = [index for n in range(len(corpus.stores)) for index in np.flatnonzero(corpus.members[:, 0] == n)[:count]]
    sides = {"pairs": ("chosen", "rejected"), "labelled": ("good", "bad")}.get(data.encoder.rows, ("", ""))
    return [
        {
            "source": s.source,
            "line": s.line,
            "side": sides[s.role == REJECTED] or None,
            "spans": [(trained, decode(ids)) for trained, ids in spans(s)],
        }
        for index in chosen
        for s in corpus[index]
    ]


def _shown_samples(data: DataModule, count: int) -> list[str]:
    colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
    return [
        f"--- {printable(s['source'])}:{s['line']}" + f", {s['side']}" * bool(s["side"]) + f"\n{_marked(s, colour)}"
        for s in _samples(data, count)
    ]


def _histogram(lengths: Any) -> str:
    width = max(-(-int(lengths.max() - lengths.min() + 1) // 8), 1)
    counts = np.bincount((lengths - lengths.min()) // width)
    starts = int(lengths.min()) + width * np.arange(len(counts))
    rows = [
        [f"{start:>6,} to {start + width - 1:,}", f"{count:,}", "#" * -(-40 * int(count) // int(counts.max()))]
        for start, count in zip(starts, counts, strict=True)
    ]
    return aligned([["Tokens", "Rows", ""], *rows])


def _report(data: DataModule, summary: Summary, steps: int, memory: Estimate, samples: int, warnings: list[str]) -> str:
    sources = [
        [
            s.path,
            f"{s.read:,}",
            f"{s.kept:,}",
            f"{s.held_out:,}",
            f"{s.tokens:,}",
            listing(really_dropped(s.dropped)) or "-",
        ]
        for s in summary.sources
    ]
    checks = [
        ["Truncated answers", f"{summary.truncated_answers:,} ({summary.cut_trained_tokens:,} trained tokens cut)"],
        ["Duplicate rows", f"{summary.duplicates:,}"],
        ["Validation rows also in training", f"{summary.val_in_train:,}"],
        ["Steps in all", f"{steps:,}"],
    ]
    if labels := [f"{label} ({count:,})" for label, count in summary.labels.items()]:
        shown = labels if len(labels) <= 5 else [*labels[:2], "...", *labels[-2:]]
        checks.insert(0, [counted(len(labels), "label"), ", ".join(shown)])
    options = data.config.data
    parts = [
        f"These figures are for the stream's first {options.max_train_examples:,} rows." if options.streaming else "",
        printable("\n".join(summary.lines())),
        aligned([["Source", "Read", "Kept", "Held out", "Tokens", "Dropped"], *sources]),
        "\n".join(["Text in ⟦ ⟧ is trained. The rest is masked.", *_shown_samples(data, samples)]) * bool(samples),
        _histogram(data.train_set.column("tokens")),
        aligned(checks),
        str(memory),
        "\n".join(f"Warning: {printable(warning)}" for warning in warnings),
    ]
    return "\n\n".join(filter(None, parts))


def main(command: str, arguments: list[str]) -> None:
    cli = InspectCLI(command, arguments)
    options, trainer = cli.config, cli.trainer_options
    require(not options.ckpt_path, "inspect describes a run from its start. Remove --ckpt_path.")
    require(options.gpu_memory is None or options.gpu_memory > 0, "--gpu_memory must be above 0.")
    config, device = _bounded(with_absolute_paths(cli.settings)), device_kind(trainer["accelerator"])
    data, module = build_data(config), build_module(config, trainer)
    check_parts(module, data, device, choose_dtype(config.model.dtype, trainer["precision"], device))
    summary = summarize(data, module.step_size, inherited_prompts(config))
    length = None if data.config.data.streaming else summary.steps_per_epoch
    steps = count_steps(trainer["max_steps"], trainer["max_epochs"], length, trainer["limit_train_batches"])
    memory = estimate(
        module,
        data.vocabulary,
        islice(data.epochs(module.step_size), steps),
        data.longest,
        device,
        trainer["precision"],
        _ranks(trainer),
        trainer["strategy"] == "fsdp",
        options.gpu_memory and int(options.gpu_memory * 2**30),
    )
    warnings = [*memory.warnings, *summary.warnings(trainer["max_steps"], trainer["max_epochs"])]
    warnings += filter(None, [nothing_to_learn(data.config.optimizer, steps)])
    if options.dump:
        _dump(data, Path(options.dump))
    if options.json:
        extra = {
            "steps": steps,
            "peak_memory_bytes": memory.total,
            "available_memory_bytes": memory.available,
            "memory": memory.parts,
            "memory_setting": memory.setting,
            "longest_row_that_fits": memory.longest_row,
            "warnings": warnings,
            "balance": summary.balance and summary.balance.figures,
            "samples": _samples(data, options.samples),
        }
        print(json.dumps(asdict(summary) | extra, indent=2))
    else:
        print(_report(data, summary, steps, memory, options.samples, warnings))
