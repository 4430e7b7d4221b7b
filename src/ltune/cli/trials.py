"""A sweep's trials as command lines of `ltune fit`: all are checked first, and then trained a segment at a time."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ltune.cli.fit import TrainerCLI
from ltune.cli.flags import checked, merged
from ltune.config import Config
from ltune.config.files import dump_yaml, with_absolute_paths
from ltune.config.trainer import trainer_defaults
from ltune.display import progress_bar
from ltune.errors import Stopped, UserError, require
from ltune.model.hardware import HOST, hardware_of
from ltune.run.folder import RunFolder
from ltune.run.status import tracking, update_status
from ltune.sweep import gpus
from ltune.sweep.entry import Entry, settings_of
from ltune.sweep.grid import Settings, combinations, spelled
from ltune.sweep.halving import Halving, Runner
from ltune.sweep.runners import run_apart, run_here
from ltune.sweep.state import Given, SweepState, lasting
from ltune.sweep.trial import Trial
from ltune.training.job import Job
from ltune.training.trainer import device_kind

log = logging.getLogger(__name__)


class _Fit(NamedTuple):
    """A command line of `ltune fit`, parsed."""

    config: Config
    trainer: dict[str, Any]
    written_trainer: dict[str, Any]

    @classmethod
    def parse(cls, arguments: list[str]) -> "_Fit":
        cli = TrainerCLI("fit", checked("fit", arguments))
        return cls(cli.settings, cli.trainer_options, cli.written_trainer)

    @property
    def settings(self) -> dict[str, Any]:
        return settings_of(self.config, self.written_trainer)

    @property
    def takes_any_gpu(self) -> bool:
        """Unlike a config that names its devices, or spreads one run over several."""
        options = self.trainer
        is_open = options["devices"] in ("auto", 1, "1") and options["strategy"] == "auto"
        return is_open and hardware_of(device_kind(options["accelerator"])).has_own_memory


def train_segment(arguments: list[str], until: int) -> None:
    """Unlike `ltune fit`, it neither merges nor pushes. That is for the winner."""
    config, trainer, written = _Fit.parse(arguments)
    Job(config, trainer, "last", True, written, until).fit()


def _train_quietly(arguments: list[str], until: int) -> None:
    logging.disable(logging.INFO)
    try:
        train_segment(arguments, until)
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _saying_things_once() -> Iterator[None]:
    """Most of what a run tells is the same for every trial."""
    said, handlers = dict[str, logging.LogRecord](), logging.getLogger("ltune").handlers

    def is_new(record: logging.LogRecord) -> bool:
        return said.setdefault(record.getMessage(), record) is record or ".sweep." in record.name

    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


@contextmanager
def _about(settings: Settings) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"The trial with {spelled(settings)}: {error}") from None


def _flags(settings: Settings) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def _parse_all(common: list[str], grid: dict[str, Settings]) -> dict[str, _Fit]:
    fits: dict[str, _Fit] = {}
    seen: dict[str, Settings] = {}
    for name, settings in progress_bar("Reading", len(grid), "trial", iterable=grid.items(), leave=False, delay=2):
        with _about(settings):
            fits[name] = fit = _Fit.parse([*common, *_flags(settings)])
            twin = seen.setdefault(repr(fit.settings), settings)
            require(twin is settings, f"It is the same as the one with {spelled(twin)}. Remove one from --over.")
        require(not fit.trainer["fast_dev_run"], "trainer.fast_dev_run keeps nothing to rank. Try it with `ltune fit`.")
    return fits


def _folder(config: Config, identity: dict[str, Any]) -> Path:
    """Without an `output_dir`, its name follows from the sweep, so that the same command finds it again."""
    digest = xxhash.xxh3_64_hexdigest(json.dumps(lasting(identity)).encode())[:8]
    named = config.output_dir or f"runs/{Path(config.model.name_or_path).name}-sweep-{digest}"
    return Path(str(with_absolute_paths(replace(config, output_dir=named)).output_dir))


def _given(common: list[str], first: _Fit) -> Given:
    usual = trainer_defaults()
    trainer = {name: value for name, value in first.written_trainer.items() if value != usual[f"trainer.{name}"]}
    return Given(str(Path.cwd()), dump_yaml(merged("fit", common)[0] | {"trainer": trainer}))


def _runner(fits: list[_Fit], entries: list[Entry]) -> Runner:
    if all(fit.takes_any_gpu for fit in fits):
        return partial(run_apart, gpus.free_gpus())
    on_cpu = all(device_kind(fit.trainer["accelerator"]) == HOST for fit in fits)
    if on_cpu and not any(entry.is_parallel for entry in entries):
        return partial(run_here, _train_quietly)
    return partial(run_apart, [{}])


def _enter(fit: _Fit, folder: Path, state: SweepState) -> Entry:
    tokenizer = replace(fit.config.tokenizer, template_date=fit.config.tokenizer.template_date or state.date)
    config = replace(fit.config, output_dir=str(folder), tokenizer=tokenizer)
    ckpt_path = "last" if state.is_of_an_earlier_release else None  # which has the rows that it held out
    return Entry.of(Job(config, fit.trainer, ckpt_path, True, fit.written_trainer))


@_saying_things_once()
def sweep(common: list[str], axes: dict[str, list[str]], factor: int) -> Halving:
    """`common` are the arguments of `ltune fit` that all trials share."""
    grid = combinations(axes)
    fits = _parse_all(common, grid)
    first = next(iter(fits.values()))
    identity = {"--over": list(axes.items()), "--factor": factor} | first.settings
    root, trials, entries = _folder(first.config, identity), [], []
    with RunFolder(root).locked():
        state = SweepState(root)
        state.given = _given(common, first)
        for name, fit in progress_bar("Checking", len(fits), "trial", iterable=fits.items(), leave=False, delay=2):
            with _about(grid[name]):
                if kept := state.kept_defaults(fit.settings):
                    log.info(f"The sweep goes on with the defaults that it began with: {spelled(kept)}")
                    fit = _Fit.parse([*common, *_flags(grid[name] | kept)])
                entries.append(entry := _enter(fit, root / name, state))
                entry.check_comparable(entries[0])
            state.date = state.date or entry.date
            own = grid[name] | kept | {"output_dir": str(root / name)}
            own |= {"tokenizer.template_date": entry.date} if entry.date else {}
            arguments, exports_best = [*common, *_flags(own)], fit.config.export.weights == "best"
            trials.append(
                Trial(RunFolder(root / name), grid[name], arguments, entry.steps, entry.learning_rate, exports_best)
            )
        state.open(identity | {"the contents of its data": [entry.data for entry in entries]}, trials)

        halving = Halving(trials, factor, entries[0].monitor)
        log.info(f"Sweep       for the {halving.monitor.mode} of {halving.monitor.name}, in {root}")
        try:
            with tracking(RunFolder(root), "sweep"):
                update_status(RunFolder(root), step=0)
                halving.run(_runner(list(fits.values()), entries), state.save)
        except Stopped:
            log.info("The sweep has stopped. The same command goes on from here.")
            raise
    return halving
