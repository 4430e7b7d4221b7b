"""`ltune inspect`: what would be trained on, and what it would cost."""

import json
import os
import sys
from argparse import SUPPRESS
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.cli import LightningArgumentParser

from ltune.atomic import replacing
from ltune.cli.parser import ConfigCLI
from ltune.data.reading.rows import counted, listing
from ltune.datamodule import DataModule
from ltune.display import aligned, printable
from ltune.errors import require
from ltune.reports.results import shortened
from ltune.reports.rollouts import answers_table
from ltune.reports.summary import really_dropped
from ltune.run.ownership import check_rows_file
from ltune.training.inspection import Inspection, inspect

_SHOWN_CHARACTERS = 600
_PROMPTS = 16


class InspectCLI(ConfigCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--json", action="store_true", help="Print the figures as one JSON object.")
        parser.add_argument("--dump", type=str | None, help="Write the training sequences to this file, as JSON lines.")
        parser.add_argument("--samples", type=int, default=2, help="How many rows of each source to show.")
        parser.add_argument("--gpu_memory", type=float | None, help="Estimate memory for a GPU of this many GiB.")
        parser.add_argument(
            "--rollouts",
            type=int | None,
            nargs="?",
            const=_PROMPTS,
            help=f"Under grpo, load the weights and show the answers to so many prompts, by default {_PROMPTS}.",
        )
        parser.add_argument("--ckpt_path", type=str | None, help=SUPPRESS)  # `fit --print_config` writes this key


def _dump(data: DataModule, path: Path) -> None:
    files = [table.name for part in ("train", "val") for reader in data.readers(part) for table in reader.tables]
    keys = ["source", "line", "input_ids", "labels"]
    if data.encoder.sides or data.config.is_retriever:
        keys.append("rejected")
    check_rows_file("--dump", path, keys, files, ["images"])
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        for example in data.train_set:
            for s in example:
                ids = np.where(s.ids < 0, data.encoder.images.processor.placeholder_id, s.ids) if s.images else s.ids
                values = s.source, s.line, ids.tolist(), s.labels.tolist(), not s.imitated
                images = {"images": [image.source for image in s.images]} if s.images else {}
                file.write(json.dumps(dict(zip(keys, values, strict=False)) | images) + "\n")


def _marked(sample: dict[str, Any], colour: bool) -> str:
    parts = []
    for trained, text in sample["spans"]:
        text = "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        text = f"⟦{text}⟧" if trained else text
        parts.append(f"\033[{'32' if trained else '2'}m{text}\033[0m" if colour else text)
    side = f", {sample['side']}" if sample["side"] else ""
    side += "".join(f", {printable(image['path'])}" for image in sample.get("images", ()))
    return f"--- {printable(sample['source'])}:{sample['line']}{side}\n{''.join(parts)}"


def _histogram(lengths: Any) -> str:
    width = max(-(-int(lengths.max() - lengths.min() + 1) // 8), 1)
    counts = np.bincount((lengths - lengths.min()) // width)
    starts = int(lengths.min()) + width * np.arange(len(counts))
    rows = [
        [f"{start:>6,} to {start + width - 1:,}", f"{count:,}", "#" * -(-40 * int(count) // int(counts.max()))]
        for start, count in zip(starts, counts, strict=True)
    ]
    return aligned([["Tokens", "Rows", ""], *rows])


def _group(group: dict[str, Any]) -> str:
    prompt = f"--- {group['source']}:{group['line']}\n{shortened(group['prompt'], _SHOWN_CHARACTERS)}"
    return f"{printable(prompt)}\n{aligned(answers_table(group, _SHOWN_CHARACTERS // 4))}"


def _rollouts(figures: dict[str, Any], samples: int) -> list[str]:
    groups = figures["groups"]
    rows = [["Rollouts", f"{len(groups[0]['answers'])} answers to each of {counted(len(groups), 'prompt')}"]]
    rows.append(["Mean reward", "-" if figures["reward"] is None else f"{figures['reward']:.3g}"])
    for name, own in figures["rewards"].items():
        if own["pass_rate"] is None:
            rows.append([f"Mean of {name}", f"{own['mean']:.3g}"])
        else:
            some = f"{own['any_passes']:.0%} of prompts have an answer that passes"
            rows.append([f"Pass rate of {name}", f"{own['pass_rate']:.1%}; {some}"])
    rows.append(["Groups with different rewards", f"{figures['mixed']:.0%}"])
    rows.append(["Answers that are cut off", f"{figures['cut']:.0%}"])
    rows.append(["Tokens in an answer", f"{figures['length']:.1f}"])
    rows += [["Tool calls in an answer", f"{figures['calls']:.2f}"]] if figures["calls"] else []
    return [*map(_group, groups[:samples]), aligned(rows)]


def _report(found: Inspection, samples: int) -> str:
    data, summary = found.data, found.summary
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
        ["Steps in all", f"{found.steps:,}"],
    ]
    if labels := [f"{label} ({count:,})" for label, count in summary.labels.items()]:
        shown = labels if len(labels) <= 5 else [*labels[:2], "...", *labels[-2:]]
        checks.insert(0, [counted(len(labels), "label"), ", ".join(shown)])
    colour = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
    options, marked = data.config.data, [_marked(sample, colour) for sample in found.samples(samples)]
    legend = "Text in ⟦ ⟧ is trained. The rest is masked."
    if data.config.is_retriever:
        legend = "A text's embedding is pooled from the tokens in ⟦ ⟧."
    elif not summary.trained_tokens:
        legend = "The model is to answer these."
    rollouts = found.rollouts.figures() if found.rollouts else {"warnings": []}
    parts = [
        f"These figures are for the stream's first {options.max_train_examples:,} rows." if options.streaming else "",
        printable("\n".join(summary.lines())),
        aligned([["Source", "Read", "Kept", "Held out", "Tokens", "Dropped"], *sources]),
        "\n".join([legend, *marked]) if marked else "",
        _histogram(data.train_set.column("tokens")),
        aligned(checks),
        str(found.memory),
        *(_rollouts(rollouts, samples) if found.rollouts else ()),
        "\n".join(f"Warning: {printable(warning)}" for warning in found.warnings + rollouts["warnings"]),
    ]
    return "\n\n".join(filter(None, parts))


def main(command: str, arguments: list[str]) -> None:
    cli = InspectCLI(command, arguments)
    options = cli.config
    require(not options.ckpt_path, "inspect describes a run from its start. Remove --ckpt_path.")
    require(options.gpu_memory is None or options.gpu_memory > 0, "--gpu_memory must be above 0.")
    require(options.rollouts is None or options.rollouts > 0, "--rollouts must be above 0.")
    gpu_bytes = options.gpu_memory and int(options.gpu_memory * 2**30)
    found = inspect(cli.settings, cli.trainer_options, gpu_bytes, options.rollouts or 0)
    if options.dump:
        _dump(found.data, Path(options.dump))
    print(json.dumps(found.figures(options.samples), indent=2) if options.json else _report(found, options.samples))
