"""`ltune init`: a config from a preset, from flags, or from a few questions."""

import logging
import math
import shlex
import sys
import textwrap
from argparse import Namespace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ltune.cli.arguments import Parser, source
from ltune.config import Config, DataConfig, ModelConfig, Source
from ltune.config.files import dump_yaml, parse_config
from ltune.config.parts import OBJECTIVES, Named, Part
from ltune.config.presets import BUNDLED, FOLDER, Preset, dataset_sources, find_preset, presets
from ltune.config.schema import KEYS, SECTIONS, flatten, nest
from ltune.config.sizing import sizes_for
from ltune.config.values import is_existing_path
from ltune.errors import UserError, did_you_mean, given_as, require

log = logging.getLogger(__name__)

_JUDGED_ROWS = 30_000
"""In batches of 16, more rows get one epoch whatever their answers are."""
_HARDWARE: dict[str, tuple[str, dict[str, Any]]] = {
    "cpu": ("This machine's CPU", {"accelerator": "cpu"}),
    "gpu": ("One GPU", {"accelerator": "gpu", "devices": 1}),
    "ddp": ("All GPUs, each with the whole model", {"accelerator": "gpu", "strategy": "ddp"}),
    "fsdp": ("All GPUs, with the model sharded over them", {"accelerator": "gpu", "strategy": "fsdp"}),
}
_AS_FLAGS = {
    "data.columns": "As a flag, that is --columns prompt=COLUMN response=COLUMN.",
    "objective:": "Here, the objective is set by --objective.",
}
"""For each key that an error may offer as its remedy."""


def _ask(question: str) -> str:
    print(question, end=" ", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    require(answer, "No answer was given, so nothing was written.")
    return answer.strip()


def _choose(title: str, choices: dict[str, str], other: str = "") -> str:
    """By number or by name; the first is the default. With `other`, any answer will do."""
    print(
        f"\n{title}",
        *(f"  {n}. {name}  {text}".rstrip() for n, (name, text) in enumerate(choices.items(), 1)),
        sep="\n",
        file=sys.stderr,
    )
    numbered = {"": next(iter(choices))} | {str(n): name for n, name in enumerate(choices, 1)}
    while True:
        answer = _ask(f"A number{other} [1]:")
        if answer in numbered or answer in choices or (other and not answer.isdigit()):
            return numbered.get(answer, answer)


def _group(name: str) -> dict[str, str]:
    return {preset.name: preset.summary for preset in presets().values() if preset.group == name}


def _interview(options: Namespace) -> None:
    if not options.preset:
        options.preset = _choose("Model family", _group("models"))
    if not options.version:
        options.version = _choose("Version", dict.fromkeys(find_preset(options.preset).versions, ""))
    if not options.data:
        options.data = _choose("Data", _group("datasets"), ", or the path of your file")
    while not options.columns:
        try:
            _open_data(options.data, None, options.objective or "next_token")
            break
        except UserError as error:
            log.info(error)
            if "data.columns" in str(error):
                prompt = _ask("The column of prompts, or of plain text:")
                response = _ask("The column of answers, if any:")
                options.columns = [f"prompt={prompt}", f"response={response}"] if response else [f"text={prompt}"]
            else:
                options.data = _ask("The path of your file:")
    if not options.hardware:
        options.hardware = _choose("Hardware", {name: text for name, (text, _) in _HARDWARE.items()})


class _Data(NamedTuple):
    section: dict[str, Any]
    rows: int = 0
    """The sound ones, of the user's own file."""
    has_answers: bool = False
    is_exact: bool = False


def _is_own(data: str) -> bool:
    """Whether `--data` is a path or a mapping, and so no preset's name."""
    return data.startswith("{") or is_existing_path(data)


@given_as("--data")
def _open_data(text: str, pairs: list[str] | None, objective: Named = "next_token") -> _Data:
    """A dataset preset, a Hub id, or the user's file, whose shape is detected now."""
    from ltune.data.reading.reader import Reader
    from ltune.data.reading.sources import is_hub_id
    from ltune.objectives.registry import encoder_class
    from ltune.scores.tasks import are_exact

    require(
        all("=" in pair for pair in pairs or ()),
        "--columns takes ROLE=COLUMN, as in --columns prompt=text response=label.",
    )
    columns = dict(pair.split("=", 1) for pair in pairs) if pairs else None
    named = Source.parse(given := source(text), "--data")
    require(not (columns and named.columns), "--data names its columns already. Remove --columns.")
    (train,), val = ([given], []) if _is_own(text) else dataset_sources(text)
    section = {"train": train, "val": val[0]} if val else {"train": train, "val_size": 0.05}
    if columns:
        section["columns"] = columns
    if train == given and not is_hub_id(named.path):
        config = Config(ModelConfig(""), DataConfig(given, columns=columns), objective=objective)
        try:
            reader = Reader(config, config.data.sources("train")[0], "train", encoder_class(config).detect)
            shape, tally = reader.shape(0), reader.check()
        except UserError as error:
            hints = [hint for words, hint in _AS_FLAGS.items() if words in str(error)]
            raise UserError("\n".join([str(error), *hints]), error.key) from None
        log.info(f"{named.path} has the shape: {shape}")
        if tally.errors:
            heading = (
                f"{tally.dropped.total():,} of its {tally.read:,} rows are bad. Fix them, or set data.on_error to skip:"
            )
            log.warning("\n  ".join([heading, *tally.errors]))
        chats = (chat for table in range(len(reader.tables)) for chat in reader.conversations(table, None))
        answers = [chat.answer_text() for chat in islice(chats, _JUDGED_ROWS)]
        return _Data(section, tally.read - tally.dropped.total(), bool(answers), bool(answers) and are_exact(answers))
    return _Data(section)


def _sized(values: dict[str, Any], file: _Data) -> dict[str, Any]:
    """Epochs and batch are known only for answers that are learnt by next-token loss, one to a row."""
    data, trainer, rows = values["data"], values.get("trainer", {}), file.rows
    largest_batch = data.get("global_batch_size", DataConfig.global_batch_size)
    sizes = sizes_for(rows, file.is_exact, largest_batch)
    data, chosen = data | {"val_size": sizes.held_out}, f"{sizes.held_out:,} of {rows:,} rows are held out"
    is_plain = values.get("objective", "next_token") == "next_token" and not data.get("packing")
    if file.has_answers and is_plain and "max_steps" not in trainer:
        data["global_batch_size"] = sizes.batch_size
        values = values | {"trainer": trainer | {"max_epochs": sizes.epochs}}
        updates = sizes.epochs * math.ceil((rows - sizes.held_out) / sizes.batch_size)
        epochs = f"{sizes.epochs}, for {'exact answers' if file.is_exact else 'free text'}"
        chosen += f". Batch size: {sizes.batch_size}. Epochs: {epochs}. Updates: about {updates:,}"
    log.info(f"{chosen}.")
    return values | {"data": data}


def _commented(values: dict[str, Any], prefix: str = "") -> str:
    """YAML with each key's help text above it."""
    lines = []
    for name, value in values.items():
        key = prefix + name
        if key in SECTIONS and isinstance(value, dict):
            lines += [f"{name}:", textwrap.indent(_commented(value, f"{key}."), "  ")]
            continue
        if key in KEYS:
            lines.append(f"# {KEYS[key].help}")
        lines.append(dump_yaml({name: value}).rstrip("\n"))
    return "\n".join(lines)


def _with_objective(values: dict[str, Any], name: str) -> dict[str, Any]:
    """Without what the preset has chosen for its own objective."""
    if Part.parse(values.get("objective", "next_token"), "objective", OBJECTIVES).name == name:
        return values
    theirs = (
        "objective",
        "optimizer.lr",
        "data.train_on",
        "data.packing",
        "data.remove_stop_words",
        "data.val_score_passages",
    )
    flat = {key: value for key, value in flatten(values).items() if not f"{key}.".startswith(theirs)}
    return {"objective": name} | nest(flat)


def _customized(preset: Preset, options: Namespace) -> str:
    values = preset.values
    if options.version:
        matches = [
            version
            for version in preset.versions
            if options.version in (version, version.rpartition("/")[2]) or version.endswith(f"-{options.version}")
        ]
        matches = matches or [version for version in preset.versions if version.endswith(f"{options.version}-hf")]
        require(
            matches,
            f"{preset.name} has no version {options.version}.{did_you_mean(options.version, preset.versions)} "
            f"It has: {', '.join(preset.versions) or 'none'}.",
        )
        values["model"]["name_or_path"] = matches[0]
    if options.objective:
        values = _with_objective(values, options.objective)
    require(options.data or not options.columns, "--columns goes with --data.")
    if options.data:
        kept = {
            key: value for key, value in values["data"].items() if key not in ("train", "val", "val_size", "columns")
        }
        data = _open_data(options.data, options.columns, values.get("objective", "next_token"))
        values["data"] = data.section | kept
        if kept.get("streaming"):
            values["data"].pop("val_size", None)
        elif data.rows:
            values = _sized(values, data)
    if options.hardware:
        kept = {key: value for key, value in values.get("trainer", {}).items() if key not in ("devices", "strategy")}
        values["trainer"] = kept | _HARDWARE[options.hardware][1]
    parse_config(values)
    return f"# From the preset {preset.name}. `ltune fit --help` lists every key.\n{_commented(values)}\n"


def _write(text: str, path: Path, has_own_data: bool = False) -> list[Path]:
    """The config, and beside it the bundled files that it names. The user's own may be named like those."""
    files = {}
    if not has_own_data:
        files = {path.parent / name: (FOLDER / name).read_bytes() for name in BUNDLED.findall(text)}
        text = BUNDLED.sub(lambda match: (path.parent / match[1]).as_posix(), text)
    files = {path: text.encode(), **files}
    try:
        for target, content in files.items():
            require(
                not target.exists() or (target != path and target.read_bytes() == content),
                f"{target} exists. Move it, or choose another --output.",
            )
        for target, content in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            if not target.exists():
                target.write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}. Choose another --output.") from None
    return list(files)


def main(command: str, arguments: list[str]) -> None:
    parser = Parser(command, takes_run=False)
    parser.add_argument("preset", nargs="?", help="A job, a model family or a dataset. Without it, a terminal asks.")
    parser.add_argument("--list", action="store_true", help="Show the presets.")
    parser.add_argument("--version", help="A version of the model family, such as 7b.")
    parser.add_argument("--data", help="A dataset preset, a Hub id, your file, or a source such as {path, encoding}.")
    parser.add_argument(
        "--columns", nargs="+", metavar="ROLE=COLUMN", help="As data.columns, if the file's shape is not detected."
    )
    parser.add_argument("--objective", choices=list(OBJECTIVES), help="What to learn from the rows of --data.")
    parser.add_argument("--hardware", choices=list(_HARDWARE))
    parser.add_argument("--output", type=Path, help="Default: PRESET.yaml.")
    options = parser.parse_args(arguments)
    if options.list:
        for group in ("jobs", "models", "datasets"):
            print(f"{group}:", *(f"  {name:<12}{summary}" for name, summary in _group(group).items()), sep="\n")
        return
    if not options.preset:
        require(sys.stdin.isatty(), "Name a preset, as in `ltune init quickstart`. `ltune init --list` shows them.")
        _interview(options)

    preset = find_preset(options.preset)
    is_changed = options.version or options.data or options.columns or options.hardware or options.objective
    text = _customized(preset, options) if is_changed else preset.text
    path = options.output or Path(f"{preset.name}.yaml")
    written = _write(text, path, bool(options.data) and _is_own(options.data))
    stages = [path.with_name(f"{name}.yaml") for name in preset.after]
    for stage in stages:
        if not stage.exists():
            written += _write(find_preset(stage.stem).text, stage)
        if options.data:
            log.info(
                f"--data is for {path} alone. The first stage has sample rows until you set data.train in {stage}."
            )
    commands = [*(("fit", stage) for stage in stages), ("inspect", path), ("fit", path)]
    print(
        f"Wrote {', '.join(map(str, dict.fromkeys(written)))}. Next:",
        *(f"  ltune {verb} --config {shlex.quote(str(config))}" for verb, config in commands),
        sep="\n",
    )
